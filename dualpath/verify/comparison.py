"""Comparing two results element by element."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_WORST_SHOWN = 3


class Result(NamedTuple):
    """What one kernel made of a call."""

    path: str
    kernel: str
    outputs: Any
    rerun: Callable[[Any], Any]  # It gives the same path's outputs for another call.


class Difference(NamedTuple):
    """Where one output of two runs differs by more than is allowed."""

    output: str
    count_over: int
    total: int
    worst: list[tuple[tuple[int, ...], float, float]]  # Each is a place and its two values.


def as_numbers(tensor: Tensor) -> Tensor:
    """FP8 elements count as their bytes."""
    return (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).float()


def distance(a: Tensor, b: Tensor) -> Tensor:
    """|a - b|, but 0 where both are NaN or the same infinity, and infinite where one is NaN."""
    a, b = as_numbers(a), as_numbers(b)
    same = (a == b) | (a.isnan() & b.isnan())
    return (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def differences(
    name: str, a: Tensor | None, b: Tensor | None, allowed: Tensor | None = None
) -> list[Difference]:
    """Empty if they agree or weren't asked for. Without `allowed`, they must be equal."""
    if a is None or b is None:
        return []
    excess = distance(a, b) - (0 if allowed is None else allowed.nan_to_num(0.0, 0.0))
    count = int((excess > 0).sum())
    if not count:
        return []
    flat = excess.flatten().topk(min(count, _WORST_SHOWN)).indices.cpu()
    axes = [axis.tolist() for axis in torch.unravel_index(flat, a.shape)]
    places = list(zip(*axes, strict=True)) or [()]
    worst = [(place, as_numbers(a[place]).item(), as_numbers(b[place]).item()) for place in places]
    return [Difference(name, count, a.numel(), worst)]


def exact_differences(call: object, first: Result, second: Result) -> list[Difference]:
    """The tolerance of an op whose paths must write the same bytes."""
    outputs = zip(first.outputs._fields, first.outputs, second.outputs, strict=True)
    return [found for name, a, b in outputs for found in differences(name, a, b)]
