"""Trains in micro-batches, and counts how often the weights are quantized."""

import contextlib
import weakref
from unittest import mock

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import dualpath
from dualpath.ops.recipes import reuse, weights
from dualpath.runtime import plans, tracing
from tests.support import DEVICE, assert_same
from tests.support.moe import Layer
from tests.support.recipes import normal


@contextlib.contextmanager
def recording_copies():
    """Yields the formats that weights are quantized to, and weak references to the results."""
    made = []

    def quantize(x, fmt, **options):
        tracing.postpone()  # A plan that held this call would repeat it unseen.
        quantized = dualpath.quantize(x, fmt, **options)
        made.append((fmt, weakref.ref(quantized)))
        return quantized

    plans.clear()
    with mock.patch.object(weights, "quantize", quantize):
        yield made


def alive(copies):
    return sum(reference() is not None for _, reference in copies)


def without_reuse():
    return mock.patch.object(reuse, "_find", lambda *_: None)


class Model(nn.Module):
    """One kind of layer with FP32 weights, under autocast."""

    def __init__(self, kind="linear", recipe="blockfp8", checkpointed=False):
        super().__init__()
        self.kind, self.recipe, self.checkpointed = kind, recipe, checkpointed
        if kind == "moe":
            given = Layer.of(hidden=32, inner=16, experts=2).given
            tensors = [given["up"].float(), given["down"].float()]
        else:
            shape = (48, 32) if kind == "linear" else (2, 32, 48)
            tensors = [torch.randn(shape, device=DEVICE) / 6]
        self.weights = nn.ParameterList(tensors)

    def forward(self, x):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            if self.checkpointed:
                return checkpoint(self.layer, x, use_reentrant=False, preserve_rng_state=False)
            return self.layer(x)

    def layer(self, x):
        weight, rows = self.weights[0], x.shape[0]
        if self.kind == "linear":
            # The square needs the result again, so checkpointing has to run the GEMM twice.
            out = dualpath.linear(x, weight, recipe=self.recipe)
            return out * out
        if self.kind == "grouped":
            offsets = torch.arange(1, 3, dtype=torch.int32, device=x.device) * rows // 2
            return dualpath.grouped_gemm(x, weight, offsets, recipe=self.recipe)
        ids = torch.arange(rows, device=x.device)[:, None] % 2
        shares = x.new_ones(rows, 1, dtype=torch.float32)
        return dualpath.moe(x, weight, self.weights[1], ids, shares, recipe=self.recipe)


def micro_batches(run, inputs):
    """Each one's result and input gradient."""
    results = []
    for x in inputs:
        leaf = x.detach().requires_grad_()
        out = run(leaf)
        out.backward(out.detach())
        results += [out.detach().clone(), leaf.grad.clone()]
    return results


def train(model, run, make_optimizer, between=lambda: None):
    """Three steps of three micro-batches. Returns all results, and each step's count of copies."""
    torch.manual_seed(1)
    optimizer, results, counts = make_optimizer(model.parameters(), lr=2**-9), [], []
    for _ in range(3):
        with recording_copies() as copies:
            results += micro_batches(run, [normal(8, 32), normal(12, 32)])
            between()
            results += micro_batches(run, [normal(6, 32)])
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)  # Gradients then seem to accumulate on.
        assert not alive(copies)
        counts.append(len(copies))
    return [*results, *[x.detach().clone() for x in model.parameters()]], counts


def count_copies(model, run, make_optimizer=torch.optim.SGD, between=lambda: None):
    """Each step's count of copies, in a run that has the same bits as one without reuse."""
    state = {name: x.clone() for name, x in model.state_dict().items()}
    ours, counts = train(model, run, make_optimizer, between)
    model.load_state_dict(state)
    model.zero_grad()
    with without_reuse():
        assert_same(ours, train(model, run, make_optimizer, between)[0])
    return counts
