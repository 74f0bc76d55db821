"""Turns the grouped GEMM's public arguments into a validated call, and back. Reads no values."""

import math
from typing import Any

import torch
from torch import Tensor

from dualpath.formats import BlockFP8, QuantizedTensor, encoding_of
from dualpath.ops.checks import check_shape, check_tensor
from dualpath.specs.buffers import buffers, laid_out
from dualpath.specs.grouped_gemm import (
    MAX_EXTENT,
    GemmCall,
    Storage,
    WeightGradientCall,
    as_operand,
)

DTYPES = (torch.bfloat16, torch.float16)


def forward(a: Any, b: Any, offsets: Any, out_dtype: Any) -> GemmCall:
    if out_dtype is not None and out_dtype not in DTYPES:
        raise TypeError(f"out_dtype is {out_dtype}; it must be {DTYPES[0]} or {DTYPES[1]}")
    block_fp8 = isinstance(b, QuantizedTensor) and isinstance(b.format, BlockFP8)
    if isinstance(a, QuantizedTensor) or block_fp8:
        _check_block_fp8(a, b)
        _check_matrix("a", a)
        (data, a_scales), a_e5m2 = _rowwise("a", a, None), as_operand(encoding_of(a.format))
        dtype = out_dtype or torch.bfloat16
    else:
        check_tensor("a", a, DTYPES, None, "a")
        _check_matrix("a", a)
        if out_dtype not in (None, a.dtype):
            raise TypeError(f"out_dtype is {out_dtype}; it must be None or {a.dtype}, like a")
        data, a_scales, a_e5m2, dtype = a, None, None, a.dtype
    _check_offsets(offsets, data, "a")
    if isinstance(b, QuantizedTensor):
        call = _with_quantized_weights(data, b, offsets, dtype)
        call = call._replace(storage=call.storage._replace(a=a_e5m2), a_scales=a_scales)
    else:
        check_tensor("b", b, (dtype,), data.device, "a")
        if b.ndim != 3 or b.shape[1] != data.shape[1]:
            raise ValueError(
                f"b has shape {tuple(b.shape)}; it must be (G, K, N), where K = {data.shape[1]} is "
                "a's number of columns. For weights of shape (G, N, K), pass b.mT"
            )
        call = GemmCall(data, b.mT, offsets, dtype)
    groups, _, features, depth = call.extents
    check_shape("offsets", offsets, (groups,), "one end for each of b's groups, with no leading 0")
    _check_extents("b", groups * call.scale_lines, features, depth)
    return call


def weight_gradient(left: Any, right: Any, offsets: Any) -> WeightGradientCall:
    check_tensor("left", left, DTYPES, None, "left")
    check_tensor("right", right, (left.dtype,), left.device, "left")
    _check_matrix("left", left)
    _check_matrix("right", right)
    check_shape("right", right, (left.shape[0], right.shape[1]), "as many rows as left")
    _check_offsets(offsets, left, "left")
    _check_extents("the result", offsets.shape[0] * left.shape[1], right.shape[1])
    return WeightGradientCall(left, right, offsets)


def public(call: GemmCall) -> dict[str, Any]:
    a: Any = call.a
    if call.a_scales is not None:
        fmt = BlockFP8(dtype=call.storage.activations.element_type.dtype)
        a = QuantizedTensor(fmt, a.shape, a.view(fmt.dtype), call.a_scales)
    b = call.weights.mT if call.weight_scales is None else quantized_weights(call)
    return {"a": a, "b": b, "offsets": call.offsets, "out_dtype": call.dtype}


def quantized_weights(call: GemmCall) -> QuantizedTensor:
    encoding, (groups, _, features, depth) = call.storage.weights, call.extents
    data = call.weights.flatten(0, 1)
    return QuantizedTensor(
        encoding.format,
        torch.Size((groups, features, depth)),
        data.view(encoding.dtype) if call.storage.fp8_mma else data,
        call.weight_scales,
        rowwise_amax=call.amax,
        group_sizes=call.group_sizes,
    )


def _check_matrix(name: str, matrix: Tensor | QuantizedTensor) -> None:
    if len(matrix.shape) != 2:
        raise ValueError(f"{name} has shape {tuple(matrix.shape)}; it must have two dimensions")
    _check_extents(name, *matrix.shape)


def _check_extents(name: str, *extents: int) -> None:
    for extent in extents:
        if extent > MAX_EXTENT:
            raise ValueError(f"{name} has {extent} rows or columns; the most is {MAX_EXTENT}")


def _check_offsets(offsets: Any, rows: Tensor, name: str) -> None:
    if isinstance(offsets, Tensor) and offsets.dtype != torch.int32:
        raise TypeError(
            f"offsets has dtype {offsets.dtype}; it must be torch.int32, as from "
            "sizes.cumsum(0, dtype=torch.int32)"
        )
    check_tensor("offsets", offsets, (torch.int32,), rows.device, name)
    if offsets.ndim != 1:
        raise ValueError(f"offsets has shape {tuple(offsets.shape)}; it must have one dimension")


def _check_block_fp8(a: Any, b: Any) -> None:
    def described(operand: Any) -> str:
        quantized = isinstance(operand, QuantizedTensor)
        return str(operand.format) if quantized else f"a {type(operand).__name__}"

    for operand in (a, b):
        if not (isinstance(operand, QuantizedTensor) and isinstance(operand.format, BlockFP8)):
            raise TypeError(
                f"a is {described(a)} and b is {described(b)}; either both are BlockFP8, or a is a "
                "plain tensor and b is a plain one, MXFP8 or NVFP4"
            )
    if a.format.block != (1, 128):
        raise ValueError(f"a has blocks of {a.format.block}; they must be (1, 128)")


def _rowwise(name: str, qt: QuantizedTensor, device: torch.device | None) -> tuple[Tensor, Tensor]:
    """Its data as bytes, and its scales, dense."""
    data, scales = qt.rowwise_data, qt.rowwise_scales
    if data is None or scales is None:
        raise ValueError(f"{name} has no rowwise data; quantize it with rowwise=True")
    groups = None if qt.group_sizes is None else qt.group_sizes.shape[0]
    rows = math.prod(qt.shape[:-1])
    expected = buffers(encoding_of(qt.format), rows, qt.shape[-1], False, groups)
    for part, tensor, buffer in zip(("data", "scales"), (data, scales), expected, strict=True):
        label = f"{name}.rowwise_{part}"
        if isinstance(tensor, Tensor) and tensor.dtype != buffer.dtype:
            raise TypeError(f"{label} has dtype {tensor.dtype}; its format needs {buffer.dtype}")
        check_tensor(label, tensor, (buffer.dtype,), device or getattr(data, "device", None), "a")
        check_shape(label, tensor, buffer.shape, f"the format's, for shape {tuple(qt.shape)}")
    return data.detach().view(torch.uint8), laid_out(scales.detach(), expected[1])


def _with_quantized_weights(
    a: Tensor, b: QuantizedTensor, offsets: Tensor, dtype: torch.dtype
) -> GemmCall:
    shape, sizes, encoding = tuple(b.shape), b.group_sizes, encoding_of(b.format)
    if sizes is not None:
        check_tensor("b.group_sizes", sizes, (torch.int32,), a.device, "a")
        check_shape("b.group_sizes", sizes, tuple(offsets.shape), "that of offsets")
        if len(shape) == 2 and sizes.shape[0] > 0 and shape[0] % sizes.shape[0] == 0:
            shape = sizes.shape[0], shape[0] // sizes.shape[0], shape[1]
    if len(shape) != 3 or shape[2] != a.shape[1]:
        raise ValueError(
            f"b has shape {tuple(b.shape)}; quantized weights must be (G, N, K), or G equal groups "
            f"of (G * N, K), where K = {a.shape[1]} is a's number of columns"
        )
    data, scales = _rowwise("b", b, a.device)
    amax = b.rowwise_amax if encoding.tensor_scale else None
    if encoding.tensor_scale:
        if not isinstance(amax, Tensor) or amax.dtype != torch.float32:
            raise TypeError("b.rowwise_amax must be a tensor of dtype torch.float32")
        check_tensor("b.rowwise_amax", amax, (torch.float32,), a.device, "a")
        if amax.ndim or sizes is not None:
            check_shape("b.rowwise_amax", amax, shape[:1], "one for each group")
        amax = amax.detach()
    weights = data.unflatten(0, shape[:2])
    return GemmCall(
        a, weights, offsets, dtype, Storage(None, as_operand(encoding)), None, scales, amax, sizes
    )
