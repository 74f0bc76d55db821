"""Quantization formats, the layout of their buffers, and `QuantizedTensor`.

Saved files name these classes by module and name, so they can't move.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

_FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_SAVED_VERSION = 1


class _Saved:
    """Pickles a dataclass as its fields and a version, which `weights_only=True` accepts."""

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _SAVED_VERSION, **vars(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        version = fields.pop("version")
        if version > _SAVED_VERSION:
            raise ValueError(
                f"this {type(self).__name__} was saved in format version {version}, and this "
                f"dualpath reads up to {_SAVED_VERSION}; upgrade dualpath"
            )
        type(self).__init__(self, **fields)


def _check_format(dtype: torch.dtype, **flags: bool) -> None:
    if dtype not in _FP8_DTYPES:
        raise TypeError(f"dtype is {dtype}; it must be {_FP8_DTYPES[0]} or {_FP8_DTYPES[1]}")
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} is {flag!r}; it must be True or False")
    if not (flags["rowwise"] or flags["columnwise"]):
        raise ValueError("the format has no direction; set rowwise, columnwise or both")


@dataclass(frozen=True)
class MXFP8(_Saved):
    """FP8 elements with one power-of-two scale per 32, along rows, columns or both.

    With `swizzle`, scales are in the order that block-scaled GEMMs read.
    """

    dtype: torch.dtype = torch.float8_e4m3fn
    rowwise: bool = True
    columnwise: bool = False
    swizzle: bool = False

    def __post_init__(self) -> None:
        _check_format(
            self.dtype, rowwise=self.rowwise, columnwise=self.columnwise, swizzle=self.swizzle
        )


@dataclass(frozen=True)
class BlockFP8(_Saved):
    """FP8 elements with one FP32 scale per `(1, 128)` or `(128, 128)` block.

    The columnwise buffers are the rowwise buffers of the transpose.
    """

    block: tuple[int, int] = (1, 128)
    rowwise: bool = True
    columnwise: bool = False
    dtype: torch.dtype = torch.float8_e4m3fn

    def __post_init__(self) -> None:
        if self.block not in ((1, 128), (128, 128)):
            raise ValueError(f"block is {self.block!r}; it must be (1, 128) or (128, 128)")
        _check_format(self.dtype, rowwise=self.rowwise, columnwise=self.columnwise)


Format = MXFP8 | BlockFP8
BUFFERS = ("rowwise_data", "rowwise_scales", "columnwise_data", "columnwise_scales")
_TENSORS = (*BUFFERS, "amax")


@dataclass(frozen=True, eq=False)
class QuantizedTensor(_Saved):
    """The buffers of a quantized tensor, whose leading dimensions are folded into the rows.

    A direction that the format doesn't have is None, and so is `amax` unless it was asked for.
    """

    format: Format
    shape: torch.Size
    rowwise_data: Tensor | None = None
    rowwise_scales: Tensor | None = None
    columnwise_data: Tensor | None = None
    columnwise_scales: Tensor | None = None
    amax: Tensor | None = None


def _flatten_with_keys(qt: QuantizedTensor) -> tuple[list[tuple[Any, Any]], Any]:
    names = tuple(name for name in _TENSORS if getattr(qt, name) is not None)
    return [(pytree.GetAttrKey(name), getattr(qt, name)) for name in names], (
        qt.format,
        qt.shape,
        names,
    )


def _flatten(qt: QuantizedTensor) -> tuple[list[Any], Any]:
    entries, context = _flatten_with_keys(qt)
    return [tensor for _, tensor in entries], context


def _unflatten(tensors: Any, context: Any) -> QuantizedTensor:
    fmt, shape, names = context
    return QuantizedTensor(fmt, shape, **dict(zip(names, tensors, strict=True)))


pytree.register_pytree_node(
    QuantizedTensor, _flatten, _unflatten, flatten_with_keys_fn=_flatten_with_keys
)
torch.serialization.add_safe_globals([MXFP8, BlockFP8, QuantizedTensor])


class Encoding(NamedTuple):
    """A format as kernels see it: plain values that can be a compile key or an op's arguments."""

    block: int  # elements along the quantized axis
    square: bool  # a block is as tall as it is long
    e5m2: bool
    rowwise: bool
    columnwise: bool
    swizzle: bool

    @staticmethod
    def of(fmt: Format) -> "Encoding":
        common = (fmt.dtype == torch.float8_e5m2, fmt.rowwise, fmt.columnwise)
        if isinstance(fmt, MXFP8):
            return Encoding(32, False, *common, fmt.swizzle)
        return Encoding(128, fmt.block[0] == 128, *common, False)

    @property
    def format(self) -> Format:
        if self.microscaled:
            return MXFP8(self.dtype, self.rowwise, self.columnwise, self.swizzle)
        return BlockFP8((128 if self.square else 1, 128), self.rowwise, self.columnwise, self.dtype)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float8_e5m2 if self.e5m2 else torch.float8_e4m3fn

    @property
    def microscaled(self) -> bool:
        """Scales are E8M0 bytes, and columnwise data is not transposed."""
        return self.block == 32

    @property
    def padding(self) -> int:
        """Scale buffers cover both extents rounded up to at most this."""
        return 128 if self.microscaled else 512 if self.square else 1

    def scale_layout(self, columnwise: bool) -> str:
        """The `layout` of `scale_offset`."""
        if not self.microscaled:
            return "squares" if self.square else "strips"
        return "swizzled" if self.swizzle else "columns" if columnwise else "rows"


class Buffer(NamedTuple):
    shape: tuple[int, int]
    dtype: torch.dtype
    column_major: bool = False


def round_up(value: int, multiple: int) -> int:
    return (value + (multiple - 1)) // multiple * multiple


def buffers(encoding: Encoding, rows: int, columns: int, columnwise: bool) -> tuple[Buffer, Buffer]:
    """(data, scales) of one direction."""
    lines, depth = (columns, rows) if columnwise else (rows, columns)
    tiles = round_up(depth, 128) // 128
    if encoding.microscaled:
        shape = (
            (4 * tiles, round_up(lines, 128)) if columnwise else (round_up(lines, 128), 4 * tiles)
        )
        return Buffer((rows, columns), torch.uint8), Buffer(shape, torch.uint8)
    data = Buffer((lines, depth), encoding.dtype)
    if encoding.square:
        return data, Buffer((round_up(lines, 128) // 128, round_up(tiles, 4)), torch.float32)
    return data, Buffer((lines, tiles), torch.float32, column_major=True)


# Both kernel languages compile the next two functions, so they keep to what all three share (Triton
# knows no `str`, hence the quotes). A direction has `lines` rows (or columns) of `depth` elements;
# `block` counts blocks along a line.


def scale_offset(layout: "str", line: int, block: int, lines: int, depth: int) -> int:
    """Where a scale is, in elements. `line` and `block` must be 64-bit."""
    tiles = (depth + 127) >> 7
    if layout == "swizzled":
        tile = (line >> 7) * tiles + (block >> 2)
        offset = tile * 512 + (line & 31) * 16 + ((line >> 5) & 3) * 4 + (block & 3)
    elif layout == "rows":
        offset = line * (tiles * 4) + block
    elif layout == "columns":
        offset = block * ((lines + 127) & -128) + line
    elif layout == "strips":
        offset = block * lines + line
    else:
        offset = (line >> 7) * ((tiles + 3) & -4) + block
    return offset


def scale_exists(layout: "str", line: int, block: int, lines: int, depth: int) -> bool:
    """Whether the buffer has a place for this scale, if only as padding."""
    tiles = (depth + 127) >> 7
    if layout == "strips":
        exists = (line < lines) & (block < tiles)
    elif layout == "squares":
        exists = (line < lines) & (block < ((tiles + 3) & -4))
    else:
        exists = (line < ((lines + 127) & -128)) & (block < tiles * 4)
    return exists
