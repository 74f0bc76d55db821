"""Stand-ins for an emulated kernel, its compiler and Triton, which a child process can import.

Each notes what it does, with its process, in the file that `PLANTED_LOG` names.
"""

import ctypes
import dataclasses
import functools
import os
import resource
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import torch

from dualpath.cli import report
from dualpath.cute_kernels.jit import cache
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.target import SM90
from dualpath.ops import kernels
from dualpath.ops.attention.workloads import WORKLOADS
from dualpath.reference import accepts_all
from dualpath.runtime import registry
from dualpath.runtime.architectures import BLACKWELL
from dualpath.runtime.registry import Evidence, Kernel

NAME = "cute_attention_planted"
OP = registry.find("varlen_attention")
_HOPPER = next(kernel for kernel in OP.kernels if kernel.name == "cute_attention_sm90")
_REFERENCE, _COMPARE = OP.reference, report._compare
_TRITON_SECONDS = 0.04
_last = {}


def note(event):
    with open(os.environ["PLANTED_LOG"], "a") as log:
        log.write(f"{event} {os.getpid()}\n")


def processes(event):
    """The process of each time that `event` happened."""
    lines = (line.split() for line in Path(os.environ["PLANTED_LOG"]).read_text().splitlines())
    return [int(process) for name, process in lines if name == event]


def _compile(build):
    note("compile")
    time.sleep(float(os.environ.get("PLANTED_COMPILE_SECONDS", 0)))
    return SimpleNamespace(export_to_c=lambda path, function_name: Path(path).write_text("code"))


TOOLCHAIN = {"compile_kernel": _compile, "_load": str, "_toolchain": tuple}


def _import_toolchain():
    vars(cache).update(TOOLCHAIN)


def _build(arch, call):
    return Build(__name__, call.head_dims, SM90)


def _right(arch, call, outputs):
    """It computes each call once, so that only the planted delays are timed."""
    if _last.get("call") is not call:
        _last.update(call=call, outputs=OP.allocate(call))
        _REFERENCE.run(arch, call, _last["outputs"])
    for output, known in zip(outputs, _last["outputs"], strict=True):
        if output is not None:
            output.copy_(known)


def _triton(arch, call, outputs):
    note("triton")
    _right(arch, call, outputs)
    time.sleep(_TRITON_SECONDS)


def _cute(flaw, arch, call, outputs):
    note("cute")
    cache.kernel(_build(arch, call))
    _right(arch, call, outputs)
    flaw(call, outputs)


def flawless(call, outputs):
    pass


def hang(call, outputs):
    time.sleep(600)


def crash(call, outputs):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def cuda_error(call, outputs):
    raise RuntimeError("CUDA error: an illegal memory access was encountered\nSome advice.")


def wrong_after_a_wave(call, outputs):
    if call.batch > 3:
        outputs.out[call.cu_seqlens_q[-1] - 1] += 1


def slow(call, outputs):
    time.sleep(3 * _TRITON_SECONDS)


def out_of_memory(call, outputs):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def killed(call, outputs):
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt_and_hang(call, outputs):
    os.kill(os.getppid(), signal.SIGINT)
    hang(call, outputs)


def listing(flaw):
    """Attention's kernels, of which the one for Blackwell has this flaw."""
    launch = SimpleNamespace(
        objections=accepts_all, run=functools.partial(_cute, flaw), build=_build
    )
    evidence = {BLACKWELL: Evidence.EMULATED}
    planted = kernels.cute("attention_planted", launch, evidence, workloads=WORKLOADS)
    return [
        _HOPPER,
        dataclasses.replace(planted, unavailable=_import_toolchain, is_dormant=Kernel.is_dormant),
        Kernel("triton", "triton_attention", accepts_all, _triton),
        _REFERENCE,
    ]


def illegal_access(arch, call, outputs):
    """The real Hopper kernel, whose LSE lies at an address that nothing is mapped to."""

    class Unmapped(torch.Tensor):
        def data_ptr(self):
            return 1 << 12

    _HOPPER.run(arch, call, outputs._replace(lse=outputs.lse.as_subclass(Unmapped)))


def compare_with_a_hang(case):
    if case.number == 0:
        hang(None, None)
    return _COMPARE(case)
