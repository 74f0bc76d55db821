"""Making MXFP8 attention operands: the public function and its registration."""

from typing import Any

import torch
from torch import Tensor

from dualpath import dispatch
from dualpath.cute_kernels.attention.quantize_sequences import launch as cute
from dualpath.cute_kernels.jit import cache
from dualpath.formats import FP8_DTYPES
from dualpath.ops.attention import samples
from dualpath.ops.attention.miniature import sequences_miniature
from dualpath.ops.attention.tolerance import check_side
from dualpath.ops.attention.validate import check_lengths
from dualpath.ops.checks import check_tensor
from dualpath.ops.tensors import is_intercepted
from dualpath.reference import accepts_all
from dualpath.reference import sequence_scales as reference
from dualpath.runtime import registry, settings
from dualpath.runtime.registry import Kernel, Op
from dualpath.specs.attention import MAX_HEAD_DIM, MAX_ROWS, total_rows
from dualpath.specs.sequence_scales import SequencesCall, SequencesOutputs, scales_shape
from dualpath.triton_kernels.attention.quantize_sequences import launch as triton
from dualpath.triton_kernels.common import runtime
from dualpath.verify import comparison
from dualpath.verify.comparison import Difference, Result


def quantize_sequences(
    x: Tensor,
    operand: str,
    *,
    cu_seqlens: Tensor | None = None,
    seqlens: Tensor | None = None,
    rebase: bool = True,
    dtype: torch.dtype = torch.float8_e4m3fn,
) -> tuple[Tensor, Tensor]:
    """Quantizes one operand of attention to MXFP8. Gradients don't pass through it.

    Args:
        x: Packed `(T, H, D)` or dense `(B, S, H, D)`, in FP16 or BF16.
        operand: "q" or "k", whose blocks of 32 run along the features, or "v", whose blocks run
            along each sequence's tokens.
        cu_seqlens, seqlens, rebase: Where the sequences lie, as the attention call will be told.
            A dense `x` takes only `seqlens`, and needs none.
        dtype: E4M3 or E5M2.

    Returns:
        `(data, scales)`, to pass to attention as the operand and its descale. Rows in no sequence
        and the scales' padding are 0.
    """
    given = dict(
        x=x, operand=operand, cu_seqlens=cu_seqlens, seqlens=seqlens, rebase=rebase, dtype=dtype
    )
    call = _prepare(given)
    if is_intercepted(x, cu_seqlens, seqlens):
        data, scales = _quantize(x.detach(), *call[1:], *settings.current_overrides())
    else:
        data, scales = dispatch.run(_OP, call)
    return data, scales


def _prepare(given: dict[str, Any]) -> SequencesCall:
    x, operand, dtype = given["x"], given["operand"], given["dtype"]
    cu_seqlens, seqlens = given["cu_seqlens"], given["seqlens"]
    check_tensor("x", x, (torch.bfloat16, torch.float16), None, "x")
    if x.ndim not in (3, 4):
        raise ValueError(
            f"x has shape {tuple(x.shape)}; it must be (tokens, heads, head size), or that after "
            "a batch axis"
        )
    if not 0 < x.shape[-1] <= MAX_HEAD_DIM:
        raise ValueError(f"x has head size {x.shape[-1]}; it must be 1 to {MAX_HEAD_DIM}")
    if total_rows(x) > MAX_ROWS:
        raise ValueError(f"x has {total_rows(x)} tokens; the most is {MAX_ROWS}")
    if not isinstance(operand, str) or operand not in ("q", "k", "v"):
        raise ValueError(f"operand is {operand!r}; it must be 'q', 'k' or 'v'")
    if dtype not in FP8_DTYPES:
        raise TypeError(f"dtype is {dtype}; it must be {FP8_DTYPES[0]} or {FP8_DTYPES[1]}")
    if x.ndim == 4 and cu_seqlens is not None:
        raise ValueError("cu_seqlens was given, but x is dense; give its lengths as seqlens")
    if x.ndim == 3 and cu_seqlens is None and seqlens is None:
        raise ValueError("x has no lengths; give cu_seqlens, seqlens or both")
    known = (x.shape[0], "x's shape") if x.ndim == 4 else None
    batch = check_lengths(given, ("cu_seqlens", "seqlens"), x.device, known, "x")
    return SequencesCall(
        x, cu_seqlens, seqlens, batch, bool(given["rebase"]), operand == "v", dtype
    )


def _public(call: SequencesCall) -> dict[str, Any]:
    given = {name: getattr(call, name) for name in ("x", "cu_seqlens", "seqlens", "rebase")}
    given |= {"operand": "v" if call.along_tokens else "k", "dtype": call.dtype}
    return {name: value for name, value in given.items() if value is not None}


def _allocate(call: SequencesCall) -> SequencesOutputs:
    x = call.x
    return SequencesOutputs(
        x.new_empty(x.shape, dtype=call.dtype),
        x.new_empty(scales_shape(x, call.batch), dtype=torch.uint8),
    )


def _check_values(call: SequencesCall) -> None:
    lengths = ("cu_seqlens", call.cu_seqlens), ("seqlens", call.seqlens)
    check_side(call, "x", *lengths, call.x.shape[-3], shares_rows=not call.dense)


def _differences(call: SequencesCall, first: Result, second: Result) -> list[Difference]:
    pairs = zip(SequencesOutputs._fields, first.outputs, second.outputs, strict=True)
    return [found for pair in pairs for found in comparison.differences(*pair)]


@torch.library.custom_op(
    "dualpath::_quantize_sequences",
    mutates_args=(),
    schema="(Tensor x, Tensor? cu_seqlens, Tensor? seqlens, SymInt batch, bool rebase, "
    "bool along_tokens, ScalarType dtype, str? path, bool? cross_check) -> (Tensor, Tensor)",
)
def _quantize(*traced: Any) -> tuple[Tensor, ...]:
    with settings.overridden(*traced[-2:]):
        return tuple(dispatch.run(_OP, SequencesCall._make(traced[:-2])))


_quantize.register_fake(lambda *traced: tuple(_allocate(SequencesCall._make(traced[:-2]))))

_OP = registry.register(
    Op(
        function=quantize_sequences,
        kernels=(
            Kernel(
                "cute",
                "cute_quantize_sequences",
                cute.objections,
                cute.run,
                cache.unavailable,
                build=cute.build,
            ),
            Kernel(
                "triton",
                "triton_quantize_sequences",
                runtime.objections,
                triton.run,
                runtime.unavailable,
            ),
            Kernel("reference", "reference_quantize_sequences", accepts_all, reference.run),
        ),
        prepare=_prepare,
        arguments=_public,
        allocate=_allocate,
        check_values=_check_values,
        differences=_differences,
        miniature=sequences_miniature,
        typical=samples.typical_sequences,
        sample=samples.sequences,
    )
)
