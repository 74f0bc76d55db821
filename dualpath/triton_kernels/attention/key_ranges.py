"""Reads the queries' ranges of keys, and turns them into the key tiles' ranges of queries.

The kernel for dQ records which queries see each key tile, and the kernel for dK and dV reads that.
`specs.attention_backward.hull_words` gives the layout.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dualpath.triton_kernels.attention.work_tile import WorkTile

_TILES_AT_ONCE = tl.constexpr(128)


class KeyRanges(NamedTuple):
    pointer: tl.tensor
    entry_stride: tl.tensor
    token_stride: tl.tensor
    end_offset: tl.tensor


@triton.jit
def load(ranges: KeyRanges, entry: tl.tensor, row: tl.tensor) -> tl.tuple:
    """Returns the starts and the ends of these rows of Q, which must exist."""
    starts = ranges.pointer + entry.to(tl.int64) * ranges.entry_stride
    starts += row.to(tl.int64) * ranges.token_stride
    return tl.load(starts), tl.load(starts + ranges.end_offset)


@triton.jit
def _hulls_of(
    hulls: tl.tensor, sequence: tl.tensor, first_key: tl.tensor, TILE_KEYS: tl.constexpr
) -> tl.tensor:
    return hulls + 2 * (first_key // TILE_KEYS + sequence)


@triton.jit
def record_queries(
    hulls: tl.tensor,
    work: WorkTile,
    rows_k: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    TILE_KEYS: tl.constexpr,
) -> None:
    """Adds a work tile's queries to the hull of each key tile from key `begin` to key `end`."""
    own = _hulls_of(hulls, work.sequence, work.entry * rows_k + work.k_row, TILE_KEYS)
    end_tile = tl.cdiv(end, TILE_KEYS)
    for first in range(begin // TILE_KEYS, end_tile, _TILES_AT_ONCE):
        tile = first + tl.arange(0, _TILES_AT_ONCE)
        seen = tile < end_tile
        tl.atomic_max(own + 2 * tile, work.q_length - work.first_token, seen, sem="relaxed")
        tl.atomic_max(own + 2 * tile + 1, work.last_token + 1, seen, sem="relaxed")


@triton.jit
def queries_of(
    hulls: tl.tensor, work: WorkTile, rows_k: tl.tensor, TILE_KEYS: tl.constexpr
) -> tl.tuple:
    """Returns the hull of the queries that see a work tile of the transposed problem."""
    own = _hulls_of(hulls, work.sequence, work.entry * rows_k + work.q_row, TILE_KEYS)
    own += 2 * (work.first_token // TILE_KEYS)
    return work.k_length - tl.load(own), tl.load(own + 1)
