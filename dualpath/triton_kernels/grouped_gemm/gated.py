"""A gated activation, or its gradient, as the grouped GEMM's epilogue.

A *pair* is a gate and its linear operand, and gives one column of the activation. Operands that
alternate stay side by side in a tile. Otherwise a tile's left half has the gates and its right half
the linear operands. Either way one thread holds both.
"""

import triton
import triton.language as tl

from dualpath.specs import activations as spec
from dualpath.triton_kernels.common.activations import factor, function
from dualpath.triton_kernels.grouped_gemm.epilogue import OutputTile

_first_operand_column = triton.jit(spec.first_operand_column)


@triton.jit
def _halves(tile: tl.tensor) -> tl.tuple:
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def _alternating(tile: tl.tensor) -> tl.tuple:
    return tl.split(tile.reshape(tile.shape[0], tile.shape[1] // 2, 2))


@triton.jit
def _column(
    pair: tl.tensor, operand: tl.tensor, pairs: tl.int32, GATING: tl.constexpr
) -> tl.tensor:
    """Where a pair's gate (operand 0) or linear operand (1) is in the preactivation."""
    RUN: tl.constexpr = GATING.activation.interleave
    UNIT: tl.constexpr = GATING.unit
    column = _first_operand_column(pair, RUN) + operand * RUN if RUN else pair + operand * pairs
    # Without these hints, loads and stores go one element at a time.
    return tl.max_contiguous(tl.multiple_of(column, UNIT), UNIT)


@triton.jit
def weight_rows(
    tile_n: tl.int32, features: tl.int32, FEATURES: tl.constexpr, GATING: tl.constexpr
) -> tl.tensor:
    """The rows of the weights that a forward tile takes. Pairs out of bounds repeat valid ones."""
    PAIRS: tl.constexpr = FEATURES // 2
    UNIT: tl.constexpr = GATING.unit
    place, pairs = tl.arange(0, FEATURES), features // 2
    if GATING.activation.interleave == 1:
        row = tl.max_contiguous(tl.multiple_of((tile_n * FEATURES + place) % features, UNIT), UNIT)
    else:
        row = _column((tile_n * PAIRS + place % PAIRS) % pairs, place // PAIRS, pairs, GATING)
    return row


@triton.jit
def _span(
    matrix: tl.tensor, width: tl.int32, tile: OutputTile, first: tl.int32, COUNT: tl.constexpr
) -> tl.tuple:
    """Returns the addresses of the tile's rows in `COUNT` columns, and which of those exist."""
    column = first + tl.arange(0, COUNT)
    exists = (tile.row < tile.row_end)[:, None] & (column < width)[None, :]
    return matrix + tile.row.to(tl.int64)[:, None] * width + column[None, :], exists


@triton.jit
def _operands(
    matrix: tl.tensor,
    pairs: tl.int32,
    tile: OutputTile,
    first: tl.int32,
    COUNT: tl.constexpr,
    GATING: tl.constexpr,
) -> tl.tuple:
    """Returns the addresses of `COUNT` pairs' gates and linear operands, and which exist."""
    pair = first + tl.arange(0, COUNT)
    exists = (tile.row < tile.row_end)[:, None] & (pair < pairs)[None, :]
    matrix += tile.row.to(tl.int64)[:, None] * (2 * pairs)
    gates, linears = _column(pair, 0, pairs, GATING), _column(pair, 1, pairs, GATING)
    return matrix + gates[None, :], matrix + linears[None, :], exists


@triton.jit
def store(
    hidden: tl.tensor,
    preactivation: tl.tensor,
    tile: OutputTile,
    tile_n: tl.int32,
    result: tl.tensor,
    GATING: tl.constexpr,
) -> None:
    """Stores the activation of the rounded `result`, and that itself if `GATING.keeps`."""
    PAIRS: tl.constexpr = result.shape[1] // 2
    ACTIVATION: tl.constexpr = GATING.activation
    first, pairs = tile_n * PAIRS, tile.features // (2 * GATING.unit) * GATING.unit
    if GATING.activation.interleave == 1:
        a, b = _alternating(result)
        if GATING.keeps:
            target, exists = _span(preactivation, 2 * pairs, tile, 2 * first, 2 * PAIRS)
            tl.store(target, result, exists)
    else:
        a, b = _halves(result)
        if GATING.keeps:
            gates, linears, exists = _operands(preactivation, pairs, tile, first, PAIRS, GATING)
            tl.store(gates, a, exists)
            tl.store(linears, b, exists)
    if tile.steps > 0:
        f, _ = function(a.to(tl.float32), ACTIVATION, GATING.ptx)
        g, _ = factor(b.to(tl.float32), ACTIVATION, GATING.ptx)
        place, stored = _span(hidden, pairs, tile, first, PAIRS)
        tl.store(place, (f * g).to(result.dtype), stored)


@triton.jit
def store_gradient(
    dpreactivation: tl.tensor,
    operands: tl.tuple,
    tile: OutputTile,
    first: tl.int32,
    dhidden: tl.tensor,
    GATING: tl.constexpr,
) -> None:
    """Takes the tile a slice at a time, or its FP32 values would not fit in registers."""
    if dhidden.shape[1] > GATING.slice:
        left, right = _halves(dhidden)
        store_gradient(dpreactivation, operands, tile, first, left, GATING)
        store_gradient(dpreactivation, operands, tile, first + left.shape[1], right, GATING)
    else:
        _store_slice(dpreactivation, operands, tile, first, dhidden, GATING)


@triton.jit
def _store_slice(
    dpreactivation: tl.tensor,
    operands: tl.tuple,
    tile: OutputTile,
    first: tl.int32,
    dhidden: tl.tensor,
    GATING: tl.constexpr,
) -> None:
    PAIRS: tl.constexpr = GATING.slice
    ACTIVATION: tl.constexpr = GATING.activation
    DTYPE: tl.constexpr = dhidden.dtype
    preactivation, row_weights, weighted, products = operands
    pairs, in_group = tile.features, tile.row < tile.row_end
    if GATING.activation.interleave == 1:
        both, exists = _span(preactivation, 2 * pairs, tile, 2 * first, 2 * PAIRS)
        a, b = _alternating(tl.load(both, exists, 0.0))
    else:
        gates, linears, exists = _operands(preactivation, pairs, tile, first, PAIRS, GATING)
        a, b = tl.load(gates, exists, 0.0), tl.load(linears, exists, 0.0)
    weight = tl.load(row_weights + tile.row, in_group, 0.0)[:, None]
    f, df = function(a.to(tl.float32), ACTIVATION, GATING.ptx)
    g, dg = factor(b.to(tl.float32), ACTIVATION, GATING.ptx)
    hidden, upstream = (f * g).to(DTYPE).to(tl.float32), weight * dhidden.to(tl.float32)
    da, db = (df * upstream * g).to(DTYPE), (dg * f * upstream).to(DTYPE)
    if GATING.activation.interleave == 1:
        both, exists = _span(dpreactivation, 2 * pairs, tile, 2 * first, 2 * PAIRS)
        tl.store(both, tl.interleave(da, db), exists)
    else:
        gates, linears, exists = _operands(dpreactivation, pairs, tile, first, PAIRS, GATING)
        tl.store(gates, da, exists)
        tl.store(linears, db, exists)

    place, stored = _span(weighted, pairs, tile, first, PAIRS)
    if GATING.keeps:
        tl.store(place, (weight * hidden).to(DTYPE), stored)
    product = tl.sum(tl.where(stored, dhidden.to(tl.float32) * hidden, 0.0), 1)
    products += tile.row.to(tl.int64) * tl.cdiv(pairs, PAIRS) + first // PAIRS
    tl.store(products, product, tile.row < tl.where(first < pairs, tile.row_end, 0))
