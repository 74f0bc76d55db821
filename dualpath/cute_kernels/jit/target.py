"""The GPU that a CuTe kernel is compiled for. Imports no DSL."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import NamedTuple

from dualpath.runtime.architectures import Architecture


class Target(NamedTuple):
    """Both are compute capabilities, such as 89."""

    gpu: int
    # Code keeps to what this one has. It is lower than `gpu` when that plays an older part.
    instructions: int

    @property
    def name(self) -> str:
        """The DSL's."""
        return f"sm_{self.gpu}a" if self.gpu >= 90 else f"sm_{self.gpu}"

    @property
    def compares_magnitudes(self) -> bool:
        return self.instructions >= 86

    @property
    def converts_fp8(self) -> bool:
        return self.instructions >= 89

    @property
    def multiplies_bfloat(self) -> bool:
        return self.instructions >= 90

    @property
    def overlaps_launches(self) -> bool:
        return self.instructions >= 90

    @property
    def converts_microscaling(self) -> bool:
        """To E8M0 and E2M1."""
        return self.instructions >= 100


SM90 = Target(90, 90)

_traced: contextvars.ContextVar[Target] = contextvars.ContextVar("target")


def target_of(arch: Architecture) -> Target:
    return _target(arch.name, arch.present)


@functools.cache
def _target(played: str, present: str) -> Target:
    part = int(played.removeprefix("sm_"))
    gpu = int(present.removeprefix("sm_")) if present.startswith("sm_") else part
    return Target(gpu, min(gpu, part))


def traced() -> Target:
    """That of the kernel being compiled."""
    return _traced.get()


@contextlib.contextmanager
def tracing(target: Target) -> Iterator[None]:
    token = _traced.set(target)
    try:
        yield
    finally:
        _traced.reset(token)
