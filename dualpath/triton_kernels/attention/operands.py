"""Addressing of (entry, token, head, feature) tensors, as `(pointer, *strides)` tuples."""

import triton
import triton.language as tl


def stride_names(*operands: str) -> list[str]:
    return [f"{name}_{axis}" for name in operands for axis in ("entry", "token", "head")]


@triton.jit
def make_operand(
    pointer: tl.tensor,
    entry_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    feature_stride: tl.tensor,
    UNIT: tl.constexpr,
) -> tl.tuple:
    """Strides arrive in multiples of `UNIT`, so the compiler knows their alignment but not them."""
    return (
        pointer,
        entry_stride.to(tl.int64) * UNIT,
        token_stride.to(tl.int64) * UNIT,
        head_stride.to(tl.int64) * UNIT,
        tl.cast(feature_stride, tl.int64),
    )


@triton.jit
def row_pointers(
    operand: tl.tuple, entry: tl.tensor, token: tl.tensor, head: tl.tensor
) -> tl.tensor:
    offset = entry.to(tl.int64) * operand[1] + head.to(tl.int64) * operand[3]
    return operand[0] + offset + token.to(tl.int64) * operand[2]


@triton.jit
def consecutive_rows(
    operand: tl.tuple,
    entry: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    steps: tl.tensor,
    HUGE_STRIDES: tl.constexpr,
) -> tl.tensor:
    """Rows `token + steps`. Offsets within a tile take half the registers when they fit 32 bits."""
    stride = tl.cast(operand[2], tl.int64 if HUGE_STRIDES else tl.int32)
    return row_pointers(operand, entry, token, head) + steps * stride


@triton.jit
def _tile(
    operand: tl.tuple,
    rows: tl.tensor,
    live: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tuple:
    features = FIRST + tl.arange(0, WIDTH)
    mask = live[:, None]
    if FIRST + WIDTH > SIZE:
        mask &= features[None, :] < SIZE
    return rows[:, None] + features.to(tl.int64)[None, :] * operand[4], mask


@triton.jit
def load_rows(
    operand: tl.tuple,
    rows: tl.tensor,
    live: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """`WIDTH` features from `FIRST` on. Dead rows, and features from `SIZE` on, read as 0."""
    pointers, mask = _tile(operand, rows, live, FIRST, WIDTH, SIZE)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def store_rows(
    operand: tl.tuple,
    rows: tl.tensor,
    live: tl.tensor,
    values: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    pointers, mask = _tile(operand, rows, live, 0, WIDTH, SIZE)
    tl.store(pointers, values.to(rows.dtype.element_ty), mask)


@triton.jit
def contiguous_operand(
    pointer: tl.tensor, rows: tl.tensor, heads: tl.tensor, SIZE: tl.constexpr
) -> tl.tuple:
    token_stride = heads.to(tl.int64) * SIZE
    return pointer, rows * token_stride, token_stride, SIZE, 1


@triton.jit
def load_pieces(
    operand: tl.tuple, rows: tl.tensor, live: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """Rows of Q or K, as (front, tail). The tail is unused unless the head size comes in two."""
    front = load_rows(operand, rows, live, 0, SHAPE.width, SHAPE.head_dim)
    tail = front
    if SHAPE.tail_width:
        tail = load_rows(operand, rows, live, SHAPE.width, SHAPE.tail_width, SHAPE.head_dim)
    return front, tail


@triton.jit
def product_of_pieces(a: tl.tuple, b: tl.tuple, SHAPE: tl.constexpr) -> tl.tensor:
    product = tl.dot(a[0], tl.trans(b[0]))
    if SHAPE.tail_width:
        product = tl.dot(a[1], tl.trans(b[1]), product)
    return product
