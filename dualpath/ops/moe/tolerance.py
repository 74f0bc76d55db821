"""Debug mode for an expert layer: when two results agree.

The tolerance follows the reference through the layer. Beside each intermediate value it keeps the
most that a right kernel's value can differ from it. Where `specs.moe` rounds, that is 0 unless
the sum lies so near a tie that it may round the other way. So most values must match exactly.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.reference import activations
from dualpath.reference import moe as reference
from dualpath.specs.activations import Activation
from dualpath.specs.moe import MoeBackwardCall, MoeCall, MoeGradients
from dualpath.verify import comparison
from dualpath.verify.comparison import Difference, Result

_FP32_STEP = 2.0**-23
_ACTIVATION_ERROR = 2.0**-17  # An activation in FP32 is this close to the exact one.
_MMA_DEPTH = 16
_SIDES = 2  # Both results may be off the reference, in opposite directions.


class _Uncertain(NamedTuple):
    value: Tensor
    error: Tensor

    @staticmethod
    def exact(value: Tensor) -> "_Uncertain":
        return _Uncertain(value, torch.zeros_like(value))

    def rounded(self, dtype: torch.dtype) -> "_Uncertain":
        low, value, high = (
            reference.rounded(self.value + sign * self.error, dtype) for sign in (-1, 0, 1)
        )
        return _Uncertain(value, torch.maximum(high - value, value - low))

    def perhaps_rounded(self, dtype: torch.dtype) -> "_Uncertain":
        near = self.rounded(dtype)
        distance = near.error + (near.value - self.value).abs()
        return _Uncertain(self.value, torch.maximum(self.error, distance))

    def times(self, factor: Tensor) -> "_Uncertain":
        product = self.value * factor
        return _Uncertain(product, self.error * factor.abs() + _FP32_STEP * product.abs())

    def transposed(self) -> "_Uncertain":
        return _Uncertain(self.value.T, self.error.T)

    def gemm(self, matrix: Tensor, bias: Tensor | None = None) -> "_Uncertain":
        """Errors add as a random walk does, unless equal values all round the other way."""
        bias = matrix.new_zeros(()) if bias is None else bias
        walk = (self.error.square() @ matrix.square()).sqrt()
        together = (self.error.copysign(self.value) @ matrix).abs()
        # Tensor cores truncate, so each MMA can lose a step of the sum so far.
        steps = len(matrix) / _MMA_DEPTH + 8
        truncated = _FP32_STEP * steps * (self.value.abs() @ matrix.abs() + bias.abs())
        return _Uncertain(self.value @ matrix + bias, torch.maximum(walk, together) + truncated)


def _hidden(activation: Activation, preactivation: _Uncertain, dtype: torch.dtype) -> _Uncertain:
    value, error = preactivation
    exact = activations.apply(activation, value, None)
    is_gate = _is_gate(activation, value)
    largest = torch.zeros_like(exact)
    for gate, linear in itertools.product((-1, 1), repeat=2):
        corner = activations.apply(
            activation, value + torch.where(is_gate, gate, linear) * error, None
        )
        largest = torch.maximum(largest, (corner - exact).abs())
    return _Uncertain(exact, largest + _ACTIVATION_ERROR * exact.abs()).rounded(dtype)


def _is_gate(activation: Activation, preactivation: Tensor) -> Tensor:
    columns = torch.arange(preactivation.shape[1], device=preactivation.device)
    return columns // (activation.interleave or len(columns) // 2) % 2 == 0


@torch.no_grad()
def differences(call: MoeCall, first: Result, second: Result) -> list[Difference]:
    dtype, kept = call.x.dtype, first.outputs.preactivation
    allowed = torch.zeros_like(first.outputs.out, dtype=torch.float32)
    allowed_kept = None if kept is None else torch.zeros_like(kept, dtype=torch.float32)
    for batch in reference.batches(call):
        sums = _Uncertain.exact(batch.x).gemm(batch.up.T, batch.up_bias)
        hidden = _hidden(call.activation, sums.rounded(dtype), dtype)
        term = hidden.gemm(batch.down.T, batch.down_bias).perhaps_rounded(dtype)
        allowed.index_add_(0, batch.tokens, _SIDES * term.times(batch.weights).error.float())
        if allowed_kept is not None:
            allowed_kept[batch.rows] = _SIDES * sums.error
    return _compared(first, second, (allowed, allowed_kept))


@torch.no_grad()
def gradient_differences(call: MoeBackwardCall, first: Result, second: Result) -> list[Difference]:
    allowed = MoeGradients._make(
        None if x is None else torch.empty(x.shape, dtype=torch.float32, device=x.device)
        for x in first.outputs
    )
    sums, expert, so_far = reference.Sums(allowed), -1, dict[str, Tensor]()
    for batch in reference.batches(call.forward):
        terms = dict(zip(MoeGradients._fields, _gradients(call, batch), strict=True))
        errors = {name: term.error for name, term in terms.items()}
        if batch.expert != expert:
            expert, so_far = batch.expert, {}
        # A kernel adds all of an expert's rows in one run, so it also truncates the earlier sum.
        for name, earlier in so_far.items():
            errors[name] = errors[name] + _FP32_STEP * len(batch.x) / _MMA_DEPTH * earlier.abs()
        so_far = {name: terms[name].value + so_far.get(name, 0) for name in sums.BY_EXPERT}
        sums.add(batch, MoeGradients._make(_SIDES * error for error in errors.values()))
    sums.finish()
    return _compared(first, second, allowed)


def _gradients(call: MoeBackwardCall, batch: reference.Batch) -> list[_Uncertain]:
    """A batch's terms, in the order of `MoeGradients`."""
    activation, dtype, wide = call.forward.activation, call.dout.dtype, batch.x.dtype
    dout, preactivation = call.dout[batch.tokens].to(wide), call.preactivation[batch.rows].to(wide)
    hidden = _hidden(activation, _Uncertain.exact(preactivation), dtype)
    dhidden = _Uncertain.exact(dout).gemm(batch.down).rounded(dtype)
    dpre = _dpreactivation(activation, preactivation, dhidden.times(batch.weights)).rounded(dtype)

    crossed = dhidden.error * hidden.value.abs() + hidden.error * dhidden.value.abs()
    products = _Uncertain(dhidden.value * hidden.value, crossed)
    with_bias = _Uncertain.exact(dout * batch.down_bias)
    return [
        dpre.gemm(batch.up).perhaps_rounded(dtype),
        dpre.transposed().gemm(batch.x),
        hidden.times(batch.weights).rounded(dtype).transposed().gemm(dout).transposed(),
        _row_sums(_Uncertain._make(torch.cat(x, 1) for x in zip(products, with_bias, strict=True))),
        _row_sums(dpre.transposed()),
        _row_sums(_Uncertain.exact(dout).times(batch.weights).transposed()),
    ]


def _dpreactivation(activation: Activation, preactivation: Tensor, dy: _Uncertain) -> _Uncertain:
    exact = activations.apply(activation, preactivation, dy.value)
    carried = activations.apply(activation, preactivation, dy.error).abs()
    # A derivative's terms may cancel, so its error follows their sizes. A product of the two
    # operands has each one's size as the other's gradient.
    product = activation._replace(function="relu")
    sizes = activations.apply(product, 1 + preactivation.abs(), dy.value.abs())
    return _Uncertain(exact, carried + _ACTIVATION_ERROR * (exact.abs() + sizes))


def _row_sums(terms: _Uncertain) -> _Uncertain:
    return terms.gemm(terms.value.new_ones(terms.value.shape[1]))


def _compared(
    first: Result, second: Result, allowed: tuple[Tensor | None, ...]
) -> list[Difference]:
    outputs = zip(first.outputs._fields, first.outputs, second.outputs, allowed, strict=True)
    return [found for each in outputs for found in comparison.differences(*each)]
