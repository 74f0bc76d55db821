"""The torch ops that `torch.export` programs saved with dualpath 0.1 name.

Each has its old schema, and turns its arguments into a call of today's op. Nothing else uses them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dualpath.formats import FP8_DTYPES, MXFP8, NVFP4, BlockFP8, Format, QuantizedTensor
from dualpath.ops.grouped_gemm.api import grouped_gemm
from dualpath.ops.merge.api import merge_attention
from dualpath.ops.quantize.api import dequantize
from dualpath.ops.quantize_sequences.api import quantize_sequences
from dualpath.runtime import frontend, library, records, settings
from dualpath.runtime.registry import OPS
from dualpath.specs.activations import GATED_KINDS, PARAMETERS
from dualpath.specs.attention import LSE_LAYOUTS

_OVERRIDES = "str? path, bool? cross_check"
_ATTENTION = (
    "Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? seqlens_q, "
    "Tensor? seqlens_k, Tensor? sinks, SymInt batch, bool rebase, bool bottom_right, SymInt left, "
    "SymInt right, float scale, float softcap, bool return_lse, bool lse_token_major, "
    f"bool deterministic, {_OVERRIDES}"
)
_SERVING = (
    f"{_ATTENTION}, Tensor? page_table, Tensor? q_descale, Tensor? k_descale, Tensor? v_descale, "
    "Tensor? out_scale, ScalarType? out_dtype, bool return_amax"
)


def _define(schema: str, function: Callable[..., Any]) -> None:
    """`function` gets the arguments by name."""
    name = library.LIBRARY.define(schema)
    names = [argument.name for argument in torch._C.parse_schema(schema).arguments]

    def run(*values: Any) -> Any:
        given = dict(zip(names, values, strict=True))
        with settings.overridden(given.pop("path"), given.pop("cross_check")):
            return function(**given)

    library.LIBRARY.impl(name, run, "CompositeImplicitAutograd")


def _call(name: str, **given: Any) -> Any:
    return frontend.call(OPS[name], records.from_arguments(OPS[name].arguments, given))


def _attention(
    batch: int, bottom_right: bool, left: int, right: int, lse_token_major: bool, **given: Any
) -> tuple[Tensor, ...]:
    """An output that wasn't asked for is empty."""
    outputs = _call(
        "attention" if given["q"].ndim == 4 else "varlen_attention",
        align="bottom_right" if bottom_right else "top_left",
        window=(left, right),
        lse_layout=LSE_LAYOUTS[lse_token_major],
        **given,
    )
    return tuple(given["q"].new_empty(0, dtype=torch.float32) if x is None else x for x in outputs)


def _format(encoding: Sequence[int]) -> Format:
    block, *flags = encoding
    square, e5m2, rowwise, columnwise, swizzle, hadamard, stochastic = map(bool, flags)
    if block == 16:  # A call of `amax` had no direction.
        return NVFP4(rowwise, columnwise or not rowwise, swizzle, square, hadamard, stochastic)
    if block == 32:
        return MXFP8(FP8_DTYPES[e5m2], rowwise, columnwise, swizzle)
    return BlockFP8((128 if square else 1, 128), rowwise, columnwise, FP8_DTYPES[e5m2])


def _fused(
    name: str, x: Tensor, encoding: Sequence[int], fake: bool, amax: bool, **given: Any
) -> list[Tensor]:
    """Both `_fused` and `_quantize`. They returned only the outputs that the call has."""
    function = given.pop("function", None)
    if given.pop("gated", False):
        given["kind"] = next(kind for kind, first in GATED_KINDS.items() if first == function)
    elif "activation" in name:
        given["kind"] = function
    given |= {"amax": given.pop("given_amax", None), "with_amax": amax}
    if name == "activation_backward" and given["dy"] is None:
        given["dy"] = x
    unused = {each for names in PARAMETERS.values() for each in names} - {
        *PARAMETERS.get(function, ())
    }
    # Every option was passed to every op, and 0 or None stood for its absence.
    given = {key: value for key, value in given.items() if key not in unused and value is not None}
    given = {k: v for k, v in given.items() if v is not False and (k != "interleave" or v)}
    outputs = _call(name, x=x, fmt=_format(encoding) if encoding else None, **given)
    return [output for output in outputs if output is not None]


def _dequantize(
    data: Tensor, scales: Tensor, encoding: Sequence[int], columnwise: bool, dtype: torch.dtype,
    rows: int, columns: int, amax: Tensor | None, group_sizes: Tensor | None,
) -> Tensor:  # fmt: skip
    direction, parts = (
        "columnwise" if columnwise else "rowwise",
        dict(data=data, scales=scales, amax=amax),
    )
    fields = {f"{direction}_{part}": tensor for part, tensor in parts.items()}
    qt = QuantizedTensor(
        _format(encoding), torch.Size((rows, columns)), group_sizes=group_sizes, **fields
    )
    return dequantize(qt, dtype, columnwise=columnwise)


def _grouped_gemm(
    a: Tensor, weights: Tensor, offsets: Tensor, a_scales: Tensor | None,
    weight_scales: Tensor | None, amax: Tensor | None, group_sizes: Tensor | None,
    dtype: torch.dtype, kind: str, swizzled: bool, a_e5m2: bool, b_e5m2: bool,
) -> Tensor:  # fmt: skip
    if kind == "plain":
        return grouped_gemm(a, weights.mT, offsets)
    block = {"nvfp4": 16, "mxfp8": 32}.get(kind, 128)
    fmt = _format([block, kind == "squares", b_e5m2, True, False, swizzled, False, False])
    data, shape = weights.flatten(0, 1), torch.Size((*weights.shape[:2], a.shape[1]))
    data = data if a_scales is None else data.view(FP8_DTYPES[b_e5m2])
    b = QuantizedTensor(fmt, shape, data, weight_scales, rowwise_amax=amax, group_sizes=group_sizes)
    if a_scales is None:
        return grouped_gemm(a, b, offsets)
    strips = BlockFP8(dtype=FP8_DTYPES[a_e5m2])
    rows = QuantizedTensor(strips, a.shape, a.view(strips.dtype), a_scales)
    return grouped_gemm(rows, b, offsets, out_dtype=dtype)


def _quantize_sequences(x: Tensor, batch: int, along_tokens: bool, **given: Any) -> Any:
    return quantize_sequences(x, "v" if along_tokens else "k", **given)


_define(f"_attention({_ATTENTION}) -> (Tensor, Tensor)", lambda **x: _attention(**x)[:2])
_define(f"_attention_serving({_SERVING}) -> (Tensor, Tensor, Tensor)", _attention)
_define(
    f"_attention_out(Tensor(a!) out, {_SERVING}) -> (Tensor, Tensor)",
    lambda **x: _attention(**x)[1:],
)
_define(
    f"_merge(Tensor[] outs, Tensor[] lses, bool lse_token_major, {_OVERRIDES}) -> (Tensor, Tensor)",
    lambda lse_token_major, **x: merge_attention(**x, lse_layout=LSE_LAYOUTS[lse_token_major]),
)
_define(
    "_fused(Tensor x, Tensor? dy, str function, bool gated, int interleave, float limit, "
    "float alpha, float offset, float beta1, float beta2, int[] encoding, bool fake, bool amax, "
    f"bool dbias, str name, {_OVERRIDES}) -> Tensor[]",
    _fused,
)
_define(
    "_quantize(Tensor x, Tensor? group_sizes, Tensor? given_amax, Tensor? rng_state, "
    f"int[] encoding, bool fake, bool amax, str name, {_OVERRIDES}) -> Tensor[]",
    _fused,
)
_define(
    "_dequantize(Tensor data, Tensor scales, SymInt[] encoding, bool columnwise, ScalarType dtype, "
    f"SymInt rows, SymInt columns, Tensor? amax, Tensor? group_sizes, {_OVERRIDES}) -> Tensor",
    _dequantize,
)
_define(
    "_grouped_gemm(Tensor a, Tensor weights, Tensor offsets, Tensor? a_scales, "
    "Tensor? weight_scales, Tensor? amax, Tensor? group_sizes, ScalarType dtype, str kind, "
    f"bool swizzled, bool a_e5m2, bool b_e5m2, {_OVERRIDES}) -> Tensor",
    _grouped_gemm,
)
_define(
    "_quantize_sequences(Tensor x, Tensor? cu_seqlens, Tensor? seqlens, SymInt batch, bool rebase, "
    f"bool along_tokens, ScalarType dtype, {_OVERRIDES}) -> (Tensor, Tensor)",
    _quantize_sequences,
)
