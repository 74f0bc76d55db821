"""The launches of an expert layer's two passes, which take any call. It imports Triton lazily."""

from typing import Any

import torch
from torch import Tensor

from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.buffers import ceil_div, round_up
from dualpath.specs.grouped_gemm import GemmCall, GemmOutputs, WeightGradientCall
from dualpath.specs.moe import (
    CombineCall,
    MoeBackwardCall,
    MoeCall,
    MoeGradients,
    MoeOutputs,
    RouteCall,
    Routing,
    has_work,
)
from dualpath.triton_kernels.common import runtime
from dualpath.triton_kernels.grouped_gemm import launch as gemm
from dualpath.triton_kernels.grouped_gemm.fusion import Fusion, Gating
from dualpath.triton_kernels.grouped_gemm.moe import tiles
from dualpath.triton_kernels.grouped_gemm.tiles import gradient_slice

_VECTOR = 8  # This many 16-bit values move in one access.


@inlined
def run(arch: Architecture, call: MoeCall, outputs: MoeOutputs) -> None:
    if not has_work(call, outputs):
        return
    x, kept = call.x, outputs.preactivation
    routing = sort(arch, call.expert_ids, call.expert_weights, call.experts)
    hidden = x.new_empty((call.rows, call.inner))
    gating = _gating(arch, call, backward=False, keeps=kept is not None)
    fusion = Fusion(routing.tokens, gating, (hidden if kept is None else kept,))
    gemm.run(arch, call.up.on(x, routing.offsets), GemmOutputs(hidden), fusion)
    _project(arch, call.down.on(hidden, routing.offsets), routing, outputs.out, weighted=True)


@inlined
def run_backward(arch: Architecture, call: MoeBackwardCall, outputs: MoeGradients) -> None:
    layer, dout = call.forward, call.dout
    if not has_work(layer, outputs):
        return
    routing = sort(arch, layer.expert_ids, layer.expert_weights, layer.experts)
    rows, inner, keeps = layer.rows, layer.inner, outputs.ddown is not None
    gating = _gating(arch, layer, backward=True, keeps=keeps)
    dpreactivation = dout.new_empty((rows, 2 * inner))
    weighted = dout.new_empty((rows, inner)) if keeps else dpreactivation
    products = dout.new_empty((rows, ceil_div(inner, gating.slice)), dtype=torch.float32)
    operands = call.preactivation, routing.weights, weighted, products
    fusion = Fusion(routing.tokens, gating, operands)
    through_down = GemmCall(dout, layer.down.weights.mT, routing.offsets, dout.dtype)
    gemm.run(arch, through_down, GemmOutputs(dpreactivation), fusion)
    _routing_gradient(arch, call, routing, products, outputs.dexpert_weights)

    if outputs.dx is not None:
        through_up = GemmCall(dpreactivation, layer.up.weights.mT, routing.offsets, dout.dtype)
        _project(arch, through_up, routing, outputs.dx, weighted=False)
    if outputs.dup is not None:
        dup = outputs.dup.mT
        _weight_gradient(arch, layer.x, dpreactivation, routing, dup, not layer.up.by_column)
    if outputs.ddown is not None:
        _weight_gradient(arch, dout, weighted, routing, outputs.ddown, layer.down.by_column)
    if outputs.dup_bias is not None:
        sum_rows(arch, dpreactivation, routing, outputs.dup_bias, by_token=False)
    if outputs.ddown_bias is not None:
        sum_rows(arch, dout, routing, outputs.ddown_bias, by_token=True)


def sort(arch: Architecture, ids: Tensor, weights: Tensor, experts: int) -> Routing:
    call = RouteCall(ids, weights, experts)
    run_route(arch, call, routing := call.allocate())
    return routing


@inlined
def run_route(arch: Architecture, call: RouteCall, routing: Routing) -> None:
    from dualpath.triton_kernels.grouped_gemm.moe.routing import rank, scan_spans

    if not call.has_work(routing):
        return
    ids, weights, experts = call
    choices, top_k = ids.numel(), ids.shape[1]
    one_span = choices <= tiles.longest_span(arch.family)
    lanes, step, warps = tiles.of_ranks(arch.family, one_span)
    # With a span as long as there are experts, the tables have about one entry for each choice.
    span = choices if one_span else round_up(experts, lanes)
    spans, placing = ceil_div(choices, span), ceil_div(choices, lanes)
    counting = spans * ceil_div(experts, lanes)

    def launch_ranks(ends: Tensor, shifts: Tensor | None, placing: int, counting: int) -> None:
        tables = _strided(ids), _strided(weights), ends, shifts, *routing[1:]
        sizes = choices, top_k, experts, span, placing, lanes, step
        _launch(arch, rank, placing + counting, *tables, *sizes, num_warps=warps)

    if one_span:
        launch_ranks(routing.offsets, None, placing, counting)
        return
    ends, shifts = (ids.new_empty((experts + 1, spans), dtype=torch.int32) for _ in range(2))
    launch_ranks(ends, shifts, 0, counting)
    arguments = ends, shifts, routing.offsets, experts, spans, span, tiles.of_scan(arch.family)
    _launch(arch, scan_spans, experts + 1, *arguments)
    launch_ranks(ends, shifts, placing, 0)


def combine(
    arch: Architecture, terms: Tensor, routing: Routing, out: Tensor, weighted: bool
) -> None:
    """Adds up each token's rows of the contiguous `terms`. The rows left over aren't read."""
    from dualpath.triton_kernels.grouped_gemm.moe.sums import sum_choices

    (tokens, columns), top_k = out.shape, routing.rows.shape[1]
    tile = tiles.of_combine(arch.family, int(top_k))
    _launch(
        arch,
        sum_choices,
        ceil_div(tokens, tile[0]) * ceil_div(columns, tile[2]),
        *(_strided(out), terms, routing.rows, routing.weights if weighted else None),
        *(routing.offsets, tokens, top_k, routing.offsets.shape[0], columns, *tile),
    )


@inlined
def run_combine(arch: Architecture, call: CombineCall, outputs: GemmOutputs) -> None:
    if call.has_work(outputs.out):
        weights = call.terms if call.row_weights is None else call.row_weights
        routing = Routing(call.offsets, call.rows, call.rows, weights)  # No token is read.
        combine(arch, call.terms, routing, outputs.out, call.row_weights is not None)


def sum_rows(
    arch: Architecture, terms: Tensor, routing: Routing, out: Tensor, by_token: bool
) -> None:
    """A bias's gradient. With `by_token`, a row's term is its weight times its token's term."""
    from dualpath.triton_kernels.grouped_gemm.moe.sums import bias_gradient

    (experts, columns), tile = out.shape, tiles.BIAS_GRADIENT
    _launch(
        arch,
        bias_gradient,
        experts * ceil_div(columns, tile[1]),
        *(out, _strided(terms), routing.tokens if by_token else None, routing.weights),
        *(routing.offsets, columns, *tile),
    )


def _gating(arch: Architecture, call: MoeCall, backward: bool, keeps: bool) -> Gating:
    run = call.activation.interleave
    aligned = call.inner % _VECTOR == 0 and (run == 1 or run % _VECTOR == 0)
    unit, ptx = _VECTOR if aligned else 1, arch.capability > 0
    return Gating(call.activation, backward, keeps, unit, ptx, gradient_slice(run))


def _project(
    arch: Architecture, call: GemmCall, routing: Routing, out: Tensor, weighted: bool
) -> None:
    """Multiplies the rows, and adds up each token's results."""
    terms = out.new_empty((call.a.shape[0], out.shape[1]))
    gemm.run(arch, call, GemmOutputs(terms), Fusion())
    combine(arch, terms, routing, out, weighted)


def _weight_gradient(
    arch: Architecture,
    by_token: Tensor,
    by_row: Tensor,
    routing: Routing,
    out: Tensor,
    transposed: bool,
) -> None:
    """`out[e] = by_token[tokens of e].T @ by_row[rows of e]`. `transposed` is its memory order."""
    if transposed:
        call = WeightGradientCall(by_row, by_token, routing.offsets)
        gemm.run_weight_gradient(arch, call, GemmOutputs(out.mT), routing.tokens, "right")
    else:
        call = WeightGradientCall(by_token, by_row, routing.offsets)
        gemm.run_weight_gradient(arch, call, GemmOutputs(out), routing.tokens, "left")


def _routing_gradient(
    arch: Architecture, call: MoeBackwardCall, routing: Routing, products: Tensor, out: Tensor
) -> None:
    from dualpath.triton_kernels.grouped_gemm.moe.sums import routing_gradient

    layer, bias = call.forward, call.forward.down.bias
    tile = tiles.of_routing_gradient(arch.family)
    _launch(
        arch,
        routing_gradient,
        ceil_div(layer.rows, tile[0]),
        *(out, products, routing.rows, _strided(layer.expert_ids), _strided(call.dout)),
        None if bias is None else _strided(bias),
        *(layer.rows, layer.top_k, layer.experts, products.shape[1], call.dout.shape[1], *tile),
    )


def _launch(arch: Architecture, kernel: Any, programs: int, *args: Any, num_warps: int = 4) -> None:
    runtime.launch(arch, kernel, programs, *args, num_warps=num_warps, enable_fp_fusion=True)


def _strided(matrix: Tensor) -> tuple[Any, ...]:
    return matrix, *matrix.stride()
