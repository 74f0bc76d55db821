"""Compiles the plans of one key into one function, in which they share their common steps.

Trying them one after another would make each call pay for the guards of every plan before its own.
"""

import numbers
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dualpath.runtime.program import Plan

# The function returns this when no plan's guards all hold.
MISS: Any = object()

_NAME = re.compile(r"\b[cv]\d+\b")


class PlanTree(NamedTuple):
    run: Callable[[Any], Any]
    plans: tuple[Plan, ...]
    source: str


def compile_plans(plans: tuple[Plan, ...]) -> PlanTree:
    namespace: dict[str, Any] = {"MISS": MISS, "__name__": __name__}
    names: dict[Any, str] = {}

    def shared_name(value: Any) -> str:
        by_value = isinstance(value, (numbers.Number, torch.device))
        name = names.setdefault(
            (type(value), repr(value)) if by_value else id(value), f"k{len(names)}"
        )
        namespace[name] = value
        return name

    def renamed(plan: Plan) -> list[str]:
        shared = {name: shared_name(value) for name, value in plan.constants.items()}
        return [_NAME.sub(lambda name: shared.get(name[0], name[0]), step) for step in plan.steps]

    body = _indented([*_block(list(map(renamed, plans)), 0), "return MISS"])
    source = "\n".join(["def plan(v0):", *body, ""])
    exec(compile(source, "<dualpath plan>", "exec"), namespace)
    return PlanTree(namespace["plan"], plans, source)


def _block(plans: list[list[str]], at: int) -> Iterator[str]:
    """The steps from `at` on, in a loop that runs once, so that a failed guard can leave it."""
    lines: list[str] = []
    while at < len(plans[0]):
        branches: dict[str, list[list[str]]] = {}
        for steps in plans:
            branches.setdefault(steps[at], []).append(steps)
        # The largest branch needs no loop of its own, which keeps the nesting shallow.
        *others, plans = sorted(branches.values(), key=len)
        for branch in others:
            lines += _block(branch, at)
        lines += plans[0][at].split("\n")
        at += 1
    yield "while True:"
    yield from _indented(lines)


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]
