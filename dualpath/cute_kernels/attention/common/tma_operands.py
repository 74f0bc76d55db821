"""A forward kernel's TMA descriptors, and where the boxes of a key tile lie."""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Int32, cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels.attention.common.arguments import Arguments, PageTable
from dualpath.cute_kernels.attention.common.pages import find_page, row_in_page
from dualpath.cute_kernels.attention.common.scheduler import WorkTile
from dualpath.cute_kernels.attention.common.tma import Box, Place
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.panels import Descriptor

Places = Callable[[Int32], Place]  # It gives the place of a tile's box, by that box's number.


class Boxes(NamedTuple):
    q: Box
    kv: Box  # It is a key tile, or the part of one that a page is sure to hold.
    out: Box
    wide_q: Box | None


class Descriptors(NamedTuple):
    q: Descriptor
    k: Descriptor
    v: Descriptor
    out: Descriptor
    wide_q: Descriptor | None

    def prefetch(self) -> None:
        for descriptor in filter(None, self):
            cpasync.prefetch_descriptor(descriptor.atom)


def describe(boxes: Boxes, args: Arguments, table: PageTable | None) -> Descriptors:
    problem = args.problem
    entries = ptx.select(problem.dense != 0, problem.batch, 1)
    queries = (entries, args.queries.rows, problem.heads_q)
    keys = (entries, args.keys.rows, problem.heads_kv)
    if table is not None:
        keys = (cutlass.max(table.pages, 1), table.size, problem.heads_kv)
    load, store = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
    wide_q = None
    if boxes.wide_q is not None:
        wide_q = boxes.wide_q.describe(load, args.q, (*queries, problem.head_dim))
    return Descriptors(
        boxes.q.describe(load, args.q, (*queries, problem.head_dim)),
        boxes.kv.describe(load, args.k, (*keys, problem.head_dim)),
        boxes.kv.describe(load, args.v, (*keys, problem.head_dim_v)),
        boxes.out.describe(store, args.out, (*queries, problem.head_dim_v)),
        wide_q,
    )


def key_places(
    work: WorkTile, first: Int32, table: PageTable, page_rows: int, boxes: int
) -> Places:
    """Returns the boxes of the key tile that starts at `first`. `page_rows` is 0 without pages."""
    if page_rows:
        return _paged_places(work, first, table, page_rows, boxes)
    whole = Place(work.entry, work.k_row + first, work.keys - first, work.kv_head)
    return lambda _: whole


def _paged_places(work: WorkTile, first: Int32, table: PageTable, rows: int, boxes: int) -> Places:
    """Boxes past the last key repeat the last live one. The mask hides them."""
    last = (work.keys - 1) & -rows
    key = cutlass.min(first + cute.arch.lane_idx() % boxes * rows, last)
    pages = find_page(table, work.sequence, work.k_row + key)

    def place(box: Int32) -> Place:
        key = cutlass.min(first + box * rows, last)
        row = row_in_page(table, work.k_row + key)
        return Place(cute.arch.shuffle_sync(pages, box), row, work.keys - key, work.kv_head)

    return place
