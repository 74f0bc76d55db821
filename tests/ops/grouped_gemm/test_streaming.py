"""The CuTe kernel that splits K, for few rows and quantized weights."""

import pytest
import torch

import dualpath
from dualpath import MXFP4, MXFP8, NVFP4, dispatch
from dualpath.runtime import architectures, registry
from tests.support import DEVICE, assert_same, ints
from tests.support.gemm import SQUARES, Problem, encoded
from tests.support.streaming import EVERY_SCHEDULE, case, on

pytestmark = pytest.mark.usefixtures("allocations")

KERNEL = "cute_grouped_gemm_streaming"


def check(problem):
    given = problem.a, problem.b, problem.offsets
    assert dualpath.explain("grouped_gemm", *given, bias=problem.bias).kernel == KERNEL
    problem.check()


def fp8_problem(sizes, depth=1024, features=24, tail=3):
    return Problem.of(sizes, depth, features, SQUARES, tail=tail, a_fmt="plain").with_bias()


@pytest.mark.parametrize("schedule", EVERY_SCHEDULE)
def test_one_matrix_with_more_tails_than_are_loaded_at_once(schedule):
    with on("sm_90", 11, schedule):
        check(fp8_problem([3], 1296, tail=0))


@pytest.mark.parametrize(
    ("fmt", "gpu", "dtype"),
    [
        case(NVFP4(), "sm_90", torch.bfloat16),
        case(MXFP4(swizzle=True), "sm_80", torch.float16),
        case(MXFP8(), "sm_120", torch.bfloat16),
    ],
)
def test_groups_and_rows_in_none(fmt, gpu, dtype):
    problem = Problem.of([5, 0, 70], 1056, 264, fmt, dtype)
    if isinstance(fmt, NVFP4):
        problem = problem.with_amax_runs(4).with_bias(torch.float32)
    with on(gpu, 5):
        check(problem)


@pytest.mark.parametrize("gpu", [case("sm_90")])
def test_mxfp4_scales_on_both_sides_of_one(gpu):
    """Hopper decodes a warp's 16 rows in a shorter way if none has a scale above 1."""
    small, large = [3, 60, 126, 127] * 4, [5, 127, 128, 129, 130, 200, 250, 255] * 2
    scales = torch.tensor(small + large + [128] * 8, dtype=torch.uint8, device=DEVICE)
    b, exact = encoded(MXFP4(), (1, 40, 1024), scales=scales[:, None].repeat(1, 32))
    columns = torch.arange(24, device=DEVICE) * 43
    a = torch.eye(1024, dtype=torch.bfloat16, device=DEVICE)[columns]
    with on(gpu, 3):
        assert dualpath.explain("grouped_gemm", a, b, ints([24])).kernel == KERNEL
        out = dualpath.grouped_gemm(a, b, ints([24]))
    torch.testing.assert_close(out.double(), exact[0].T[columns], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("rows", "fmt"), [case(64, NVFP4(swizzle=True)), case(9, MXFP4())])
def test_one_matrix_of_4_bit_weights(rows, fmt):
    with on("sm_90", 3):
        check(Problem.of([rows - 2], 1184, 520, fmt, tail=2))


@pytest.mark.parametrize("gpu", [case("sm_90")])
def test_offsets_are_clamped_as_on_every_path(gpu):
    problem = fp8_problem([2, 0, 0, *[0] * 33, 3, 1], tail=0)
    with on(gpu, 3):
        problem.verify(problem.run(ints([2, -4, 1, *[0] * 33, 5, 99])))
        assert not problem.run(ints([0] * 38)).any()


@pytest.mark.parametrize("gpu", [case("sm_90")])
def test_a_strided_result(gpu):
    problem = fp8_problem([2])
    buffer = torch.zeros(5, 27, dtype=torch.bfloat16, device=DEVICE)
    with on(gpu, 3):
        assert_same(problem.run(out=buffer[:, 1:25]).contiguous(), problem.run())
    assert not buffer[:, [0, 25, 26]].any()


@pytest.mark.parametrize(
    ("rows", "features", "depth", "taken"),
    [
        (1, 4096, 4096, True),
        (16, 28672, 1024, True),
        (64, 4096, 1024, True),
        (64, 28672, 1024, False),
        (1, 65536, 1024, False),
        (1024, 4096, 1024, False),
        (1, 128, 512, False),
    ],
)
def test_it_takes_the_calls_whose_tiles_leave_a_gpu_idle(rows, features, depth, taken):
    op, arch = registry.find("grouped_gemm"), architectures.named("sm_90")
    a = torch.empty(rows, depth, dtype=torch.bfloat16, device=DEVICE)
    call = dispatch.prepare(op, a, encoded(MXFP4(), (1, 8, depth))[0], ints([rows]))
    call = call._replace(weights=call.weights.new_empty(1, features, depth // 2))
    kernel = next(kernel for kernel in op.kernels if kernel.name == KERNEL)
    assert (not kernel.objections(arch, call)) == taken
    assert not op.other_sizes(call)[-1].wants_split_k
    if taken:
        assert op.other_sizes(call)[0].wants_split_k
        small = op.checks.miniature(call)
        assert not kernel.objections(arch, small)
        assert kernel.build(arch, small) == kernel.build(arch, call)
