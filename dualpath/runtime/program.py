"""Collects a plan's steps and guards, drops those it doesn't need, and orders the rest."""

import enum
import re
from collections.abc import Callable
from typing import Any, NamedTuple

_VARIABLE = re.compile(r"\bv\d+\b")


class Phase(enum.IntEnum):
    """A step runs in the earliest phase that it can, so that a miss has launched nothing."""

    CHECK = 0
    ALLOCATE = 1
    ACT = 2


class _Step(NamedTuple):
    text: str
    writes: tuple[str, ...]
    reads: frozenset[str]
    required: bool  # It is a guard or has an effect, so it stays even if nothing reads it.
    pure: bool = False  # It depends on nothing but the numbers that it reads.
    phase: Phase = Phase.CHECK


class Plan(NamedTuple):
    """Python statements. A guard is one that ends in `break`, and the last one returns."""

    steps: tuple[str, ...]
    constants: dict[str, Any]


class Program:
    """Variables are called `v0`, `v1` and so on, and constants `c0`, `c1` and so on."""

    argument = "v0"

    def __init__(self) -> None:
        self._steps: list[_Step] = []
        self._guards: set[str] = set()
        self._constants: dict[str, Any] = {}
        self._pinned: dict[str, str] = {}
        self._variables = 1

    def constant(self, value: Any) -> str:
        if value is None or type(value) in (bool, int):
            return f"({value})" if value and value < 0 else repr(value)
        for name, known in self._constants.items():
            if known is value:
                return name
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def assign(
        self, code: str, pure: bool = False, effect: bool = False, phase: Phase = Phase.CHECK
    ) -> str:
        (name,) = self._new_variables(1)
        self._add(f"{name} = {code}", code, (name,), effect, pure, phase)
        return name

    def unpack(self, sequence: str, count: int) -> list[str]:
        """This is also a guard on the sequence's length."""
        names = self._new_variables(count)
        text = f"try: [{', '.join(names)}] = {sequence}\nexcept ValueError: break"
        self._add(text, sequence, tuple(names), required=True)
        return names

    def guard(self, condition: str, holds: bool = True) -> None:
        if condition not in self._guards:
            self._guards.add(condition)
            text = f"if {'not ' * holds}({condition}): break"
            self._add(text, condition, (), required=True, pure=True)

    def pin(self, variable: str, value: float) -> None:
        """Guards that a number has this value, which settles all that follows from it."""
        self._pinned[variable] = self.constant(value)

    def finish(self, result: str) -> None:
        self._add(f"return {result}", result, (), required=True, phase=Phase.ACT)

    def finish_with_call(self, function: Callable[..., Any], first: Any, second: str) -> None:
        self.finish(f"{self.constant(function)}({self.constant(first)}, {second})")

    def plan(self) -> Plan:
        constants = dict(self._constants)
        steps = _in_phases(_without_unused(self._without_settled(constants)))
        return Plan(tuple(step.text for step in steps), constants)

    def _without_settled(self, constants: dict[str, Any]) -> list[_Step]:
        """Moves what follows from pinned numbers alone out of the plan and into `constants`."""
        settled: dict[str, Any] = {}
        steps = []
        for step in self._steps:
            if step.pure and step.reads <= settled.keys():
                if step.writes:
                    exec(step.text, dict(self._constants), settled)
                    constants[step.writes[0]] = settled[step.writes[0]]
                continue
            steps.append(step)
            for name in step.writes:
                if name in self._pinned:
                    text = f"if {name} != {self._pinned[name]}: break"
                    steps.append(_Step(text, (), frozenset([name]), required=True))
                    settled[name] = eval(self._pinned[name], dict(self._constants))
        return steps

    def _add(
        self, text: str, code: str, writes: tuple[str, ...], required: bool, pure: bool = False,
        phase: Phase = Phase.CHECK,
    ) -> None:  # fmt: skip
        reads = frozenset(_VARIABLE.findall(code))
        self._steps.append(_Step(text, writes, reads, required, pure, phase))

    def _new_variables(self, count: int) -> list[str]:
        first, self._variables = self._variables, self._variables + count
        return [f"v{number}" for number in range(first, self._variables)]


def _without_unused(steps: list[_Step]) -> list[_Step]:
    used: set[str] = set()
    kept = []
    for step in reversed(steps):
        if step.required or used.intersection(step.writes):
            used |= step.reads
            kept.append(step)
    return kept[::-1]


def _in_phases(steps: list[_Step]) -> list[_Step]:
    phases: dict[str, Phase] = {}
    placed = []
    for step in steps:
        phase = max([step.phase, *(phases.get(name, Phase.CHECK) for name in step.reads)])
        phases |= dict.fromkeys(step.writes, phase)
        placed.append(step._replace(phase=phase))
    return sorted(placed, key=lambda step: step.phase)
