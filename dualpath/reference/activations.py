"""The activations and their derivatives, in whatever precision the inputs have."""

import torch
from torch import Tensor

from dualpath.specs.activations import GELU_CUBIC, GELU_LINEAR, QGELU_ALPHA, Activation


def apply(activation: Activation, x: Tensor, dy: Tensor | None) -> Tensor:
    """The result for a matrix `x`, or with `dy` the gradient of `x`."""
    if not activation.gated:
        f, df = _function(activation, x)
        return f if dy is None else dy * df
    rows, half = x.shape[0], x.shape[1] // 2
    runs = (
        (half // activation.interleave, activation.interleave)
        if activation.interleave
        else (1, half)
    )
    a, b = x.reshape(rows, runs[0], 2, runs[1]).unbind(2)
    (f, df), (g, dg) = _function(activation, a), _factor(activation, b)
    if dy is None:
        return (f * g).reshape(rows, half)
    dy = dy.reshape(a.shape)
    return torch.stack([df * dy * g, dg * f * dy], 2).reshape(x.shape)


def _sigmoid(z: Tensor) -> tuple[Tensor, Tensor]:
    return z.sigmoid(), z.sigmoid() * (-z).sigmoid()


def _swish(x: Tensor, z: Tensor, dz: Tensor | float) -> tuple[Tensor, Tensor]:
    s, ds = _sigmoid(z)
    return x * s, s + x * ds * dz


def _soft_clamp(x: Tensor, bound: float) -> tuple[Tensor, Tensor]:
    return bound * (x / bound).tanh(), 4 * _sigmoid(2 * x / bound)[1]


def _function(activation: Activation, x: Tensor) -> tuple[Tensor, Tensor]:
    match activation.function:
        case "identity":
            return x, torch.ones_like(x)
        case "gelu":
            cubic = GELU_CUBIC * x * x
            return _swish(x, x * (GELU_LINEAR + cubic), GELU_LINEAR + 3 * cubic)
        case "silu":
            return _swish(x, x, 1.0)
        case "qgelu":
            return _swish(x, QGELU_ALPHA * x, QGELU_ALPHA)
        case "sigmoid":
            return _sigmoid(x)
        case "clamped":
            clamped = x.clamp(max=activation.limit)
            f, df = _swish(clamped, activation.alpha * clamped, activation.alpha)
            return f, df.where(x <= activation.limit, 0)
        case "situ":
            (t, dt), (s, ds) = _soft_clamp(x, activation.beta1), _sigmoid(x)
            return t * s, dt * s + t * ds
    positive = x.masked_fill(x <= 0, 0)
    if activation.function == "srelu":
        return positive * positive, 2 * positive
    return positive, (x > 0).to(x.dtype)


def _factor(activation: Activation, b: Tensor) -> tuple[Tensor, Tensor]:
    if activation.function == "clamped":
        limit = activation.limit
        return b.clamp(-limit, limit) + activation.offset, (b.abs() <= limit).to(b.dtype)
    if activation.function == "situ":
        return _soft_clamp(b, activation.beta2)
    return b, torch.ones_like(b)
