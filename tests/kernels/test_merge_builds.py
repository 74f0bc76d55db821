"""The merge kernels build for their GPUs on a machine with none."""

import pytest
import torch

from dualpath import dispatch
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.target import SM90
from dualpath.cute_kernels.merge import launch
from dualpath.cute_kernels.merge.config import MergeConfig
from dualpath.runtime import registry
from tests.support import offline

pytestmark = pytest.mark.offline

OPS = ["merge_attention", "merge_attention_backward"]


def arguments(name, count=2, shape=(16, 8, 128)):
    outs = torch.ones(count, *shape, dtype=torch.bfloat16)
    lses = torch.ones(count, *shape[:-1]).mT.contiguous()
    upstream = {"dout": outs[0], "dlse": lses[0]} if "backward" in name else {}
    return {"outs": outs, "lses": lses, **upstream}


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "form",
    [
        (torch.bfloat16, torch.bfloat16, 2, 8),
        (torch.float16, torch.float16, 4, 1),
        (torch.float32, torch.bfloat16, 8, 8),
    ],
    ids=str,
)
def test_hopper_kernel_has_no_spills(form, backward):
    config = MergeConfig(*form, backward)
    code, _, spilled, _ = offline.cute_kernel(Build(launch.MODULE, config, SM90))
    assert not spilled
    assert ("LDG.E.128" in code) == ("STG.E.128" in code) == (config.width > 1)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
@pytest.mark.parametrize("name", OPS)
def test_triton_kernel_moves_16_bytes_at_a_time(name, target):
    (kernel,) = offline.triton_kernels(target, name, **arguments(name))
    if target == "gfx942":
        assert "load_dwordx4" in kernel.asm["amdgcn"]
    else:
        assert "ld.global.v4" in kernel.asm["ptx"] and "st.global.v4" in kernel.asm["ptx"]


@pytest.mark.parametrize("name", OPS)
def test_sizes_are_in_no_compile_key(name):
    op, triton_kernels, cute_configs = registry.find(name), set(), set()
    for count, shape in ((3, (16, 8, 128)), (4, (1, 1, 8)), (3, (5, 7, 3, 72))):
        given = arguments(name, count, shape)
        # Rows of a stacked LSE may start anywhere, and alignment is in Triton's key.
        given["lses"] = [lse.clone() for lse in given["lses"]]
        triton_kernels |= {k.hash for k in offline.triton_kernels("sm_90", name, **given)}
        call = dispatch.prepare(op, **given)
        cute_configs.update(launch.builds(call, op.allocate(call)))
    assert len(triton_kernels) == len(cute_configs) == 1
