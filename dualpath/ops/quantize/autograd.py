"""The gradients of the activations and of `fake_quantize`. Quantized results have none."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from dualpath.ops.quantize import lower
from dualpath.ops.quantize.arguments import (
    ActivationArguments,
    ActivationBackwardArguments,
    FakeQuantizeArguments,
    GatedArguments,
    GatedBackwardArguments,
)
from dualpath.reference import activations as reference
from dualpath.reference.nvfp4 import hadamard
from dualpath.runtime import frontend
from dualpath.runtime.registry import OPS, Gradient
from dualpath.specs.activations import Activation
from dualpath.specs.quantize import FusedOutputs

Gradients = dict[str, Tensor | None]


def _activation(args: ActivationArguments, dy: Tensor) -> Gradients:
    backward = ActivationBackwardArguments(dy, args.x, args.kind)
    return {"x": frontend.call(OPS["activation_backward"], backward).values}


def _gated(args: GatedArguments, dy: Tensor) -> Gradients:
    backward = GatedBackwardArguments(dy, args)
    return {"x": frontend.call(OPS["gated_activation_backward"], backward).values}


def _activation_backward(args: ActivationBackwardArguments, upstream: Tensor) -> Gradients:
    if args.kind == "identity" or args.x is None:
        return {"dy": upstream.expand_as(args.dy), "x": None}
    dx, ddy = _second_derivatives(Activation(args.kind), args.x, args.dy, upstream)
    return {"x": dx, "dy": ddy}


def _gated_backward(args: GatedBackwardArguments, upstream: Tensor) -> Gradients:
    dx, ddy = _second_derivatives(lower.gated(args.forward), args.forward.x, args.dy, upstream)
    return {"forward.x": dx, "dy": ddy}


def _second_derivatives(activation: Activation, x: Tensor, dy: Tensor, upstream: Tensor) -> Any:
    """These are rare enough to come from the reference's formulas."""

    def first_derivative(x: Tensor, dy: Tensor) -> Tensor:
        matrices = [tensor[None].flatten(0, -2).float() for tensor in (x, dy)]
        return reference.apply(activation, *matrices).to(x.dtype).view(x.shape)

    return torch.func.vjp(first_derivative, x, dy)[1](upstream.expand_as(x))


def _straight_through(args: FakeQuantizeArguments, dy: Tensor) -> Gradients:
    """It goes straight through the rounding, but not through a transform that comes before it."""
    if not lower.fake_encoding(args.fmt).hadamard:
        return {"x": dy}
    columns = dy[None].flatten(0, -2).T.float()
    return {"x": hadamard(columns, inverse=True).T.to(dy.dtype).reshape(dy.shape)}


def _of_plain_result(
    inputs: Collection[str], backward: Callable[[Any, Tensor], Gradients]
) -> Gradient:
    def of_outputs(args: Any, _: FusedOutputs, upstream: FusedOutputs, __: object) -> Gradients:
        # dbias is the sum of the rows of the values, so its gradient adds to each of theirs.
        first, *rest = [x for x in (upstream.values, upstream.dbias) if x is not None]
        return backward(args, sum(rest, first))

    return Gradient(inputs, of_outputs, applies=lambda args: args.fmt is None)


ACTIVATION = _of_plain_result(("x",), _activation)
GATED = _of_plain_result(("x",), _gated)
ACTIVATION_BACKWARD = _of_plain_result(("x", "dy"), _activation_backward)
GATED_BACKWARD = _of_plain_result(("forward.x", "dy"), _gated_backward)
FAKE_QUANTIZE = Gradient[FakeQuantizeArguments, Any](
    ("x",),
    lambda args, _, upstream, __: _straight_through(args, upstream.values),
    saves_inputs=False,
)
