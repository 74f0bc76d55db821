"""The grouped GEMM kernels build for their GPUs on a machine with none."""

import pytest

from dualpath import NVFP4, dispatch
from dualpath.cute_kernels.grouped_gemm.decoded import launch as decoded
from dualpath.cute_kernels.grouped_gemm.sm90 import config as config_sm90
from dualpath.cute_kernels.grouped_gemm.sm90 import launch
from dualpath.runtime import architectures, registry
from tests.support import offline
from tests.support.gemm import SQUARES, Problem
from tests.support.kernel_families import CALLS

pytestmark = pytest.mark.offline

FEW_ROWS, MANY_ROWS = [3, 4], [200, 50]


def call_of(weights, sizes, depth=128, features=128):
    """(op name, arguments)."""
    problem = Problem.of(sizes, depth, features, "rows" if weights == "gradient" else weights)
    if weights == "gradient":
        given = {"left": problem.a, "right": problem.a, "offsets": problem.offsets}
        return "grouped_gemm_weight_gradient", given
    return "grouped_gemm", {"a": problem.a, "b": problem.b, "offsets": problem.offsets}


def hopper_build(name, given):
    return launch.build(
        architectures.named("sm_90"), dispatch.prepare(registry.find(name), **given)
    )


@pytest.mark.parametrize(
    ("weights", "sizes"),
    [("gradient", MANY_ROWS), (NVFP4(), FEW_ROWS), (SQUARES, MANY_ROWS)],
    ids=str,
)
def test_hopper_kernel_neither_spills_nor_serialises(weights, sizes):
    check_hopper_code(hopper_build(*call_of(weights, sizes)))


@pytest.mark.parametrize(
    "family",
    ["squares gradient"]
    + [
        pytest.param(family, marks=pytest.mark.matrix)
        for family in (
            *("mxfp4 bias few", "mxfp4 bias many", "decoded squares few", "decoded squares many"),
            *("rows bias many", "nvfp4 runs many", "squares step", "squares columnwise"),
        )
    ],
)
def test_nor_do_its_later_variants(family):
    check_hopper_code(hopper_build(*CALLS[f"gemm {family}"]))


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["step", "columnwise", "gradient"])
@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4"])
def test_nor_does_the_kernel_that_decodes_both_operands(fmt, name):
    op, given = CALLS[f"gemm {fmt} {name}"]
    call = dispatch.prepare(registry.find(op), **given)
    code, _, spilled, _ = offline.cute_kernel(decoded.build(architectures.named("sm_90"), call))
    assert (spilled, code.count("GMMA"), code.count("WARPGROUP.ARRIVE")) == (0, 4, 1)


def check_hopper_code(build):
    code, registers, spilled, _ = offline.cute_kernel(build)
    assert not spilled
    # With fewer at launch, the consumer warps would wait for ever for theirs.
    producer, consumer = build.config.registers
    needed = producer + config_sm90.WARPGROUPS * consumer
    assert max(registers) * (1 + config_sm90.WARPGROUPS) >= needed
    assert code.count("GMMA") >= 4 * code.count("WARPGROUP.ARRIVE") > 0
    assert "UTMALDG" in code
    assert ("MULTICAST" in code) == (build.config.cluster > 1)


def test_sizes_choose_only_the_height_of_tiles():
    triton_kernels, cute_configs = set(), set()
    for extents in (([1], 32, 16), ([9] * 33, 96, 1000), ([70, 1], 128, 8), ([300] * 16, 8, 24)):
        name, given = call_of("rows", *extents)
        triton_kernels |= {k.hash for k in offline.triton_kernels("sm_90", name, **given)}
        cute_configs.add(hopper_build(name, given))
    assert (len(triton_kernels), len(cute_configs)) == (2, 3)
