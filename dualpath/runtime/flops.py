"""Gives `FlopCounterMode` each op's count.

Importing torch's counter imports Triton, which importing dualpath must not. So the formulas are
registered on the first call after something else has imported it.
"""

import functools
import sys
from typing import Any

from dualpath.runtime import torch_private
from dualpath.runtime.registry import AnyOp

_pending: dict[Any, AnyOp] = {}


def declare(op: AnyOp, function: Any) -> None:
    if op.flops is not None:
        _pending[function.overloadpacket] = op


def inform_counters() -> None:
    counting = sys.modules.get("torch.utils.flop_counter")
    if counting is None:
        return
    while _pending:
        packet, op = _pending.popitem()
        counting.register_flop_formula(packet, get_raw=True)(functools.partial(_count, op))
    # A counter copies the table of formulas when it is made, which may have been earlier.
    for mode in torch_private.dispatch_modes():
        counter = getattr(mode, "counter", None)
        if isinstance(counter, counting.FlopCounterMode):
            counter.flop_registry = counting.flop_registry | counter.flop_registry


def _count(op: AnyOp, *values: Any, out_val: Any = None) -> int:
    assert op.flops is not None
    return op.flops(op.lower(op.schema.unflatten(values)))
