"""Checks the two ops that only `moe` with a recipe calls."""

import collections
import itertools
import math

import torch

import dualpath
from dualpath import BlockFP8
from dualpath.formats import BUFFERS
from dualpath.ops.moe.combine import moe_combine
from dualpath.ops.moe.route import moe_route
from dualpath.ops.quantize_routed.api import quantize_routed
from dualpath.runtime import registry
from dualpath.verify.draw import Draw
from tests.support import DEVICE, assert_same


def _exact(x, tokens=None, row_weights=None, x_scales=None, dhidden=None, gradient=False, **gate):
    """The rows in FP32, and their dot products if they have any."""
    weights = 1 if row_weights is None else row_weights[:, None]
    if tokens is not None:
        inside = (tokens >= 0) & (tokens < len(x))
        return x[tokens.clamp(0, len(x) - 1)].float() * inside[:, None] * weights, None
    if dhidden is None:
        return dualpath.gated_activation(x.float(), **gate), None
    x = x.float() * x_scales.repeat_interleave(128, 1)[:, : x.shape[1]]
    if gradient:
        return dualpath.gated_activation_backward(weights * dhidden, x, **gate), None
    hidden = dualpath.gated_activation(x, **gate)
    return weights * hidden, (hidden * dhidden).sum(1)


def _check_companion(given):
    """Both results must be those of calls of their own, which are checked in turn."""
    both, alone = quantize_routed(**given), given | {"companion": False}
    if given["gradient"]:
        hidden = alone | {"gradient": False, "fmt": BlockFP8(rowwise=False, columnwise=True)}
        check_routed(hidden)
        other = quantize_routed(**hidden)
        pairs = [(both.companion_data, other.columnwise_data), (both.dots, other.dots)]
        pairs += [(both.companion_scales, other.columnwise_scales)]
    else:
        with dualpath.force("reference"):
            other = dualpath.quantize(given["x"], BlockFP8(), group_sizes=given["group_sizes"])
        pairs = [(both.companion_data, other.rowwise_data)]
        pairs += [(both.companion_scales, other.rowwise_scales)]
    check_routed(alone)
    rows = quantize_routed(**alone)
    for pair in (*pairs, *((getattr(both, name), getattr(rows, name)) for name in BUFFERS)):
        _assert_same_bytes(*pair)


def _assert_same_bytes(*pair):
    assert_same(*(x if x is None or x.itemsize > 1 else x.view(torch.uint8) for x in pair))


def check_routed(given):
    if given.get("companion"):
        _check_companion(given)
        return
    given = {name: x for name, x in given.items() if name != "companion"}
    quantizing = {x: given[x] for x in ("fmt", "group_sizes", "rng_state") if x in given}
    plain = {name: x for name, x in given.items() if name not in quantizing}
    outputs = quantize_routed(**given)
    values = quantize_routed(**plain).values if "fmt" in given else outputs.values
    with dualpath.force("reference"):
        exact, dots = _exact(**plain)
        step = torch.finfo(values.dtype).eps
        torch.testing.assert_close(values.float(), exact, rtol=step, atol=1e-4)
        if "fmt" in given:
            expected = dualpath.quantize(values, **quantizing)
            for direction, amax in enumerate((expected.rowwise_amax, expected.columnwise_amax)):
                assert amax is None or torch.equal(outputs.amax[direction], amax)
            for name in (*BUFFERS, "group_sizes"):
                _assert_same_bytes(getattr(outputs, name), getattr(expected, name))
            if dots is not None:
                dots[int(expected.group_sizes.sum()) :] = 0
    if dots is not None:
        torch.testing.assert_close(outputs.dots.sum(1), dots, rtol=1e-4, atol=1e-3)


def check_route(expert_ids, expert_weights, experts):
    keys = [x if 0 <= x < experts else experts for x in expert_ids.flatten().tolist()]
    order, weights = (
        sorted(range(len(keys)), key=keys.__getitem__),
        expert_weights.flatten().tolist(),
    )
    found = moe_route(expert_ids, expert_weights, experts)
    counts = collections.Counter(keys)
    assert found.offsets.tolist() == list(itertools.accumulate(counts[x] for x in range(experts)))
    assert found.rows.flatten()[order].tolist() == list(range(len(keys)))
    assert found.tokens.tolist() == [choice // expert_ids.shape[1] for choice in order]
    assert found.weights.tolist() == [weights[x] if keys[x] < experts else 0 for x in order]


def check_combine(terms, rows, offsets, row_weights=None):
    """The rows that add nothing hold NaN."""
    end, rows = offsets[-1].item(), rows.clone()
    terms[end:], rows[::7, 0] = math.nan, -1
    weighted = terms.double() * (1 if row_weights is None else row_weights[:, None])
    exact = [weighted[[row for row in own if 0 <= row < end]].sum(0) for own in rows.tolist()]
    out = moe_combine(terms, rows, offsets, row_weights)
    step = torch.finfo(terms.dtype).eps
    torch.testing.assert_close(out.double(), torch.stack(exact), rtol=step, atol=1e-5)


def check_sample(name, variant, **fixed):
    """Checks one of the three ops on its sample for that variant."""
    checks = registry.find(name).checks
    given = checks.sample(Draw(variant, DEVICE, fixed=checks.variants[variant] | fixed, small=True))
    if name == "moe_route":
        check_route(**given)
    elif name == "moe_combine":
        check_combine(**given)
    else:
        check_routed(given)
