"""Every family of kernels builds for every GPU that can pick it, within its shared memory.

A slice runs by default. `scripts/test -m "matrix or offline"` runs it all.
"""

import itertools

import pytest

from dualpath import dispatch
from dualpath.runtime import architectures, registry
from tests.support import offline
from tests.support.kernel_families import CALLS, GPUS

pytestmark = pytest.mark.offline

_TENSOR_MEMORY_COLUMNS = 512

# Hopper's CuTe kernels are in the default run already, where their spills are checked.
_SLICE = {
    "cute": {
        ("attention 128", "sm_80"),
        ("attention decode fp8 cache", "sm_86"),
        ("gemm nvfp4 few", "sm_86"),
        ("gemm squares many", "sm_89"),
        ("weight gradient", "sm_120"),
        ("sequences v", "sm_80"),
        ("mxfp8", "sm_100"),
        ("nvfp4", "sm_103"),
        ("dequantize nvfp4", "sm_121"),
    },
    "triton": {
        ("attention 256", "sm_89"),
        ("backward 128", "sm_120"),
        ("gemm rows many", "sm_103"),
        ("gemm nvfp4 few", "sm_80"),
        ("gemm squares many", "sm_121"),
        ("weight gradient", "gfx942"),
        ("mxfp8", "sm_80"),
        ("nvfp4", "sm_86"),
        ("sequences v", "gfx942"),
        ("merge", "sm_90"),
        ("moe rows many", "sm_90"),
    },
}


def cute_builds(family, gpu):
    name, given = CALLS[family]
    op, arch = registry.find(name), architectures.named(gpu)
    call = dispatch.prepare(op, **given)
    for kernel in op.kernels:
        if kernel.path == "cute" and kernel.is_listed(arch) and not kernel.objections(arch, call):
            return [kernel.build(arch, call)] if kernel.build else kernel.every_build(arch, call)
    return []


def cells(path):
    every = [c for c in itertools.product(CALLS, GPUS) if path == "triton" or cute_builds(*c)]
    assert _SLICE[path] <= set(every)
    marked = [
        pytest.param(*c, marks=() if c in _SLICE[path] else pytest.mark.matrix) for c in every
    ]
    return pytest.mark.parametrize(("family", "gpu"), marked)


def test_the_matrix_has_every_kernel():
    ops = [registry.find(name) for name, _ in CALLS.values()]
    names = {kernel.name for op in registry.OPS.values() for kernel in op.kernels}
    assert {kernel.name for op in ops for kernel in op.kernels} == names


@cells("cute")
def test_cute(family, gpu, record_property):
    (build,) = cute_builds(family, gpu)
    compiled, limits = offline.cute_kernel(build, sass=False), architectures.named(gpu).family
    record_property("spilled bytes", compiled.spilled)
    assert max(compiled.shared) <= limits.shared_bytes
    if family in ("mxfp8", "nvfp4"):
        instruction = "ue8m0x2" if family == "mxfp8" else "e2m1x2"
        assert (instruction in compiled.code) == architectures.named(gpu).converts_microscaling
    if family == "mxfp8":
        assert ("e4m3x2" in compiled.code) == architectures.named(gpu).converts_fp8


@cells("triton")
def test_triton(family, gpu):
    (name, given), limits = CALLS[family], architectures.named(gpu).family
    kernels = offline.triton_kernels(gpu, name, **given)
    assert max(kernel.metadata.shared for kernel in kernels) <= limits.shared_bytes
    if limits is architectures.BLACKWELL:
        assert max(kernel.metadata.tmem_size or 0 for kernel in kernels) <= _TENSOR_MEMORY_COLUMNS
    multiplies = "gemm" in name or name.startswith("varlen")
    if multiplies and gpu != "gfx942":
        # Tiles under 64 rows are too low for the newer instructions.
        low = family.endswith((" few", " 512"))
        allowed = (limits.mma, "mma.sync") if low else (limits.mma,)
        assert any(instruction in kernels[-1].asm["ptx"] for instruction in allowed)
