"""The rotary kernels build for their GPUs on a machine with none."""

import pytest
import torch

from dualpath import dispatch
from dualpath.cute_kernels.rotary import launch
from dualpath.runtime import architectures, registry
from tests.support import offline
from tests.support.kernel_families import CALLS

pytestmark = pytest.mark.offline

HOPPER = architectures.named("sm_90")


def test_hopper_kernel_moves_whole_vectors_and_reads_coherently():
    name, given = CALLS["append"]
    build = launch.build(HOPPER, dispatch.prepare(registry.find(name), **given))
    code, (registers,), spilled, _ = offline.cute_kernel(build)
    assert not spilled and registers <= 64
    assert "LDG.E.128" in code and "STG.E.128" in code
    # The assembler may move a non-coherent load ahead of the wait for the kernel before.
    assert ".CONSTANT" not in code


def test_sizes_are_in_no_compile_key_and_triton_moves_16_bytes_at_a_time():
    op, kernels, builds = registry.find("rotary"), {}, set()
    for tokens, heads in ((16, 8), (1, 1), (7, 3)):
        given = op.checks.typical(torch.device("cpu"))
        given |= {"x": given["x"][:tokens, :heads].clone(), "positions": torch.arange(tokens)}
        kernels |= {k.hash: k for k in offline.triton_kernels("sm_90", "rotary", **given)}
        builds.add(launch.build(HOPPER, dispatch.prepare(op, **given)))
    (kernel,) = kernels.values()
    assert len(builds) == 1
    assert "ld.global.v4" in kernel.asm["ptx"] and "st.global.v4" in kernel.asm["ptx"]
