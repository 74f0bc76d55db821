"""The cache of plans.

The key is the function, the op, the settings, and the value of each option in the record. A key has
a few plans, whose guards tell apart the optional tensors, dtypes, head shapes, alignments and
whatever else the traced code branched on.
"""

import threading
import warnings
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

import torch

from dualpath.runtime import settings, torch_private, tracing
from dualpath.runtime.plan_tree import MISS, PlanTree, compile_plans
from dualpath.runtime.program import Plan
from dualpath.runtime.schema import Schema


class Subject(Hashable, Protocol):
    """What is planned: an op, or a check of a record's fields."""

    name: str
    schema: Schema


Op = TypeVar("Op", bound=Subject)
Outputs = TypeVar("Outputs")

MOST_KEYS, MOST_PLANS_PER_KEY = 512, 32

# Readers take no lock, so an entry is replaced and never changed.
_plans: dict[Hashable, PlanTree] = {}
_lock = threading.Lock()


def run(function: Callable[[Op, Any], Outputs], op: Op, args: Any) -> Outputs:
    """`function(op, args)`, by a plan if one fits."""
    key = (
        function,
        op,
        settings.snapshot(),
        torch.is_grad_enabled(),
        torch_private.any_autocast(),
        op.schema.options(args),
    )
    try:
        tree = _plans.get(key)
    except TypeError:  # An option is unhashable, so it is probably bad input.
        return function(op, args)
    if tree is not None:
        outputs: Outputs = tree.run(args)
        if outputs is not MISS:
            return outputs
    return _run_and_plan(function, op, args, key)


def clear() -> None:
    with _lock:
        _plans.clear()


def _run_and_plan(
    function: Callable[..., Outputs], op: Subject, args: Any, key: Hashable
) -> Outputs:
    if not all(isinstance(args[index], tracing.CONSTANTS) for index in op.schema.option_fields):
        return function(op, args)
    trace, failure = tracing.Trace(), None
    try:
        outputs: Outputs = trace.run(function, op, trace.take(args, op.schema.option_fields))
    except tracing.Stopped as stopped:
        if stopped.lasting:
            rest, resumed = trace.resumed or (function, None)
            code = trace.program.argument if resumed is None else trace.code(resumed)
            trace.program.finish_with_call(rest, op, code)
            _store(key, trace.program.plan())
    except Exception as error:
        if trace.in_call:
            raise
        failure = repr(error)
    else:
        _store(key, trace.program.plan())
        return outputs
    finally:
        if trace.resumed is not None:
            function, args = trace.resumed[0], trace.real(trace.resumed[1])
        trace.close()
    # On the real arguments, bad input raises an error that speaks of no stand-in.
    outputs = function(op, args)
    if failure:
        message = f"dualpath could not plan this {op.name} call, which costs host time: {failure}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return outputs


def _store(key: Hashable, plan: Plan) -> None:
    """The oldest plans and keys make room."""
    with _lock:
        earlier = _plans.pop(key).plans if key in _plans else ()
        _plans[key] = compile_plans((plan, *earlier)[:MOST_PLANS_PER_KEY])
        if len(_plans) > MOST_KEYS:
            del _plans[next(iter(_plans))]
