"""The table through which a quantization kernel finds its group.

A setup kernel writes one entry for every 128 padded rows. The rows past the last group count as
one more group. It has nothing to read, and takes all the room that is left, so that the kernels
zero it as they do any padding.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dualpath.specs.buffers import GROUP_PADDING, group_capacity
from dualpath.specs.encoding import Encoding
from dualpath.specs.scale_layout import ScaleLayout


class Entry(NamedTuple):
    """The fields of a `buffers.Group` and two more, each an int32."""

    first: Any
    rows: Any
    padded_first: Any
    padded_rows: Any
    packed_first: Any
    packed_rows: Any
    live_rows: Any  # This many are read: `rows`, or 0 past the last group.
    group: Any


class Table(NamedTuple):
    entries: Tensor
    padded_rows: int
    packed_rows: int


def allocate_table(
    encoding: Encoding | None, rows: int, group_sizes: Tensor | None
) -> Table | None:
    """None for a call without groups."""
    if encoding is None or group_sizes is None:
        return None
    padded, packed = group_capacity(encoding, rows, group_sizes.shape[0])
    entries = group_sizes.new_empty(
        (padded // GROUP_PADDING, len(Entry._fields)), dtype=torch.int32
    )
    return Table(entries, padded, packed)


def scale_place(
    layout: "ScaleLayout", columnwise: "bool", entry: "Any", rows: int, capacity: int, columns: int
) -> "tuple[int, int, int]":
    """Where a group's scales start, then the rows to tell `scale_offset` and `scale_exists`.

    Both kernel languages compile this. `rows` and `capacity` are the whole tensor's, and
    `columns` must be 64-bit.
    """
    first, own_rows, padded_first, padded_rows, packed_first, packed_rows, _, _ = entry
    tiles = (columns + 127) >> 7
    if layout.per_group:
        place = (tiles * (512 >> layout.tile_shift) * packed_first, packed_rows, packed_rows)
    elif layout.order == "strips":
        if columnwise:
            place = (columns * (padded_first >> 7), padded_rows, padded_rows)
        else:
            place = (first, rows, own_rows)
    elif layout.order == "squares":
        if columnwise:
            place = (padded_first >> 7, capacity, padded_rows)
        else:
            place = (((tiles + 3) & -4) * (padded_first >> 7), padded_rows, padded_rows)
    else:
        tiles = (columns + ((1 << layout.tile_shift) - 1)) >> layout.tile_shift
        place = (tiles * 4 * padded_first, padded_rows, padded_rows)
    return place
