"""Comparing two results element by element."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_WORST_SHOWN = 3
_FP32_EXPONENT = 0x7F800000


class Result(NamedTuple):
    """What one kernel made of a call."""

    path: str
    kernel: str
    outputs: Any
    rerun: Callable[[Any], Any]  # It gives the same path's outputs for another call.
    thorough: bool = False  # A tolerance should take no shortcut, so that `nearness` is exact.


class Difference(NamedTuple):
    """How one output of two runs differs. They agree if `count_over` is 0."""

    output: str
    count_over: int
    total: int
    worst: list[tuple[tuple[int, ...], float, float]]  # Each is a place and its two values.
    nearness: float  # The largest share of its tolerance that an error takes.
    counts: str = "elements"


def as_numbers(tensor: Tensor) -> Tensor:
    """FP8 elements count as their bytes."""
    return (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).float()


def distance(a: Tensor, b: Tensor) -> Tensor:
    """|a - b|, but 0 where both are NaN or the same infinity, and infinite where one is NaN."""
    a, b = as_numbers(a), as_numbers(b)
    same = (a == b) | (a.isnan() & b.isnan())
    return (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def beyond_rounding(a: Tensor, b: Tensor) -> Tensor:
    """The `distance` between two rounded values, less one step of their dtype."""
    info, a, b = torch.finfo(b.dtype), a.float(), b.float()
    larger = torch.maximum(a.abs(), b.abs()).nan_to_num_(0.0, 0.0).clamp_(min=info.tiny)
    power_of_two = larger.view(torch.int32).bitwise_and_(_FP32_EXPONENT).view(torch.float32)
    return distance(a, b).sub_(power_of_two, alpha=info.eps).clamp_(min=0)


def differences(
    name: str, a: Tensor | None, b: Tensor | None, allowed: Tensor | None = None
) -> list[Difference]:
    """Elements may differ by one step, and by `allowed` on top. Without it, they must be equal."""
    if a is None or b is None:
        return []
    if allowed is None:
        return [summary(name, a, b, shares(distance(a, b), 0.0))]
    return [summary(name, a, b, shares(beyond_rounding(a, b), allowed.nan_to_num(0.0, 0.0)))]


def shares(error: Tensor, allowed: Tensor | float) -> Tensor:
    """The share of its tolerance that each error takes. No tolerance covers an infinite one."""
    return (error / allowed).nan_to_num(math.inf, math.inf).masked_fill(error == 0, 0)


def summary(name: str, a: Tensor, b: Tensor, used: Tensor) -> Difference:
    """`used` has the `shares` of each element, or of each row along the last axis."""
    counts = "elements" if used.ndim == a.ndim else "rows"
    nearness = used.max().item() if used.numel() else 0.0
    if nearness <= 1:
        return Difference(name, 0, used.numel(), [], nearness, counts)
    over = used > 1
    count = int(over.sum())
    if counts == "rows":
        a, b, over = a.float(), b.float(), over[..., None]
    flat = distance(a, b).where(over, -1).flatten().topk(min(count, _WORST_SHOWN)).indices
    axes = [axis.tolist() for axis in torch.unravel_index(flat.cpu(), a.shape)]
    places = list(zip(*axes, strict=True)) or [()]
    worst = [(place, as_numbers(a[place]).item(), as_numbers(b[place]).item()) for place in places]
    return Difference(name, count, used.numel(), worst, nearness, counts)


def exact_differences(call: object, first: Result, second: Result) -> list[Difference]:
    """The tolerance of an op whose paths must write the same bytes."""
    outputs = zip(first.outputs._fields, first.outputs, second.outputs, strict=True)
    return [found for name, a, b in outputs for found in differences(name, a, b)]


def failures(found: list[Difference]) -> list[Difference]:
    return [difference for difference in found if difference.count_over]
