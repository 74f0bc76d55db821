"""The soak's random calls. Those of one kind have the same options, and so share their kernels."""

import math

import torch

from dualpath.verify.draw import Draw
from tests.support import DEVICE

_GAPS = (8, 24, 8, 3)
KINDS = len(_GAPS)


def random_call(op, kind, index):
    """Every other call has gaps between its rows."""
    given = op.checks.sample(Draw(f"{kind} {index}", DEVICE, f"{op.name} {kind}"))
    if index % 2:
        return {key: _spread_out(value, _GAPS[kind]) for key, value in given.items()}
    return given


def _spread_out(value, gap):
    """The same values, with `gap` NaNs after each row."""
    if not isinstance(value, torch.Tensor) or value.ndim < 2 or value.itemsize == 1:
        return value
    if not value.is_floating_point() or value.stride(-1) != 1:
        return value
    wider = value.new_full((*value.shape[:-1], value.shape[-1] + gap), math.nan)
    return wider[..., :-gap].copy_(value)
