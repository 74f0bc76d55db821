"""An expert layer's sums outside its GEMMs. Each has one owner, so its order is fixed."""

import triton
import triton.language as tl

from dualpath.triton_kernels.grouped_gemm.moe.routing import load_choices


@triton.jit
def _load(matrix: tl.tuple, row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`matrix` is a tensor with its two strides."""
    place = row.to(tl.int64)[:, None] * matrix[1] + column.to(tl.int64)[None, :] * matrix[2]
    return tl.load(matrix[0] + place, mask, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["tokens", "top_k", "experts"])
def sum_choices(
    out: tl.tuple,
    terms: tl.tensor,
    rows: tl.tensor,
    row_weights: tl.tensor,
    offsets: tl.tensor,
    tokens: tl.int32,
    top_k: tl.int32,
    experts: tl.int32,
    columns: tl.tensor,
    TOKENS: tl.constexpr,
    CHOICES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds up each token's rows of `terms`. It loads `CHOICES` at once, to pay one latency."""
    tiles = tl.cdiv(columns, COLUMNS)
    token = tl.program_id(0) // tiles * TOKENS + tl.arange(0, TOKENS)
    column = tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)
    end = tl.minimum(tl.load(offsets + experts - 1), tokens * top_k)
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for first in range(0, top_k, CHOICES):
        k = first + tl.arange(0, CHOICES)[None, :]
        exists = (token < tokens)[:, None] & (k < top_k)
        row = tl.load(rows + token[:, None] * top_k + k, exists, 0)
        live = exists & (row >= 0) & (row < end)
        place = row.to(tl.int64)[:, :, None] * columns + column[None, None, :]
        mask = live[:, :, None] & (column < columns)[None, None, :]
        term = tl.load(terms + place, mask, 0.0).to(tl.float32)
        if row_weights is not None:
            term *= tl.load(row_weights + row, live, 0.0)[:, :, None]
        total += tl.sum(term, 1)
    target = out[0] + token.to(tl.int64)[:, None] * out[1] + column.to(tl.int64)[None, :] * out[2]
    stored = (token < tokens)[:, None] & (column < columns)[None, :]
    tl.store(target, total.to(out[0].dtype.element_ty), stored)


@triton.jit(do_not_specialize=["choices", "top_k", "experts", "slices"])
def routing_gradient(
    out: tl.tensor,
    products: tl.tensor,
    rows: tl.tensor,
    ids: tl.tuple,
    dout: tl.tuple,
    bias: tl.tuple,
    choices: tl.int32,
    top_k: tl.int32,
    experts: tl.int32,
    slices: tl.int32,
    columns: tl.tensor,
    CHOICES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds up a choice's `products`, which are (row, slice), and `dout . bias` if there is one."""
    SLICES: tl.constexpr = 16
    choice = tl.program_id(0) * CHOICES + tl.arange(0, CHOICES)
    expert = load_choices(ids, choice, top_k, choice < choices)
    live = (choice < choices) & (expert >= 0) & (expert < experts)
    row = tl.load(rows + choice, live, 0)
    parts = tl.zeros((CHOICES, SLICES), tl.float32)
    for first in range(0, slices, SLICES):
        part = first + tl.arange(0, SLICES)
        parts += _load((products, slices, 1), row, part, live[:, None] & (part < slices)[None, :])
    total = tl.sum(parts, 1)
    if bias is not None:
        terms = tl.zeros((CHOICES, COLUMNS), tl.float32)
        for first in range(0, columns, COLUMNS):
            column = first + tl.arange(0, COLUMNS)
            mask = live[:, None] & (column < columns)[None, :]
            terms += _load(dout, choice // top_k, column, mask) * _load(bias, expert, column, mask)
        total += tl.sum(terms, 1)
    tl.store(out + choice, total.to(out.dtype.element_ty), choice < choices)


@triton.jit
def bias_gradient(
    out: tl.tensor,
    terms: tl.tuple,
    tokens: tl.tensor,
    row_weights: tl.tensor,
    offsets: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Adds up each expert's rows. With `tokens`, a row is its token's `terms` times its weight."""
    tiles = tl.cdiv(columns, COLUMNS)
    expert = tl.program_id(0) // tiles
    column = tl.program_id(0) % tiles * COLUMNS + tl.arange(0, COLUMNS)
    start, end = tl.load(offsets + expert - 1, expert > 0, 0), tl.load(offsets + expert)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start, end, ROWS):
        row = first + tl.arange(0, ROWS)
        mask = (row < end)[:, None] & (column < columns)[None, :]
        if tokens is None:
            total += _load(terms, row, column, mask)
        else:
            term = _load(terms, tl.load(tokens + row, row < end, 0), column, mask)
            total += term * tl.load(row_weights + row, row < end, 0.0)[:, None]
    target = out + expert.to(tl.int64) * columns + column
    tl.store(target, tl.sum(total, 0).to(out.dtype.element_ty), column < columns)
