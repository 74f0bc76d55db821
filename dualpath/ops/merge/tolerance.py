"""When two merges agree: within a step of the result, plus what FP32 weights and sums can add."""

import math

import torch
from torch import Tensor

from dualpath.reference import merge as reference
from dualpath.specs.merge import MergeBackwardCall, MergeCall
from dualpath.verify import comparison
from dualpath.verify.comparison import Difference, Result

_SMALLEST = torch.finfo(torch.float32).tiny  # Kernels may flush anything below it.


@torch.no_grad()
def differences(call: MergeCall, first: Result, second: Result) -> list[Difference]:
    outs, lses = reference.stacked(call)
    shares, lse = reference.weights(lses)
    out_error = (_share_error(shares, lses, lse)[..., None] * outs.abs()).sum(0)
    lse_error = reference.by_token(call, 2**-21 * (lse.abs() + 8))
    return [
        *_compare("out", first.outputs.out, second.outputs.out, out_error),
        *comparison.differences("lse", first.outputs.lse, second.outputs.lse, lse_error),
    ]


@torch.no_grad()
def backward_differences(
    call: MergeBackwardCall, first: Result, second: Result
) -> list[Difference]:
    forward = call.forward
    outs, lses = reference.stacked(forward)
    shares, lse = reference.weights(lses)
    share_error, dout = _share_error(shares, lses, lse), call.dout.abs()
    dots = (outs.abs() * dout).sum(-1)
    terms = dots + (shares * dots).sum(0) + reference.by_token(forward, call.dlse).abs()
    dlse_error = reference.by_token(
        forward, share_error * terms + shares * (share_error * dots).sum(0)
    )
    return [
        *_compare(
            "douts", first.outputs.douts, second.outputs.douts, share_error[..., None] * dout
        ),
        *_compare("dlses", first.outputs.dlses, second.outputs.dlses, dlse_error),
    ]


def _share_error(shares: Tensor, lses: Tensor, lse: Tensor) -> Tensor:
    """An exponential turns the rounding of its argument into a relative error."""
    return shares * 2**-22 * (lses.abs() + lse.abs() + 16).nan_to_num(0.0, 0.0) + _SMALLEST


def _compare(name: str, a: Tensor, b: Tensor, error: Tensor) -> list[Difference]:
    # An infinite input gives infinity or NaN, depending on whether its weight underflows.
    a, b = (x.nan_to_num(math.nan, math.nan, math.nan) for x in (a, b))
    return comparison.differences(name, a, b, error + _SMALLEST)
