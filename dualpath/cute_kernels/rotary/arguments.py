"""The rotary kernel's run-time values. `specs.rotary` describes them, and strides count bytes."""

from typing import NamedTuple

from cutlass import Float32, Int32, Int64


class Rows(NamedTuple):
    """A row is one head of one token. In a cache, an entry is a page."""

    address: Int64
    entry_stride: Int64
    token_stride: Int64
    head_stride: Int64


class Matrix(NamedTuple):
    address: Int64  # It is 0 for a tensor that is absent.
    row_stride: Int64
    column_stride: Int64
    wide: Int32  # Whether its integers have 64 bits.


class Indices(NamedTuple):
    matrix: Matrix
    step: Int32


class Operand(NamedTuple):
    source: Rows
    target: Rows
    cu_seqlens: Matrix
    positions: Indices
    descale: Matrix
    tokens: Int32  # Tokens per entry.
    heads: Int32
    vectors: Int32  # Vectors per row.
    warps_per_token: Int32
    end: Int32  # Its warps come before this one, and after those of the operand before it.


class Rotation(NamedTuple):
    cos: Matrix
    sin: Matrix
    rows: Int32
    half: Int32  # Vectors in half of the rotated features.
    sign: Float32


class Cache(NamedTuple):
    places: Indices
    page_table: Matrix
    totals: Int64
    pages: Int32
    page_size: Int32
    room: Int32


class Arguments(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    rotation: Rotation
    cache: Cache
    batch: Int32
    blocks: Int32
