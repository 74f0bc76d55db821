"""Compiles kernels for a GPU that isn't here, and reads what they use."""

import contextlib
import re
import subprocess
from pathlib import Path
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from dualpath import architectures, dispatch, registry
from dualpath.triton_kernels import runtime

TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"


def tool_output(tool, *arguments):
    command = [TOOLS / tool, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def resources(cubin):
    """(registers, bytes of stack) of each kernel. Spills show as stack."""
    usage = tool_output("cuobjdump", "-res-usage", cubin)
    return [(int(r), int(s)) for r, s in re.findall(r"REG:(\d+) STACK:(\d+)", usage)]


@contextlib.contextmanager
def _stub_driver(name):
    amd = name.startswith("gfx")
    target = GPUTarget("hip", name, 64) if amd else GPUTarget("cuda", int(name[3:]), 32)
    # Triton keeps compiled kernels per device, so each target poses as a device of its own.
    stub = mock.Mock(
        get_current_target=lambda: target,
        get_current_device=lambda: name,
        get_current_stream=lambda _: 0,
    )
    with mock.patch.object(triton.runtime.driver, "_active", stub):
        yield


def triton_kernels(name, op_name="varlen_attention", /, **arguments):
    """The compiled kernels that this call would launch on the architecture `name`."""
    op = registry.find(op_name)
    call, compiled = dispatch.prepare(op, **arguments), []

    def compile_only(_, kernel, programs, /, *args, **kwargs):
        compiled.append(kernel.warmup(*args, grid=(programs,), **kwargs))

    with _stub_driver(name), mock.patch.object(runtime, "launch", compile_only):
        op.kernels[-2].run(architectures.named(name), call, op.allocate(call))
    return compiled
