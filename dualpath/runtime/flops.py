"""Gives `FlopCounterMode` each op's count.

Importing torch's counter imports Triton, which importing dualpath must not. So the formulas are
registered on the first call after something else has imported it.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from dualpath.runtime import torch_private

Formula = Callable[[Sequence[Any]], int]  # It takes the torch op's arguments.

_pending: dict[Any, Formula] = {}


def declare(function: Any, formula: Formula) -> None:
    _pending[function.overloadpacket] = formula


def inform_counters() -> None:
    counting = sys.modules.get("torch.utils.flop_counter")
    if counting is None:
        return
    while _pending:
        packet, formula = _pending.popitem()
        counting.register_flop_formula(packet, get_raw=True)(functools.partial(_count, formula))
    # A counter copies the table of formulas when it is made, which may have been earlier.
    for mode in torch_private.dispatch_modes():
        counter = getattr(mode, "counter", None)
        if isinstance(counter, counting.FlopCounterMode):
            counter.flop_registry = counting.flop_registry | counter.flop_registry


def _count(formula: Formula, *values: Any, out_val: Any = None) -> int:
    return formula(values)
