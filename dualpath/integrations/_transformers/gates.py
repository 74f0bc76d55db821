"""Finds which of dualpath's gated activations an experts module computes, if any.

Models copy and vary their gates, so no name tells. This runs the module's own gate on a grid of
values, and compares each activation that its attributes suggest.
"""

import functools
import itertools
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import guard_scalar
from transformers import activations

from dualpath.ops.quantize.api import gated_activation
from dualpath.reference import activations as reference
from dualpath.runtime import torch_private
from dualpath.specs.activations import GATED_KINDS, PARAMETERS, Activation

# Our GeLU is the tanh form, so transformers' "gelu", which uses erf, is not here.
KINDS: dict[type, str] = {
    nn.SiLU: "swiglu",
    activations.SiLUActivation: "swiglu",
    activations.GELUTanh: "geglu",
    activations.NewGELUActivation: "geglu",
    activations.QuickGELUActivation: "qgeglu",
    nn.ReLU: "reglu",
    activations.ReLUSquaredActivation: "sreglu",
    nn.Sigmoid: "glu",
}

Pairs = tuple[tuple[str, Any], ...]


def keywords(module: Any) -> dict[str, Any] | None:
    """The arguments that make `moe` compute this module's gate, or None if there are none."""
    gate = module._apply_gate
    if isinstance(gate, functools.partial) and gate.func is gated_activation:
        given = dict(gate.keywords)
        return {"activation": given.pop("kind"), **given}
    if not isinstance(gate, types.MethodType):
        return None
    attributes: list[tuple[str, Any]] = []
    for name in _names(gate.__func__).split():
        value = getattr(module, name, ...)
        if type(value) in KINDS:
            attributes.append((name, type(value)))
        elif isinstance(value, (int, float)):
            attributes.append((name, guard_scalar(value)))
        elif value is None or value is nn.functional.silu:
            attributes.append((name, value))
    found = _recognised(gate.__func__, tuple(attributes))
    if not found:
        return None
    kind, interleave, *values = found.split()
    parameters = zip(PARAMETERS.get(GATED_KINDS[kind], ()), map(float, values), strict=True)
    return {"activation": kind, "interleave": int(interleave) or None, **dict(parameters)}


# These two run while a graph is traced. They return text, since Dynamo fails to guard the items
# of a constant tuple.
@torch.compiler.assume_constant_result
def _names(gate: Callable[..., Any]) -> str:
    """Every attribute that the gate's code could read."""
    return " ".join(gate.__code__.co_names)


@torch.compiler.assume_constant_result
def _recognised(gate: Callable[..., Any], attributes: Pairs) -> str:
    """The kind, the interleave and the parameters, or nothing."""
    return _probe(gate, attributes)


class _StandIn:
    """A module with only its constants. A gate that needs more, such as a parameter, fails."""

    def __init__(self, attributes: Pairs) -> None:
        vars(self).update({name: x() if isinstance(x, type) else x for name, x in attributes})

    def __getattr__(self, name: str) -> Any:
        raise LookupError(name)  # `getattr` with a default would hide an AttributeError.


@functools.lru_cache(256)
def _probe(gate: Callable[..., Any], attributes: Pairs) -> str:
    numbers = [x for _, x in attributes if type(x) in (int, float) and 0 < x < math.inf]
    with torch_private.without_dispatch_modes():
        # The values reach far enough to show any clamp.
        sizes = 2 ** torch.arange(-8, 40, 0.7, dtype=torch.float64, device="cpu")
        a, b = torch.cartesian_prod(*[torch.cat([-sizes, sizes])] * 2).view(-1, 2, 2).unbind(2)
        for interleave, x in enumerate((torch.cat([a, b], 1), torch.stack([a, b], 2).flatten(1))):
            try:
                theirs = gate(_StandIn(attributes), x.clone())
            except Exception:  # Whatever it needed, the layer then calls the gate itself.
                return ""
            for kind, given in _candidates(numbers):
                activation = Activation(GATED_KINDS[kind], True, interleave, **given)
                ours = reference.apply(activation, x, None)
                # Some gates compute in FP32. The errors of a tail are relative to its factors.
                bound = 1e-5 * ours.abs() + 1e-7 * a.abs().clamp(max=1) * (b.abs() + 1)
                if theirs.shape == ours.shape and ((theirs - ours).abs() <= bound).all():
                    return " ".join(map(str, (kind, interleave, *given.values())))
    return ""


def _candidates(numbers: list[float]) -> Iterator[tuple[str, dict[str, float]]]:
    for kind, function in GATED_KINDS.items():
        names = PARAMETERS.get(function, ())
        choices: dict[str, list[float]] = {"alpha": [1, *numbers], "offset": [0, 1]}
        for values in itertools.product(*(choices.get(name, numbers) for name in names)):
            yield kind, dict(zip(names, map(float, values), strict=True))
