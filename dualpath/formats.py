"""Quantization formats, the layout of their buffers, and `QuantizedTensor`.

Saved files name these classes by module and name, so they can't move.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_SAVED_VERSION = 2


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
    if dtype not in FP8_DTYPES:
        raise TypeError(f"dtype is {dtype}; it must be {FP8_DTYPES[0]} or {FP8_DTYPES[1]}")
    _check_flags(**flags)


def _check_flags(**flags: bool) -> None:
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


@dataclass(frozen=True)
class NVFP4(_Saved):
    """E2M1 elements with one E4M3 scale per 16, and one FP32 amax per direction.

    An element decodes as `element * ((scale * amax) * (1 / 2688))`. A byte holds two, the even one
    in its low half. The columnwise buffers are the rowwise buffers of the transpose.

    Attributes:
        swizzle: Scales are in the order that block-scaled GEMMs read.
        block_2d: The 16 blocks of a 16 x 16 square share a scale, which is stored for each.
        hadamard: The columnwise direction holds a Hadamard transform of each run of 16 rows.
        stochastic: Elements round up or down at random, so that their mean is right.
    """

    rowwise: bool = True
    columnwise: bool = False
    swizzle: bool = False
    block_2d: bool = False
    hadamard: bool = False
    stochastic: bool = False

    def __post_init__(self) -> None:
        _check_flags(
            rowwise=self.rowwise,
            columnwise=self.columnwise,
            swizzle=self.swizzle,
            block_2d=self.block_2d,
            hadamard=self.hadamard,
            stochastic=self.stochastic,
        )
        if self.hadamard and not self.columnwise:
            raise ValueError("hadamard transforms the columnwise direction; set columnwise too")


Format = MXFP8 | BlockFP8 | NVFP4
FORMATS = (MXFP8, BlockFP8, NVFP4)
BUFFERS = ("rowwise_data", "rowwise_scales", "columnwise_data", "columnwise_scales")
_TENSORS = (*BUFFERS, "amax", "rowwise_amax", "columnwise_amax", "group_sizes")


@dataclass(frozen=True, eq=False)
class QuantizedTensor(_Saved):
    """The buffers of a quantized tensor, whose leading dimensions are folded into the rows.

    A direction that the format doesn't have is None, and so is `amax` unless it was asked for.
    Only NVFP4 has `rowwise_amax` and `columnwise_amax`, which it needs to decode.

    A grouped result has `group_sizes`, as int32 `(G,)`, and each amax is `(G,)` instead of `()`.
    `split` gives each group by itself.
    """

    format: Format
    shape: torch.Size
    rowwise_data: Tensor | None = None
    rowwise_scales: Tensor | None = None
    columnwise_data: Tensor | None = None
    columnwise_scales: Tensor | None = None
    amax: Tensor | None = None
    rowwise_amax: Tensor | None = None
    columnwise_amax: Tensor | None = None
    group_sizes: Tensor | None = None

    def split(self) -> list["QuantizedTensor"]:
        """Each group as if it had been quantized alone. It reads `group_sizes` on the host.

        A buffer is a view if the group's share already has that layout, and otherwise a copy.
        """
        if self.group_sizes is None:
            raise ValueError("this QuantizedTensor has no groups; quantize with group_sizes")
        encoding, columns = Encoding.of(self.format), self.shape[-1]
        parts = []
        for index, group in enumerate(place_groups(encoding, self.group_sizes.tolist())):
            tensors = {
                name: amax[index]
                for name in ("amax", "rowwise_amax", "columnwise_amax")
                if (amax := getattr(self, name)) is not None
            }
            for columnwise, names in ((False, BUFFERS[:2]), (True, BUFFERS[2:])):
                data, scales = (getattr(self, name) for name in names)
                if data is not None:
                    views = group_views(encoding, group, columns, columnwise, data, scales)
                    alone = buffers(encoding, group.rows, columns, columnwise)
                    tensors |= dict(zip(names, map(laid_out, views, alone), strict=True))
            parts.append(QuantizedTensor(self.format, torch.Size((group.rows, columns)), **tensors))
        return parts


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
torch.serialization.add_safe_globals([*FORMATS, QuantizedTensor])


class Encoding(NamedTuple):
    """A format as kernels see it: plain values that can be a compile key or an op's arguments."""

    block: int  # elements along the quantized axis
    square: bool  # a block is as tall as it is long
    e5m2: bool
    rowwise: bool
    columnwise: bool
    swizzle: bool
    hadamard: bool = False
    stochastic: bool = False

    @staticmethod
    def of(fmt: Format) -> "Encoding":
        if isinstance(fmt, NVFP4):
            options = (fmt.rowwise, fmt.columnwise, fmt.swizzle, fmt.hadamard, fmt.stochastic)
            return Encoding(16, fmt.block_2d, False, *options)
        common = (fmt.dtype == torch.float8_e5m2, fmt.rowwise, fmt.columnwise)
        if isinstance(fmt, MXFP8):
            return Encoding(32, False, *common, fmt.swizzle)
        return Encoding(128, fmt.block[0] == 128, *common, False)

    @property
    def format(self) -> Format:
        if self.fp4:
            options = (self.swizzle, self.square, self.hadamard, self.stochastic)
            return NVFP4(self.rowwise, self.columnwise, *options)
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
    def fp4(self) -> bool:
        return self.block == 16

    @property
    def amax_only(self) -> "Encoding":
        """With no direction, and nothing else that the amax doesn't depend on."""
        return Encoding(self.block, False, False, False, False, False, self.hadamard)

    @property
    def padding(self) -> int:
        """Scale buffers cover both extents rounded up to at most this."""
        return 128 if self.block < 128 else 512 if self.square else 1

    @property
    def packing(self) -> int:
        """Elements in 32 bytes. The lines of a group's transposed data are padded to that."""
        return 64 if self.fp4 else 32

    def scale_layout(self, columnwise: bool) -> str:
        """The `layout` of `scale_offset`."""
        if self.fp4:
            return "fp4_swizzled" if self.swizzle else "fp4_rows"
        if not self.microscaled:
            return "squares" if self.square else "strips"
        return "swizzled" if self.swizzle else "columns" if columnwise else "rows"


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    column_major: bool = False


def round_up(value: int, multiple: int) -> int:
    return (value + (multiple - 1)) // multiple * multiple


def buffers(
    encoding: Encoding, rows: int, columns: int, columnwise: bool, groups: int | None = None
) -> tuple[Buffer, Buffer]:
    """(data, scales) of one direction, with room for any sizes of that many groups."""
    if groups is not None:
        return _grouped_buffers(encoding, rows, columns, columnwise, groups)
    lines, depth = (columns, rows) if columnwise else (rows, columns)
    if encoding.fp4:
        scales = Buffer((round_up(lines, 128), round_up(depth, 64) // 16), torch.uint8)
        return Buffer((lines, (depth + 1) // 2), torch.uint8), scales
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


def laid_out(tensor: Tensor, buffer: Buffer) -> Tensor:
    """`tensor`, dense and in the buffer's order, with zeros for any padding that it lacks."""
    if tensor.shape != buffer.shape:
        tensor = torch.nn.functional.pad(tensor, (0, buffer.shape[-1] - tensor.shape[-1]))
    return tensor.T.contiguous().T if buffer.column_major else tensor.contiguous()


class Group(NamedTuple):
    """Where a group lies, in three ways of counting rows. Groups follow each other in each.

    All three are the same if every size is a multiple of 128.
    """

    first: int
    rows: int
    padded_first: int  # every group rounded up to `BAND` rows
    padded_rows: int
    packed_first: int  # every group rounded up to `Encoding.packing` rows
    packed_rows: int


BAND = 128


def place_groups(encoding: Encoding, sizes: Sequence[int]) -> Iterator[Group]:
    first = padded_first = packed_first = 0
    for rows in sizes:
        padded, packed = round_up(rows, BAND), round_up(rows, encoding.packing)
        yield Group(first, rows, padded_first, padded, packed_first, packed)
        first, padded_first, packed_first = (
            first + rows,
            padded_first + padded,
            packed_first + packed,
        )


def group_capacity(encoding: Encoding, rows: int, groups: int) -> tuple[int, int]:
    """(padded rows, packed rows) that no sizes can exceed."""
    padded = round_up(rows + (BAND - 1) * groups, max(BAND, encoding.padding))
    return padded, round_up(rows + (encoding.packing - 1) * groups, encoding.packing)


def _grouped_buffers(
    encoding: Encoding, rows: int, columns: int, columnwise: bool, groups: int
) -> tuple[Buffer, Buffer]:
    padded, packed = group_capacity(encoding, rows, groups)
    data, tall_scales = buffers(encoding, rows, columns, columnwise)
    scales = buffers(encoding, padded, columns, columnwise)[1]
    if not columnwise or encoding.microscaled:
        return data, tall_scales if scales.column_major else scales
    if not encoding.fp4:
        return Buffer((columns * packed,), data.dtype), scales
    return (
        Buffer((columns * (packed // 2),), torch.uint8),
        Buffer((round_up(columns, 128) * (packed // 16),), torch.uint8),
    )


def group_views(
    encoding: Encoding, group: Group, columns: int, columnwise: bool, data: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor]:
    """One group's share of a direction's buffers.

    Data that is not transposed, and rowwise 1 x 128 scales, are those of one tall tensor. Other
    scales start at the group's padded row. Transposed data, and NVFP4's scales for it, are flat:
    one matrix after another, each as long as its group's packed rows.
    """

    def padded(axis: int, rows_per_entry: int) -> Tensor:
        first, count = group.padded_first // rows_per_entry, group.padded_rows // rows_per_entry
        return scales.narrow(axis, first, count)

    def packed(flat: Tensor, lines: int, rows_per_entry: int) -> Tensor:
        first, count = group.packed_first // rows_per_entry, group.packed_rows // rows_per_entry
        return flat.narrow(0, lines * first, lines * count).view(lines, count)

    if columnwise and encoding.fp4:
        elements = packed(data, columns, 2)[:, : (group.rows + 1) // 2]
        return elements, packed(scales, round_up(columns, 128), 16)
    if columnwise and not encoding.microscaled:
        return packed(data, columns, 1)[:, : group.rows], padded(1, 128)
    elements = data.narrow(0, group.first, group.rows)
    if columnwise:
        return elements, padded(0, 32)
    if encoding.block < 128:
        return elements, padded(0, 1)
    if encoding.square:
        return elements, padded(0, 128)
    return elements, scales.narrow(0, group.first, group.rows)


# Both kernel languages compile the next two functions, so they keep to what all three share (Triton
# knows no `str`, hence the quotes). A direction has `lines` rows (or columns) of `depth` elements;
# `block` counts blocks along a line.


def scale_offset(layout: "str", line: int, block: int, lines: int, depth: int) -> int:
    """Where a scale is, in elements. `line` and `block` must be 64-bit."""
    tiles = (depth + 127) >> 7
    if layout == "fp4_rows" or layout == "fp4_swizzled":
        tiles = (depth + 63) >> 6
    if layout == "swizzled" or layout == "fp4_swizzled":
        tile = (line >> 7) * tiles + (block >> 2)
        offset = tile * 512 + (line & 31) * 16 + ((line >> 5) & 3) * 4 + (block & 3)
    elif layout == "rows" or layout == "fp4_rows":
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
    if layout == "fp4_rows" or layout == "fp4_swizzled":
        tiles = (depth + 63) >> 6
    if layout == "strips":
        exists = (line < lines) & (block < tiles)
    elif layout == "squares":
        exists = (line < lines) & (block < ((tiles + 3) & -4))
    else:
        exists = (line < ((lines + 127) & -128)) & (block < tiles * 4)
    return exists
