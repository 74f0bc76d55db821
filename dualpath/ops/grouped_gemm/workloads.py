"""The calls on which a grouped GEMM kernel that has only been emulated is tried and timed."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dualpath.ops.grouped_gemm import miniature
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.registry import Workloads
from dualpath.specs.buffers import ceil_div
from dualpath.specs.grouped_gemm import AnyCall, GemmCall, QuantizedGradientCall

Maker = Callable[[Any, Sequence[int], int, int], Any]

_SHARES = (3, 0, 7, 1, 12, 2, 0, 5)  # Groups divide their rows in these proportions.
_MOST_MEAN_ROWS = 1024
_TIMED_EXTENT = 2048
_TIMED_GROUPS_PER_SM = 1 / 8
_TIMED = "large GEMM"


def _sizes(call: AnyCall, groups: int, shares: Sequence[int] = _SHARES) -> list[int]:
    """A GEMM's groups keep the call's mean size, since that picks the height of its tiles."""
    mean = _MOST_MEAN_ROWS // 2
    if isinstance(call, GemmCall):
        own_groups, rows, _, _ = call.extents
        mean = min(max(ceil_div(rows, max(own_groups, 1)), 1), _MOST_MEAN_ROWS)
    marks = [0, *itertools.accumulate(itertools.islice(itertools.cycle(shares), groups))]
    rows = groups * mean - miniature.SPARE_ROWS
    ends = [rows * mark // marks[-1] for mark in marks]
    return [end - start for start, end in itertools.pairwise(ends)]


def _edge_cases(make: Maker, call: AnyCall, arch: Architecture) -> Any:
    extents = miniature.FEATURES, miniature.DEPTH
    extents = extents if isinstance(call, GemmCall) else miniature.GRADIENT_SHAPE
    return make(call, _sizes(call, 8), *extents)


def _empty(make: Maker, call: AnyCall, arch: Architecture) -> Any:
    """No group has rows, unless the call's operands have no groups."""
    made = make(call, _sizes(call, 8), 128, 128)
    names = "offsets", "a_sizes"
    if isinstance(made, QuantizedGradientCall):
        names = "group_sizes", "right_sizes"
    counts = {name: getattr(made, name, None) for name in names}
    return made._replace(**{k: torch.zeros_like(x) for k, x in counts.items() if x is not None})


def _waves(make: Maker, call: AnyCall, arch: Architecture) -> Any:
    """Whatever the tile size, there are several work tiles for each multiprocessor."""
    return make(call, _sizes(call, max(arch.multiprocessors, 8)), 768, 288)


def _full_size(make: Maker, call: AnyCall, arch: Architecture) -> Any:
    groups = max(int(arch.multiprocessors * _TIMED_GROUPS_PER_SM), 4)
    return make(call, _sizes(call, groups, (7, 9)), _TIMED_EXTENT, _TIMED_EXTENT)


def _closest(call: Any) -> str:
    return _TIMED


def _workloads(make: Maker) -> Workloads[Any]:
    makers = {"edge-case": _edge_cases, "empty": _empty, "multi-wave": _waves, _TIMED: _full_size}
    bound = {name: functools.partial(maker, make) for name, maker in makers.items()}
    return Workloads(makers=bound, timed=(_TIMED,), closest=_closest)


FORWARD = _workloads(miniature.made_up)
WEIGHT_GRADIENT = _workloads(miniature.made_up_gradient)
QUANTIZED_GRADIENT = _workloads(miniature.made_up_quantized_gradient)
