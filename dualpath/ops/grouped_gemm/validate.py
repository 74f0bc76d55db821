"""Checks the grouped GEMM's arguments, without reading any tensor's values."""

from typing import Any

import torch
from torch import Tensor

from dualpath.formats import BlockFP8, QuantizedTensor, encoding_of
from dualpath.ops.checks import check_shape, check_tensor
from dualpath.ops.grouped_gemm.arguments import GemmArguments, rowwise_buffers
from dualpath.specs.buffers import GROUP_PADDING, round_up
from dualpath.specs.grouped_gemm import MAX_EXTENT, WeightGradientCall

DTYPES = (torch.bfloat16, torch.float16)


def forward(args: GemmArguments) -> GemmArguments:
    a, b, offsets, out_dtype = args
    if out_dtype is not None and out_dtype not in DTYPES:
        raise TypeError(f"out_dtype is {out_dtype}; it must be {DTYPES[0]} or {DTYPES[1]}")
    if isinstance(a, QuantizedTensor) or _is_block_fp8(b):
        _check_block_fp8(a, b)
    else:
        check_tensor("a", a, DTYPES, None, "a")
        if out_dtype not in (None, a.dtype):
            raise TypeError(f"out_dtype is {out_dtype}; it must be None or {a.dtype}, like a")
    _check_matrix("a", a)
    rows = _check_rowwise("a", a, None) if isinstance(a, QuantizedTensor) else a
    _check_offsets(offsets, rows, "a")
    if isinstance(b, QuantizedTensor):
        _check_quantized_weights(args, b, rows.device)
    else:
        check_tensor("b", b, (rows.dtype,), rows.device, "a")
        if b.ndim != 3 or b.shape[1] != a.shape[1]:
            raise ValueError(
                f"b has shape {tuple(b.shape)}; it must be (G, K, N), where K = {a.shape[1]} is "
                "a's number of columns. For weights of shape (G, N, K), pass b.mT"
            )
    groups, features, _ = args.weight_shape
    check_shape("offsets", offsets, (groups,), "one end for each of b's groups, with no leading 0")
    padded = isinstance(b, QuantizedTensor) and b.group_sizes is not None
    _check_extents("b", groups * round_up(features, GROUP_PADDING if padded else 1), features)
    return args


def weight_gradient(call: WeightGradientCall) -> WeightGradientCall:
    left, right, offsets = call
    check_tensor("left", left, DTYPES, None, "left")
    check_tensor("right", right, (left.dtype,), left.device, "left")
    _check_matrix("left", left)
    _check_matrix("right", right)
    check_shape("right", right, (left.shape[0], right.shape[1]), "as many rows as left")
    _check_offsets(offsets, left, "left")
    _check_extents("the result", offsets.shape[0] * left.shape[1], right.shape[1])
    return call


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


def _is_block_fp8(operand: object) -> bool:
    return isinstance(operand, QuantizedTensor) and isinstance(operand.format, BlockFP8)


def _check_block_fp8(a: Any, b: Any) -> None:
    def described(operand: Any) -> str:
        quantized = isinstance(operand, QuantizedTensor)
        return str(operand.format) if quantized else f"a {type(operand).__name__}"

    for operand in (a, b):
        if not _is_block_fp8(operand):
            raise TypeError(
                f"a is {described(a)} and b is {described(b)}; either both are BlockFP8, or a is a "
                "plain tensor and b is a plain one, MXFP8 or NVFP4"
            )
    if a.format.block != (1, 128):
        raise ValueError(f"a has blocks of {a.format.block}; they must be (1, 128)")


def _check_rowwise(name: str, qt: QuantizedTensor, device: torch.device | None) -> Tensor:
    """Returns the data."""
    data, scales = qt.rowwise_data, qt.rowwise_scales
    if data is None or scales is None:
        raise ValueError(f"{name} has no rowwise data; quantize it with rowwise=True")
    expected = rowwise_buffers(qt)
    for part, tensor, buffer in zip(("data", "scales"), (data, scales), expected, strict=True):
        label = f"{name}.rowwise_{part}"
        if isinstance(tensor, Tensor) and tensor.dtype != buffer.dtype:
            raise TypeError(f"{label} has dtype {tensor.dtype}; its format needs {buffer.dtype}")
        check_tensor(label, tensor, (buffer.dtype,), device or getattr(data, "device", None), "a")
        check_shape(label, tensor, buffer.shape, f"the format's, for shape {tuple(qt.shape)}")
    return data


def _check_quantized_weights(args: GemmArguments, b: QuantizedTensor, device: torch.device) -> None:
    sizes, depth = b.group_sizes, args.a.shape[1]
    if sizes is not None:
        check_tensor("b.group_sizes", sizes, (torch.int32,), device, "a")
        check_shape("b.group_sizes", sizes, tuple(args.offsets.shape), "that of offsets")
    shape = args.weight_shape
    if len(shape) != 3 or shape[2] != depth:
        raise ValueError(
            f"b has shape {tuple(b.shape)}; quantized weights must be (G, N, K), or G equal groups "
            f"of (G * N, K), where K = {depth} is a's number of columns"
        )
    _check_rowwise("b", b, device)
    if encoding_of(b.format).tensor_scale:
        amax = b.rowwise_amax
        if not isinstance(amax, Tensor) or amax.dtype != torch.float32:
            raise TypeError("b.rowwise_amax must be a tensor of dtype torch.float32")
        check_tensor("b.rowwise_amax", amax, (torch.float32,), device, "a")
        if amax.ndim or sizes is not None:
            check_shape("b.rowwise_amax", amax, shape[:1], "one for each group")
