"""What the dispatcher, the cross-check and the command line need to know about an op.

A *call* is an op's own named tuple of validated arguments, starting with a tensor on the device
where it runs. *Outputs* are a named tuple of tensors, or None where one was not asked for.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dualpath.cute_kernels.jit.cache import Build
from dualpath.runtime.architectures import Architecture
from dualpath.verify.comparison import Difference, Result

Call = Any
Outputs = Any


@dataclass(frozen=True)
class Kernel:
    path: str
    name: str
    # Why it can't take the call; empty if it can. Looks at no tensor's values and at no device.
    objections: Callable[[Architecture, Call], Sequence[str]]
    run: Callable[[Architecture, Call, Outputs], None]
    # Why its toolchain can't be used here, or None. May import the toolchain.
    unavailable: Callable[[], str | None] = lambda: None
    # If given, GPUs whose family has another kind of matrix instruction don't list it at all.
    mma: str | None = None
    # What would serve the call. A CuTe kernel needs it to be chosen on GPUs other than Hopper.
    build: Callable[[Architecture, Call], Build] | None = None
    # All that the same call may need at any size, where that is more than `build`.
    builds: Callable[[Architecture, Call], Sequence[Build]] | None = None
    # Why Triton is faster on a call that this one takes, or None. `auto` then goes there.
    slower: Callable[[Call], str | None] | None = None

    def is_listed(self, arch: Architecture) -> bool:
        return self.mma in (None, arch.family.mma)

    def every_build(self, arch: Architecture, call: Call) -> Sequence[Build]:
        if self.builds is not None:
            return self.builds(arch, call)
        return [] if self.build is None else [self.build(arch, call)]


@dataclass
class Op:
    function: Callable[..., Any]
    kernels: Sequence[Kernel]  # fastest first, so the reference is last
    prepare: Callable[[dict[str, Any]], Call]  # validates all of `function`'s arguments
    arguments: Callable[[Call], dict[str, Any]]  # the reverse
    allocate: Callable[[Call], Outputs]
    # Where two results differ by more than two right ones could.
    differences: Callable[[Call, Result, Result], list[Difference]]
    # Arguments for `function`: those of a small, ordinary call, and random ones.
    typical: Callable[[torch.device], dict[str, Any]]
    sample: Callable[[random.Random, torch.device], dict[str, Any]]
    # The same call, writing to copies of any buffers that the caller supplied.
    isolate: Callable[[Call], Call] = lambda call: call
    # Reads tensor values on the host, and raises ValueError for one that kernels would clamp.
    check_values: Callable[[Call], None] = lambda call: None
    # A small call on made-up values that has the same `Kernel.build`.
    miniature: Callable[[Call], Call] | None = None

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def reference(self) -> Kernel:
        return self.kernels[-1]


OPS: dict[str, Op] = {}


def register(op: Op) -> Op:
    OPS[op.name] = op
    return op


def find(op: str | Callable[..., Any]) -> Op:
    for name, candidate in OPS.items():
        if op == name or op is candidate.function:
            return candidate
    raise ValueError(f"op is {op!r}; it must be one of {', '.join(OPS)}, or that function")
