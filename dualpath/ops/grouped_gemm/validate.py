"""Checks the grouped GEMM's arguments, without reading any tensor's values."""

import math
from typing import Any

import torch
from torch import Tensor

from dualpath.formats import MXFP8, NVFP4, BlockFP8, QuantizedTensor, encoding_of
from dualpath.ops.checks import (
    FLOATS,
    HALVES,
    check_fixed_dtype,
    check_shape,
    check_tensor,
    check_writable,
    refuse_gradients,
)
from dualpath.ops.grouped_gemm.arguments import (
    GemmArguments,
    QuantizedGradientArguments,
    buffers_of,
    stacked_shape,
)
from dualpath.specs.buffers import GROUP_PADDING, round_up
from dualpath.specs.grouped_gemm import MAX_EXTENT, WeightGradientCall


def forward(args: GemmArguments, has_recipe: bool = False) -> GemmArguments:
    """A recipe quantizes both operands, so their dtypes needn't match."""
    a, b, offsets, out_dtype = args.a, args.b, args.offsets, args.out_dtype
    _check_out_dtype(out_dtype)
    if not isinstance(args.columnwise, bool):
        raise TypeError(f"columnwise is {args.columnwise!r}; it must be True or False")
    if isinstance(a, QuantizedTensor):
        _check_alike(a=a, b=b)
        _check_strips("a", a)
    else:
        check_tensor("a", a, HALVES, None, "a")
        if out_dtype not in (None, a.dtype) and not has_recipe:
            raise TypeError(f"out_dtype is {out_dtype}; it must be None or {a.dtype}, like a")
        if args.columnwise:
            raise ValueError("columnwise is set, but a is a plain tensor; it must be quantized")
    _check_matrix("a", a)
    rows = _check_direction("a", a, False, None, "a") if isinstance(a, QuantizedTensor) else a
    _check_offsets(offsets, rows, "a")
    if isinstance(b, QuantizedTensor):
        check_quantized_weights("b", b, rows.device, "a", args.columnwise)
        _check_depth(args, b)
    else:
        check_tensor("b", b, FLOATS if has_recipe else (rows.dtype,), rows.device, "a")
        if b.ndim != 3 or b.shape[1] != a.shape[1]:
            raise ValueError(
                f"b has shape {tuple(b.shape)}; it must be (G, K, N), where K = {a.shape[1]} is "
                "a's number of columns. For weights of shape (G, N, K), pass b.mT"
            )
    groups, height, width = args.weight_shape
    why = "one end for each of b's groups, with no leading 0"
    if isinstance(b, QuantizedTensor) and len(b.shape) == 2:
        why += ". Stacked weights are (G, N, K), or (G * N, K) with b.group_sizes"
    check_shape("offsets", offsets, (groups,), why)
    padded = isinstance(b, QuantizedTensor) and b.group_sizes is not None
    features = width if args.columnwise else height
    _check_extents("b", groups * round_up(features, GROUP_PADDING if padded else 1), features)
    if args.columnwise:
        _check_extents("b", groups * round_up(height, GROUP_PADDING))
    if isinstance(a, QuantizedTensor):
        _check_groups_of_a(a, groups, rows.device)
    if args.bias is not None:
        check_tensor("bias", args.bias, FLOATS, rows.device, "a")
        check_shape("bias", args.bias, (groups, features), "one row for each group")
    if args.out is not None:
        check_tensor("out", args.out, (args.dtype,), rows.device, "the result")
        check_shape("out", args.out, (a.shape[0], features), "that of the result")
        check_writable("out", args.out)
        refuse_gradients(args, ("a", "b", "bias", "out"), "a call with out= records no gradient")
    return args


def quantized_gradient(args: QuantizedGradientArguments) -> QuantizedGradientArguments:
    left, right, out_dtype = args
    _check_out_dtype(out_dtype)
    _check_alike(left=left, right=right)
    if encoding_of(left.format).hadamard != encoding_of(right.format).hadamard:
        raise ValueError(
            "only one of left and right has hadamard set; the transform cancels only if both do"
        )
    if (left.group_sizes is None) != (right.group_sizes is None):
        raise ValueError("only one of left and right has group_sizes; both need the same, or none")
    device, groups = None, None
    for name, qt in (("left", left), ("right", right)):
        _check_strips(name, qt)
        if not qt.shape:
            raise ValueError(f"{name} has no dimensions; it needs at least one")
        if qt.group_sizes is not None:
            groups = _check_sizes(name, qt.group_sizes, groups, device, "left")
            device = qt.group_sizes.device
        device = _check_direction(name, qt, True, device, "left").device
        _check_amax(name, qt, True, [() if groups is None else (groups,)], device, "left")
    rows, right_rows = (math.prod(qt.shape[:-1]) for qt in (left, right))
    if rows != right_rows:
        raise ValueError(f"right has {right_rows} rows; it must have {rows}, like left")
    _check_extents("left", rows + GROUP_PADDING * (groups or 0))
    _check_extents("the result", (groups or 1) * left.shape[-1], right.shape[-1])
    return args


def weight_gradient(call: WeightGradientCall) -> WeightGradientCall:
    left, right, offsets = call
    check_tensor("left", left, HALVES, None, "left")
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


def _check_out_dtype(out_dtype: Any) -> None:
    if out_dtype is not None and out_dtype not in HALVES:
        raise TypeError(f"out_dtype is {out_dtype}; it must be {HALVES[0]} or {HALVES[1]}")


def _check_alike(**operands: Any) -> None:
    formats = [x.format if isinstance(x, QuantizedTensor) else None for x in operands.values()]
    if type(formats[0]) is not type(formats[1]) or type(formats[0]) not in (MXFP8, NVFP4, BlockFP8):
        described = (
            f"{name} is {fmt or 'a ' + type(x).__name__}"
            for (name, x), fmt in zip(operands.items(), formats, strict=True)
        )
        raise TypeError(
            f"{' and '.join(described)}; to be multiplied in low precision, both must be MXFP8, "
            "both NVFP4 or both BlockFP8"
        )


def _check_strips(name: str, qt: QuantizedTensor) -> None:
    if isinstance(qt.format, BlockFP8) and qt.format.block != (1, 128):
        raise ValueError(f"{name} has blocks of {qt.format.block}; they must be (1, 128)")


def _check_sizes(
    name: str, sizes: Any, groups: int | None, device: torch.device | None, like: str
) -> int:
    """Returns the number of groups."""
    label = f"{name}.group_sizes"
    check_fixed_dtype(label, sizes, torch.int32, device, like)
    check_shape(label, sizes, (sizes.numel() if groups is None else groups,), "one for each group")
    count: int = sizes.shape[0]
    return count


def _check_direction(
    name: str, qt: QuantizedTensor, columnwise: bool, device: torch.device | None, like: str
) -> Tensor:
    """Returns the data."""
    direction = "columnwise" if columnwise else "rowwise"
    data: Tensor = getattr(qt, f"{direction}_data")
    scales = getattr(qt, f"{direction}_scales")
    if data is None or scales is None:
        raise ValueError(f"{name} has no {direction} data; quantize it with {direction}=True")
    if qt.group_sizes is not None:
        _check_sizes(name, qt.group_sizes, None, device, like)
    expected = buffers_of(qt, columnwise)
    for part, tensor, buffer in zip(("data", "scales"), (data, scales), expected, strict=True):
        label = f"{name}.{direction}_{part}"
        if isinstance(tensor, Tensor) and tensor.dtype != buffer.dtype:
            raise TypeError(f"{label} has dtype {tensor.dtype}; its format needs {buffer.dtype}")
        check_tensor(label, tensor, (buffer.dtype,), device or getattr(data, "device", None), like)
        check_shape(label, tensor, buffer.shape, f"the format's, for shape {tuple(qt.shape)}")
    return data


def _check_amax(
    name: str,
    qt: QuantizedTensor,
    columnwise: bool,
    shapes: list[tuple[int, ...]],
    device: torch.device,
    like: str,
) -> None:
    """It must have one of `shapes`, which differ in length. The first is the usual one."""
    if not encoding_of(qt.format).tensor_scale:
        return
    field = "columnwise_amax" if columnwise else "rowwise_amax"
    label, amax = f"{name}.{field}", getattr(qt, field)
    check_fixed_dtype(label, amax, torch.float32, device, like)
    shape = next((shape for shape in shapes if len(shape) == amax.ndim), shapes[0])
    check_shape(label, amax, shape, "one for each group" if shape else "one for the tensor")


def _check_groups_of_a(a: QuantizedTensor, groups: int, device: torch.device) -> None:
    grouped = a.group_sizes is not None and encoding_of(a.format).tiled_scales
    if grouped:
        _check_sizes("a", a.group_sizes, groups, device, "a")
        _check_extents("a", a.shape[0] + GROUP_PADDING * groups)
    _check_amax("a", a, False, [(groups,) if grouped else ()], device, "a")


def check_quantized_weights(
    name: str, weights: QuantizedTensor, device: torch.device, like: str, columnwise: bool = False
) -> tuple[int, ...]:
    """Checks one direction of stacked matrices, and returns (G, N, K). `like` is on `device`."""
    grouped = weights.group_sizes is not None
    if grouped:
        _check_sizes(name, weights.group_sizes, None, device, like)
    shape, encoding = stacked_shape(weights), encoding_of(weights.format)
    if len(shape) != 3:
        raise ValueError(
            f"{name} has shape {tuple(weights.shape)}; quantized weights must be (G, N, K), or G "
            "equal groups of (G * N, K)"
        )
    groups, rows, _ = shape
    if grouped:
        _check_sizes(name, weights.group_sizes, groups, device, like)
    _check_direction(name, weights, columnwise, device, like)
    shapes: list[tuple[int, ...]] = [(groups,)] if grouped else [(groups,), ()]
    amax = weights.rowwise_amax
    if not columnwise and isinstance(amax, Tensor) and amax.ndim == 2:
        if amax.shape[1] == 0 or rows % amax.shape[1]:
            raise ValueError(
                f"{name}.rowwise_amax has shape {tuple(amax.shape)}; its columns must divide a "
                f"matrix's {rows} rows into equal runs"
            )
        shapes.append((groups, amax.shape[1]))
    _check_amax(name, weights, columnwise, shapes, device, like)
    if columnwise and encoding.hadamard:
        raise ValueError(f"{name} has hadamard set; nothing would undo that transform here")
    if columnwise and not grouped and groups > 1 and rows % encoding.block:
        raise ValueError(
            f"{name} has {rows} rows to a matrix, so a columnwise block of {encoding.block} spans "
            "two matrices; quantize it as (G * N, K), with group_sizes of N each"
        )
    return shape


def _check_depth(args: GemmArguments, b: QuantizedTensor) -> None:
    depth, (letter, axis) = args.a.shape[1], ("N", 1) if args.columnwise else ("K", 2)
    if args.weight_shape[axis] != depth:
        raise ValueError(
            f"b has shape {tuple(b.shape)}; quantized weights must be (G, N, K), or G equal groups "
            f"of (G * N, K), where {letter} = {depth} is a's number of columns"
        )
