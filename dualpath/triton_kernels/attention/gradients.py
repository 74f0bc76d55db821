"""The arithmetic that the two backward kernels share."""

import triton
import triton.language as tl

from dualpath.specs.attention_backward import LSE_MARGIN
from dualpath.triton_kernels.attention import mask, softmax
from dualpath.triton_kernels.attention.operands import HeadChunks, Operand, store_rows

_LSE_MARGIN = tl.constexpr(LSE_MARGIN)


@triton.jit
def lowered_lse_log2(lse: tl.tensor) -> tl.tensor:
    """`probabilities` caps P at 1, as `LSE_MARGIN` explains."""
    return lse * tl.where(lse > 0, 1 - _LSE_MARGIN, 1 + _LSE_MARGIN) * softmax.LOG2_E


@triton.jit
def probabilities(
    scores: tl.tensor,
    lse_log2: tl.tensor,
    scale: tl.tensor,
    tile_mask: mask.TileMask,
    position: mask.Position,
    TRANSPOSED: tl.constexpr,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    """Recomputes P, before the element mask. Also returns `mask.modify_scores`'s derivative."""
    scores, scale, derivative = mask.modify_scores(
        scores, scale, tile_mask, position, TRANSPOSED, False, SHAPE
    )
    exponents = scores * (scale * softmax.LOG2_E) - lse_log2
    return tl.exp2(tl.minimum(exponents, 0.0, propagate_nan=tl.PropagateNan.ALL)), derivative


@triton.jit
def zero_chunks(SHAPE: tl.constexpr) -> HeadChunks:
    """Returns empty accumulators for dQ or dK."""
    ROWS: tl.constexpr = SHAPE.rows
    WIDTH: tl.constexpr = SHAPE.width
    TAIL_WIDTH: tl.constexpr = max(SHAPE.tail_width, 1)
    return HeadChunks(tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS, TAIL_WIDTH], tl.float32))


@triton.jit
def accumulate(acc: HeadChunks, ds: tl.tensor, tile: HeadChunks, SHAPE: tl.constexpr) -> HeadChunks:
    """Adds dS times a tile of K or Q to the accumulators of dQ or dK."""
    ds = ds.to(tile.front.dtype)
    front, tail = tl.dot(ds, tile.front, acc.front), acc.tail
    if SHAPE.tail_width:
        tail = tl.dot(ds, tile.tail, tail)
    return HeadChunks(front, tail)


@triton.jit
def store_chunks(
    operand: Operand,
    rows: tl.tensor,
    live: tl.tensor,
    acc: HeadChunks,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    store_rows(operand, rows, live, acc.front * scale, SHAPE.width, SHAPE.head_dim)
    if SHAPE.tail_width:
        rest: tl.constexpr = SHAPE.head_dim - SHAPE.width
        store_rows(operand, rows + SHAPE.width, live, acc.tail * scale, SHAPE.tail_width, rest)
