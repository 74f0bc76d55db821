"""Compiles kernels for a GPU that isn't here, and reads what they use."""

import collections
import contextlib
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from dualpath import dispatch
from dualpath.cute_kernels.jit import cache
from dualpath.runtime import architectures, registry
from dualpath.triton_kernels.common import runtime

TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"


def tool_output(tool, *arguments):
    command = [TOOLS / tool, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


class Compiled(NamedTuple):
    """What one CuTe build launches."""

    code: str
    registers: list[int]
    spilled: int  # The worst kernel spills this many bytes.
    shared: list[int]


def cute_kernel(build, sass=True):
    """Not every Triton's disassembler knows every GPU, so PTX may have to do."""
    with tempfile.TemporaryDirectory() as folder:
        options = f"--keep-cubin --keep-ptx --dump-dir {folder}"
        host = str(cache.compile_kernel(build, options).ir_module)
        (cubin,), (ptx,) = (Path(folder).glob(f"*.{suffix}") for suffix in ("cubin", "ptx"))
        usage = tool_output("cuobjdump", "-res-usage", cubin)
        code = tool_output("nvdisasm", "-c", cubin) if sass else ptx.read_text()
    registers, stack = (list(map(int, re.findall(rf"{x}:(\d+)", usage))) for x in ("REG", "STACK"))
    shared = [size for function in host.split("llvm.func ") for size in _shared_bytes(function)]
    assert len(shared) == len(registers)
    return Compiled(code, registers, max(stack), shared)


def mma_loops(sass):
    """Counts the opcodes of each loop that has `mma.sync` and stores no result, outermost only."""
    labels, loops = {x[1]: x.start() for x in re.finditer(r"^(\.L_x_\d+):", sass, re.M)}, {}
    for branch in re.finditer(r"BRA.*\((\.L_x_\d+)\)", sass):
        start = labels[branch[1]]
        body = sass[start : branch.start()]
        opcodes = collections.Counter(re.findall(r"\*/ +(?:@\S+ )?([A-Z0-9]+)", body))
        if opcodes["HMMA"] and not opcodes["STG"]:
            loops = {first: x for first, x in loops.items() if first < start} | {start: opcodes}
    return list(loops.values())


def sass_of(triton_kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(triton_kernel.asm["cubin"])
        cubin.flush()
        return tool_output("nvdisasm", "-c", cubin.name)


def last_wgmma_loop(sass):
    """The innermost loop around a kernel's last wgmma."""
    labels = {x[1]: x.start() for x in re.finditer(r"^(\.L_x_\d+):", sass, re.M)}
    last = sass.rindex("GMMA")
    loops = (slice(labels[x[1]], x.end()) for x in re.finditer(r"BRA.*\((\.L_x_\d+)\)", sass))
    return sass[next(loop for loop in loops if loop.start < last < loop.stop)]


def written_registers(sass):
    """The vector registers that these instructions write."""
    written = set()
    for opcode, first in re.findall(r"\*/ +(?:@\S+ )?(\S+) (?:P\w, )?R(\d+)\b", sass):
        if opcode.startswith(("BAR", "WARPSYNC")):
            continue
        if columns := re.match(r".GMMA\.64x(\d+)", opcode):
            count = int(columns[1]) // 2
        else:
            count = 4 if re.search(r"\.128|M88\.4", opcode) else 1
            count = 2 if re.search(r"\.64|WIDE|CS2R", opcode) else count
        written.update(range(int(first), int(first) + count))
    return written


def _shared_bytes(host_function):
    """The third field of each `CUlaunchConfig`. No cubin says how much a launch asks for."""
    constants = dict(re.findall(r"(%\d+) = llvm.mlir.constant\((\d+) : i64\)", host_function))
    field = r"\[0, 2\] .*struct<\(array<3 x i32>, array<3 x i32>, i64.*\n *llvm.store (%\d+)"
    return [int(constants[value]) for value in re.findall(field, host_function)]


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
    op, arch = registry.find(op_name), architectures.named(name)
    call, compiled = dispatch.prepare(op, **arguments), []

    def compile_only(_, kernel, programs, /, *args, **kwargs):
        compiled.append(kernel.warmup(*args, grid=(programs,), **kwargs))

    with _stub_driver(name), mock.patch.object(runtime, "launch", compile_only):
        takers = (k for k in op.kernels if k.path == "triton" and not k.objections(arch, call))
        next(takers).run(arch, call, op.allocate(call))
    return compiled
