"""The arithmetic that the two backward kernels share."""

import triton
import triton.language as tl

from dualpath.triton_kernels.attention import softmax
from dualpath.triton_kernels.attention.operands import store_rows


@triton.jit
def weights_and_slope(
    scores: tl.tensor, lse: tl.tensor, scales: tl.tuple, SHAPE: tl.constexpr
) -> tl.tuple:
    """The softmax weights, and the derivative of the softcap. `lse` is in base 2."""
    scale, softcap = scales
    slope = 1.0
    if SHAPE.softcap:
        scores, scale = softmax.tanh(scores * (scale / softcap)), softcap
        slope = 1 - scores * scores
    return tl.exp2(scores * (scale * softmax.LOG2_E) - lse), slope


@triton.jit
def zero_pieces(SHAPE: tl.constexpr) -> tl.tuple:
    ROWS: tl.constexpr = SHAPE.rows
    WIDTH: tl.constexpr = SHAPE.width
    TAIL_WIDTH: tl.constexpr = max(SHAPE.tail_width, 1)
    return tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS, TAIL_WIDTH], tl.float32)


@triton.jit
def add_to_pieces(
    sums: tl.tuple, dscores: tl.tensor, pieces: tl.tuple, SHAPE: tl.constexpr
) -> tl.tuple:
    dscores = dscores.to(pieces[0].dtype)
    front, tail = sums
    front = tl.dot(dscores, pieces[0], front)
    if SHAPE.tail_width:
        tail = tl.dot(dscores, pieces[1], tail)
    return front, tail


@triton.jit
def store_pieces(
    operand: tl.tuple,
    rows: tl.tensor,
    live: tl.tensor,
    sums: tl.tuple,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    store_rows(operand, rows, live, sums[0] * scale, SHAPE.width, SHAPE.head_dim)
    if SHAPE.tail_width:
        rest: tl.constexpr = SHAPE.head_dim - SHAPE.width
        store_rows(operand, rows + SHAPE.width, live, sums[1] * scale, SHAPE.tail_width, rest)
