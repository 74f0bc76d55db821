"""The GPU that a CuTe kernel is compiled for."""

import contextlib
import contextvars
from collections.abc import Iterator

from dualpath.runtime.architectures import Architecture, named

SM90 = named("sm_90")

_traced: contextvars.ContextVar[Architecture] = contextvars.ContextVar("target")


def target_of(arch: Architecture) -> Architecture:
    """A GPU that plays another part uses only the instructions that both have.

    The result has no count of multiprocessors, so that cards of any size share compiled kernels.
    """
    gpu = named(arch.present).capability or arch.capability
    return named(f"sm_{min(gpu, arch.capability)}", present=f"sm_{gpu}")


def compiler_name(target: Architecture) -> str:
    """From sm_90 on, the suffix allows the instructions that later GPUs don't have."""
    return target.present + "a" * (named(target.present).capability >= 90)


def traced() -> Architecture:
    """The target of the kernel that is being compiled."""
    return _traced.get()


@contextlib.contextmanager
def tracing(target: Architecture) -> Iterator[None]:
    token = _traced.set(target)
    try:
        yield
    finally:
        _traced.reset(token)
