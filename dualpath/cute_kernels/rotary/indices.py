"""Reads what says where a token belongs: its sequence, its position and its place in the cache.

The kernel before this one may still have been running at launch, so no load here is non-coherent.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import clamp, divide, divide_up
from dualpath.cute_kernels.rotary.arguments import Arguments, Cache, Indices, Matrix
from dualpath.specs.attention import MAX_ROWS
from dualpath.specs.rotary import NOWHERE


class Owner(NamedTuple):
    sequence: Int32
    position: Int32  # The number of new tokens before this one in its sequence.
    exists: Boolean


def address_in(matrix: Matrix, row: Any, column: Any) -> Int64:
    return matrix.address + Int64(row) * matrix.row_stride + Int64(column) * matrix.column_stride


def load_integer(matrix: Matrix, row: Any, column: Any, valid: Boolean) -> Int64:
    address, wide = address_in(matrix, row, column), matrix.wide != 0
    (low,) = ptx.load_if(valid, address, 4, fresh=True)
    (high,) = ptx.load_if(valid & wide, address + 4, 4, fresh=True)
    return ptx.select(wide, (Int64(high) << 32) | Int64(Uint32(low)), Int64(low))


@cute.jit
def find_owner(cu_seqlens: Matrix, entry: Int32, token: Int32, batch: Int32) -> Owner:
    """The whole warp has one token, so each round of the search takes 32 probes."""
    sequence, start, exists = entry, Int32(0), Boolean(True)
    if cu_seqlens.address != 0:
        step = batch + 1
        while step > 1:
            step = divide_up(step, 32)
            probe = sequence + cute.arch.lane_idx() * step
            edge = clamp(load_integer(cu_seqlens, 0, probe, probe <= batch), MAX_ROWS)
            before = cute.arch.popc(cute.arch.vote_ballot_sync((probe <= batch) & (edge <= token)))
            last = cutlass.max(Int32(before) - 1, 0)
            sequence, start = sequence + last * step, cute.arch.shuffle_sync(edge, last)
        exists = (sequence < batch) & (start <= token)
    return Owner(sequence, token - start, exists)


def load_index(indices: Indices, owner: Owner) -> Int64:
    return load_integer(indices.matrix, owner.sequence, owner.position, owner.exists)


def counted_on(first: Int64, indices: Indices, owner: Owner, end: Int32) -> tuple[Int32, Boolean]:
    """A token's index from what `load_index` gave, and whether it is from 0 to below `end`."""
    index = first + Int64(owner.position * indices.step)
    inside = owner.exists & (first >= 0) & (first < Int64(end)) & (index < Int64(end))
    return ptx.select(inside, Int32(index), 0), inside


def find_slot(cache: Cache, first: Int64, owner: Owner) -> tuple[Int32, Int32, Boolean]:
    """A token's page and row, and whether they are in the cache."""
    place, inside = counted_on(first, cache.places, owner, cache.room)
    column, paged = divide(place, cache.page_size), cache.page_table.address != 0
    listed = load_integer(cache.page_table, owner.sequence, column, inside & paged)
    page = ptx.select(paged, listed, Int64(ptx.select(cache.totals == 0, column, owner.sequence)))
    inside = inside & (page >= 0) & (page < Int64(cache.pages))
    return Int32(page), place - column * cache.page_size, inside


def write_total(args: Arguments, sequence: Int32) -> None:
    live, cu_seqlens = sequence < args.batch, args.k.cu_seqlens
    packed = cu_seqlens.address != 0
    given = load_integer(args.cache.places.matrix, sequence, 0, live)
    edges = [load_integer(cu_seqlens, 0, sequence + i, live & packed) for i in range(2)]
    added = clamp(edges[1], MAX_ROWS) - clamp(edges[0], MAX_ROWS)
    before = ptx.select(given >= 0, clamp(given, MAX_ROWS), NOWHERE)
    total = cutlass.max(before + ptx.select(packed, added, args.k.tokens), 0)
    ptx.store_if(live, args.cache.totals + Int64(sequence) * 4, 4, [Int32(total)])
