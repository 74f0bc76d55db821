"""The merge kernels build for their GPUs on a machine with none."""

import pytest
import torch

from dualpath import dispatch
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.target import SM90
from dualpath.cute_kernels.merge import launch
from dualpath.cute_kernels.merge.config import MergeConfig
from dualpath.runtime import architectures, registry
from dualpath.verify.draw import Draw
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
@pytest.mark.parametrize(
    "gpu", ["sm_90", *(pytest.param(f"sm_{x}", marks=pytest.mark.matrix) for x in (80, 100, 120))]
)
def test_cute_kernel_has_no_spills(gpu, form, backward):
    config = MergeConfig(*form, backward)
    build = Build(launch.MODULE, config, architectures.named(gpu))
    code, _, spilled, _ = offline.cute_kernel(build, sass=gpu == "sm_90")
    assert not spilled
    if gpu == "sm_90":
        assert ("LDG.E.128" in code) == ("STG.E.128" in code) == (config.width > 1)


@pytest.mark.parametrize("name", OPS)
def test_the_kernel_that_is_checked_on_first_use_is_one_that_runs(name):
    op, arch = registry.find(name), architectures.named("sm_120")
    for seed in range(30):
        given = op.checks.sample(Draw(seed, torch.device("cpu")))
        if "dout" in given and seed % 2:
            given["dout"] = given["dout"].new_ones(()).expand(given["dout"].shape)
        call, kernel = dispatch.prepare(op, **given), op.kernels[0]
        small = op.validate(op.checks.miniature(call))
        assert kernel.build(arch, call) in kernel.every_build(arch, call)
        assert kernel.build(arch, call) in kernel.every_build(arch, small)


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
        cute_configs.update(launch.builds(SM90, call, op.allocate(call)))
    assert len(triton_kernels) == len(cute_configs) == 1
