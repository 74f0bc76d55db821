"""The grouped GEMM kernels build for their GPUs on a machine with none."""

import pytest

import offline
from dualpath import NVFP4, architectures, dispatch, registry
from dualpath.cute_kernels import cache
from dualpath.cute_kernels.grouped_gemm import config_sm90
from dualpath.cute_kernels.grouped_gemm import launch_sm90 as launch
from gemm_support import SQUARES, Problem

pytestmark = pytest.mark.offline

FEW_ROWS, MANY_ROWS = [3, 4], [200, 50]


def call_of(weights, sizes, depth=128, features=128):
    """(op name, arguments)."""
    problem = Problem.of(sizes, depth, features, "rows" if weights == "gradient" else weights)
    if weights == "gradient":
        given = {"left": problem.a, "right": problem.a, "offsets": problem.offsets}
        return "grouped_gemm_weight_gradient", given
    return "grouped_gemm", {"a": problem.a, "b": problem.b, "offsets": problem.offsets}


def configure(name, given):
    return launch.configure(dispatch.prepare(registry.find(name), **given))


@pytest.mark.parametrize(
    ("weights", "sizes"),
    [("gradient", MANY_ROWS), (NVFP4(), FEW_ROWS), (SQUARES, MANY_ROWS)],
    ids=str,
)
def test_hopper_kernel_neither_spills_nor_serialises(tmp_path, weights, sizes):
    config = configure(*call_of(weights, sizes))
    cache.compile_kernel(launch.MODULE, config, "sm_90a", f"--keep-cubin --dump-dir {tmp_path}")
    (cubin,) = tmp_path.glob("*.cubin")
    (_, setup_stack), (registers, stack) = sorted(offline.resources(cubin))
    assert stack == setup_stack == 0
    # With fewer at launch, the maths warps would wait for ever for theirs.
    needed = config_sm90.LOADER_REGISTERS + config_sm90.WARPGROUPS * config_sm90.MATHS_REGISTERS
    assert registers * (1 + config_sm90.WARPGROUPS) >= needed
    code = offline.tool_output("nvdisasm", "-c", cubin)
    assert code.count("GMMA") >= 4 * code.count("WARPGROUP.ARRIVE") > 0
    assert "UTMALDG" in code
    assert ("MULTICAST" in code) == (config.cluster > 1)


@pytest.mark.parametrize(
    ("target", "weights", "sizes"),
    [
        ("sm_80", NVFP4(), FEW_ROWS),
        ("sm_120", SQUARES, MANY_ROWS),
        ("gfx942", "gradient", MANY_ROWS),
    ],
    ids=str,
)
def test_triton_kernel_fits_shared_memory(target, weights, sizes):
    name, given = call_of(weights, sizes)
    (kernel,) = offline.triton_kernels(target, name, **given)
    assert 0 < kernel.metadata.shared <= architectures.named(target).family.shared_bytes


def test_sizes_choose_only_the_height_of_tiles():
    triton_kernels, cute_configs = set(), set()
    for extents in (([1], 32, 16), ([9] * 33, 96, 1000), ([70, 1], 128, 8), ([300] * 16, 8, 24)):
        name, given = call_of("rows", *extents)
        triton_kernels |= {k.hash for k in offline.triton_kernels("sm_90", name, **given)}
        cute_configs.add(configure(name, given))
    assert (len(triton_kernels), len(cute_configs)) == (2, 3)
