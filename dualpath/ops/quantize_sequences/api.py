"""Making MXFP8 attention operands: the public function and its declaration."""

import torch
from torch import Tensor

from dualpath.cute_kernels.attention.quantize_sequences import launch as cute
from dualpath.formats import FP8_DTYPES
from dualpath.ops import kernels
from dualpath.ops.attention.validate import check_lengths
from dualpath.ops.attention.values import check_side
from dualpath.ops.checks import HALVES, check_tensor
from dualpath.ops.quantize_sequences import samples
from dualpath.reference import sequence_scales as reference
from dualpath.runtime import frontend, library
from dualpath.runtime.registry import Checks, Op, Split
from dualpath.specs.attention import MAX_HEAD_DIM, MAX_ROWS, total_rows
from dualpath.specs.sequence_scales import SequencesCall, SequencesOutputs, scales_shape
from dualpath.triton_kernels.attention.quantize_sequences import launch as triton
from dualpath.verify import comparison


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
    data, scales = frontend.call(OP, SequencesCall(x, operand, cu_seqlens, seqlens, rebase, dtype))
    return data, scales


def _validate(call: SequencesCall) -> SequencesCall:
    x, operand, cu_seqlens, seqlens, rebase, dtype = call
    check_tensor("x", x, HALVES, None, "x")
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
    check_lengths(call, ("cu_seqlens",), ("seqlens",), "x")
    return call._replace(rebase=bool(rebase))


def _allocate(call: SequencesCall) -> SequencesOutputs:
    x = call.x
    return SequencesOutputs(
        x.new_empty(x.shape, dtype=call.dtype),
        x.new_empty(scales_shape(x, call.batch), dtype=torch.uint8),
    )


def _check_values(call: SequencesCall) -> None:
    lengths = ("cu_seqlens", call.cu_seqlens), ("seqlens", call.seqlens)
    check_side(call, "x", *lengths, call.x.shape[-3], shares_rows=not call.dense)


OP = library.register(
    Op[SequencesCall, SequencesCall, SequencesOutputs](
        quantize_sequences,
        arguments=SequencesCall,
        outputs=SequencesOutputs,
        validate=_validate,
        allocate=_allocate,
        kernels=(
            kernels.cute("quantize_sequences", cute, kernels.OF_QUANTIZERS, may_hang=False),
            kernels.triton("quantize_sequences", triton.run),
            kernels.reference("quantize_sequences", reference.run),
        ),
        autocast=lambda _: ("x",),
        splits=lambda _: [Split({"x": -2}, {"data": -2, "scales": 0})],
        checks=Checks(
            comparison.exact_differences,
            typical=samples.typical,
            sample=samples.sample,
            variants=samples.VARIANTS,
            values=_check_values,
            miniature=samples.miniature,
        ),
    )
)
