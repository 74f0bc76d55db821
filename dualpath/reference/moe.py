"""A mixture-of-experts layer, one expert at a time. It reads the routing on the host."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.reference import activations, grouped_gemm, widest_dtype
from dualpath.runtime.architectures import Architecture
from dualpath.specs.grouped_gemm import GemmOutputs
from dualpath.specs.moe import (
    CombineCall,
    MoeBackwardCall,
    MoeCall,
    MoeGradients,
    MoeOutputs,
    Projection,
    RouteCall,
    Routing,
)

_MOST_ROWS = 4096  # This bounds the temporaries when one expert has most of the tokens.


class Batch(NamedTuple):
    """Consecutive rows of one expert. Its tensors have the widest dtype."""

    expert: int
    rows: slice
    choices: Tensor
    tokens: Tensor
    weights: Tensor  # These are the routing weights, as a column.
    x: Tensor
    up: Tensor
    down: Tensor
    up_bias: Tensor
    down_bias: Tensor


def _sorted(call: MoeCall | RouteCall) -> tuple[Tensor, Tensor]:
    """Each row's expert and choice. An id of no expert becomes the number of experts."""
    ids = call.expert_ids.flatten()
    ids, order = ids.where((ids >= 0) & (ids < call.experts), call.experts).sort(stable=True)
    return ids, order


def run_route(arch: Architecture, call: RouteCall, outputs: Routing) -> None:
    if not call.has_work(outputs):
        return
    ids, order = _sorted(call)
    experts = torch.arange(call.experts, dtype=ids.dtype, device=call.device)
    outputs.offsets.copy_(torch.searchsorted(ids, experts, right=True))
    outputs.rows.copy_(order.argsort().view_as(outputs.rows))
    outputs.tokens.copy_(order // outputs.rows.shape[1])
    outputs.weights.copy_(call.expert_weights.flatten()[order].where(ids < call.experts, 0))


def batches(call: MoeCall) -> Iterator[Batch]:
    wide, (ids, order) = widest_dtype(call.device), _sorted(call)
    weights, end = call.expert_weights.flatten(), 0
    for expert, count in enumerate(ids.bincount().tolist()[: call.experts]):
        start, end = end, end + count
        if not count:
            continue
        up, up_bias = _matrix(call.up, expert, call.x, call.x.shape[1])
        down, down_bias = _matrix(call.down, expert, call.x, call.inner)
        for first in range(start, end, _MOST_ROWS):
            rows = slice(first, min(first + _MOST_ROWS, end))
            choices = order[rows]
            tokens = choices // call.top_k
            routed = choices, tokens, weights[choices, None].to(wide), call.x[tokens].to(wide)
            yield Batch(expert, rows, *routed, up, down, up_bias, down_bias)


def _matrix(projection: Projection, expert: int, x: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    wide, no_rows = widest_dtype(x.device), x.new_empty((0, depth))
    matrix = grouped_gemm.matrix_of(projection.on(no_rows, no_rows), expert, wide)
    if projection.bias is None:
        return matrix, matrix.new_zeros(len(matrix))
    return matrix, projection.bias[expert].to(wide)


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype).to(values.dtype)


@torch.no_grad()
def run(arch: Architecture, call: MoeCall, outputs: MoeOutputs) -> None:
    dtype = call.x.dtype
    out = torch.zeros(call.x.shape, dtype=widest_dtype(call.device), device=call.device)
    if outputs.preactivation is not None:
        outputs.preactivation.zero_()
    for batch in batches(call):
        preactivation = rounded(batch.x @ batch.up.T + batch.up_bias, dtype)
        hidden = rounded(activations.apply(call.activation, preactivation, None), dtype)
        out.index_add_(0, batch.tokens, batch.weights * (hidden @ batch.down.T + batch.down_bias))
        if outputs.preactivation is not None:
            outputs.preactivation[batch.rows] = preactivation
    outputs.out.copy_(out)


@torch.no_grad()
def run_backward(arch: Architecture, call: MoeBackwardCall, outputs: MoeGradients) -> None:
    sums = Sums(outputs)
    activation, dtype = call.forward.activation, call.dout.dtype
    for batch in batches(call.forward):
        dout, preactivation = call.dout[batch.tokens], call.preactivation[batch.rows]
        dout, preactivation = dout.to(batch.x.dtype), preactivation.to(batch.x.dtype)
        hidden = rounded(activations.apply(activation, preactivation, None), dtype)
        dhidden = rounded(dout @ batch.down, dtype)
        dpre = rounded(activations.apply(activation, preactivation, batch.weights * dhidden), dtype)
        terms = MoeGradients(
            dx=dpre @ batch.up,
            dup=dpre.T @ batch.x,
            ddown=dout.T @ rounded(batch.weights * hidden, dtype),
            dexpert_weights=(dhidden * hidden).sum(1) + dout @ batch.down_bias,
            dup_bias=dpre.sum(0),
            ddown_bias=(batch.weights * dout).sum(0),
        )
        sums.add(batch, terms)
    sums.finish()


class Sums:
    """Adds up batches' terms of the gradients, and rounds each sum once into `outputs`."""

    BY_EXPERT = ("dup", "ddown", "dup_bias", "ddown_bias")

    def __init__(self, outputs: MoeGradients) -> None:
        self.outputs = outputs
        self.expert, self.of_expert = -1, dict[str, Tensor]()
        for output in outputs:
            if output is not None:
                output.zero_()
        wide = widest_dtype(outputs.dexpert_weights.device)
        self.dx = None if outputs.dx is None else outputs.dx.to(wide, copy=True)

    def add(self, batch: Batch, terms: MoeGradients) -> None:
        by_choice = self.outputs.dexpert_weights.view(-1)
        by_choice[batch.choices] = terms.dexpert_weights.to(by_choice.dtype)
        if self.dx is not None and terms.dx is not None:
            self.dx.index_add_(0, batch.tokens, terms.dx)
        if batch.expert != self.expert:
            self.expert, self.of_expert = batch.expert, {}
        for name in self.BY_EXPERT:
            if (output := getattr(self.outputs, name)) is not None:
                self.of_expert[name] = getattr(terms, name) + self.of_expert.get(name, 0)
                output[batch.expert] = self.of_expert[name]

    def finish(self) -> None:
        if self.outputs.dx is not None and self.dx is not None:
            self.outputs.dx.copy_(self.dx)


@torch.no_grad()
def run_combine(arch: Architecture, call: CombineCall, outputs: GemmOutputs) -> None:
    outputs.out.copy_(terms_by_choice(call).sum(1))


def terms_by_choice(call: CombineCall) -> Tensor:
    """The weighted terms in FP32, as (T, K, H)."""
    live = (call.rows >= 0) & (call.rows < call.offsets[-1:].sum().clamp(max=len(call.terms)))
    rows = call.rows.where(live, 0)
    weights = 1.0 if call.row_weights is None else call.row_weights[rows][..., None]
    return (call.terms[rows].float() * weights).where(live[..., None], 0)
