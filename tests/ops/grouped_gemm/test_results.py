"""grouped_gemm's results and gradients, on every path."""

import math

import pytest
import torch
from hypothesis import given, strategies
from torch.utils import _pytree as pytree

import dualpath
from dualpath import MXFP4, MXFP8, NVFP4, BlockFP8
from tests.support import DEVICE, DTYPES, HAS_GPU, assert_same, ints
from tests.support.gemm import E5M2, SQUARES, Problem, check_every_code, check_gradients

BF16, FP16 = DTYPES
ONE_OF_EACH = ["rows", "columns", MXFP8(), NVFP4(), SQUARES]


@pytest.mark.parametrize(
    "sizes",
    [[0, 17, 40], pytest.param([300, 0, 17, 129], marks=pytest.mark.gpu)],
    ids=["few", "many"],
)
@pytest.mark.parametrize(
    ("weights", "dtype"),
    [
        *((weights, BF16) for weights in ONE_OF_EACH),
        ("rows", FP16),
        ("columns", FP16),
        (MXFP8(E5M2, swizzle=True), FP16),
        (NVFP4(swizzle=True), FP16),
        (BlockFP8(), BF16),
        (MXFP4(), BF16),
        (MXFP4(swizzle=True), FP16),
    ],
    ids=str,
)
def test_result(path, sizes, weights, dtype):
    Problem.of(sizes, 288 if HAS_GPU else 160, 144, weights, dtype).check()


@pytest.mark.parametrize("a_dtype", [torch.float8_e4m3fn, E5M2], ids=str)
def test_block_fp8_with_whole_squares(path, a_dtype):
    dtype = FP16 if a_dtype == E5M2 else BF16
    Problem.of(
        [0, 200] if HAS_GPU else [0, 9], 144, 256, SQUARES, dtype, a_fmt=BlockFP8(dtype=a_dtype)
    ).check()


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ONE_OF_EACH, ids=str)
@pytest.mark.parametrize(
    "sizes",
    [[*range(0, 270, 7), 2600], [*range(0, 140, 5)] * 2, [3, 9, 0, 14, 33] * 60],
    ids=["wide tiles in two rasters", "middling tiles", "narrow tiles"],
)
def test_more_tiles_than_one_wave(kernel_path, weights, sizes):
    Problem.of(sizes, 544, 1408, weights, tail=700).check()


@pytest.mark.parametrize("weights", ["rows", pytest.param(NVFP4(), marks=pytest.mark.gpu)], ids=str)
@given(
    sizes=strategies.lists(
        strategies.sampled_from([0, 0, 1, 16, 31, 65]), min_size=1, max_size=40 if HAS_GPU else 4
    ),
    depth=strategies.integers(1, 6),
    features=strategies.integers(1, 18),
    tail=strategies.sampled_from([0, 1, 70]),
)
def test_any_sizes(kernel_path, weights, sizes, depth, features, tail):
    Problem.of(sizes, 32 * depth, 8 * features, weights, tail=tail).check()


@pytest.mark.parametrize("weights", ONE_OF_EACH, ids=str)
def test_extents_that_nothing_divides(allocations, weights):
    with dualpath.force("triton"):
        Problem.of([5, 0, 30], 37, 21, weights).check()


@pytest.mark.parametrize(
    ("fmt", "dtype", "scale_bytes"),
    [
        (NVFP4(), BF16, range(256)),
        (NVFP4(swizzle=True), FP16, range(256)),
        (MXFP8(), BF16, [0, 1, 7, 100, 127, 130, 246, 247, 254, 255]),
        (MXFP8(E5M2, swizzle=True), FP16, [0, 100, 110, 127, 128, 140, 254, 255]),
        (MXFP4(), BF16, range(256)),
        (MXFP4(swizzle=True), FP16, range(256)),
    ],
    ids=str,
)
def test_every_code_decodes_exactly(path, fmt, dtype, scale_bytes):
    check_every_code(fmt, dtype, scale_bytes if HAS_GPU else scale_bytes[:: len(scale_bytes) // 4])


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    "fmt", [MXFP8(columnwise=True), NVFP4(), NVFP4(swizzle=True), SQUARES, BlockFP8()], ids=str
)
def test_takes_what_quantize_gives(path, fmt, grouped):
    weights = torch.randn(3, 40, 160, device=DEVICE) * ints([1, 2, 4])[:, None, None]
    a, sizes = torch.randn(30, 160, device=DEVICE).bfloat16(), [9, 20, 1]
    with dualpath.force("reference"):
        if grouped:
            b = dualpath.quantize(weights.flatten(0, 1), fmt, group_sizes=ints([40] * 3))
        else:
            b = dualpath.quantize(weights, fmt)
        exact_a, exact_b = a, dualpath.dequantize(b, torch.float32).view(3, 40, 160)
        if isinstance(fmt, BlockFP8):
            a = dualpath.quantize(a, BlockFP8(), group_sizes=ints(sizes) if grouped else None)
            exact_a = dualpath.dequantize(a, torch.float32)
    Problem(a, b, sizes, exact_a.double(), exact_b.double().mT, BF16).check()


@pytest.mark.parametrize("weights", ONE_OF_EACH, ids=str)
def test_nan_stays_in_its_group(path, weights):
    problem = Problem.of([20, 7, 0, 100 if HAS_GPU else 9], features=24, weights=weights)
    clean = problem.run()
    rows = pytree.tree_leaves(problem.a)[0][20:27]
    rows.view(torch.uint8).fill_(0xFF)
    stored = pytree.tree_leaves(problem.b)[0]
    stored = stored if stored.ndim == 3 else stored.view(torch.uint8).unflatten(0, (4, -1))
    stored[1:3] = math.nan if stored.is_floating_point() else 0xFF
    result = problem.run()
    assert result[20:27].isnan().all()
    assert_same((result[:20], result[27:]), (clean[:20], clean[27:]))


BAD_OFFSETS = [
    ([30, 10, 50], [30, 0, 20]),
    ([-5, 20, 10**9], [0, 20, 40]),
    ([2**31 - 1, -(2**31), 3], [60, 0, 0]),
    ([-1, -2, -3], [0, 0, 0]),
]


@pytest.mark.parametrize(("offsets", "sizes"), BAD_OFFSETS)
def test_bad_offsets_are_clamped(path, offsets, sizes):
    problem = Problem.of(sizes, 32, 24, tail=60 - sum(sizes))
    problem.verify(problem.run(ints(offsets)))
    check_gradients(problem, ints(offsets))


def test_clamping_carries_across_many_groups(path):
    between = 298 if HAS_GPU else 10  # more than a kernel reads at once
    problem = Problem.of([0, 25, *[0] * between, 5], 32, 8)
    problem.verify(problem.run(ints([0, 25, *[7] * between, 30])))


@pytest.mark.parametrize(
    ("sizes", "depth", "features", "tail"),
    [
        ([0, 0], 32, 16, 0),
        ([0, 0], 32, 16, 9),
        ([4, 5], 0, 16, 1),
        ([4, 5], 32, 0, 1),
        ([], 32, 16, 5),
    ],
)
def test_empty(path, sizes, depth, features, tail):
    problem = Problem.of(sizes, depth, features, tail=tail)
    problem.check()
    check_gradients(problem)


def test_views_equal_copies(path):
    problem = Problem.of([20, 0, 100], 64, 40)
    wide_a = torch.full((len(problem.a), 88), math.nan, dtype=BF16, device=DEVICE)
    wide_b = torch.full((6, 48, 80), math.nan, dtype=BF16, device=DEVICE)
    a, b = wide_a[:, 8:72].copy_(problem.a), wide_b[::2, 8:, :64].mT.copy_(problem.b)
    offsets = problem.offsets.repeat_interleave(2)[::2]
    assert_same(dualpath.grouped_gemm(a, b, offsets), problem.run())
    shared = problem.b[:1].expand(3, -1, -1)
    assert_same(
        *(dualpath.grouped_gemm(a, x, offsets) for x in (shared, shared.mT.contiguous().mT))
    )


@pytest.mark.parametrize("view", ["column-major a", "misaligned a", "strided b"])
def test_other_layouts_take_triton(pretend, view):
    problem = Problem.of([20, 0, 50], 64, 40)
    if view == "column-major a":
        problem.a = problem.a.T.contiguous().T
    elif view == "misaligned a":
        problem.a = (
            problem.a.new_empty(problem.a.numel() + 1)[1:].view_as(problem.a).copy_(problem.a)
        )
    else:
        problem.b = problem.b.repeat_interleave(2, 2)[..., ::2]
    with dualpath.force("triton"):
        problem.check()
        check_gradients(problem)
    pretend("sm_90")
    assert dualpath.explain("grouped_gemm", problem.a, problem.b, problem.offsets).path == "triton"


@pytest.mark.parametrize(("weights", "dtype"), [("rows", BF16), ("columns", FP16)], ids=str)
def test_gradients(path, weights, dtype):
    problem = Problem.of([130, 0, 1, 64], *((264, 136) if HAS_GPU else (72, 24)), weights, dtype)
    _, db = check_gradients(problem)
    assert db.stride() == problem.b.stride()


@pytest.mark.gpu
def test_gradients_over_many_tiles(kernel_path):
    check_gradients(Problem.of([700, 0, 31, 1, 90] * 8, 1096, 2440))


@pytest.mark.parametrize("fmt", [MXFP8(), NVFP4(), MXFP4(), SQUARES], ids=str)
def test_gradient_through_quantized_weights(path, fmt):
    check_gradients(Problem.of([9, 0, 20], 96, 24, fmt, a_fmt="plain" if fmt == SQUARES else None))


def test_gradient_through_weights_with_two_amaxes_each(path):
    check_gradients(Problem.of([9, 0, 20], 96, 24, NVFP4()).with_amax_runs(2))


def test_weight_gradient_sees_no_other_group(path):
    problem = Problem.of([10, 7, 70], 32, 24)
    dout = torch.randn(90, 24, device=DEVICE).bfloat16()
    problem.b.requires_grad_()
    (clean,) = torch.autograd.grad(problem.run(), problem.b, dout)
    problem.a[10:17] = dout[10:17] = math.nan
    (db,) = torch.autograd.grad(problem.run(), problem.b, dout)
    assert_same(db[::2], clean[::2])


def test_second_derivatives(path):
    problem = Problem.of([5, 0, 9], 16, 24, tail=0)
    # Small integers keep every product exact.
    a, b = (torch.randint_like(x, -1, 2) for x in (problem.a, problem.b))

    def derivatives(product, *leaves):
        first = torch.autograd.grad((product(*leaves) ** 2).sum() / 2, leaves, create_graph=True)
        return torch.autograd.grad(first[0][:, 0].sum() + first[1][:, 0].sum(), leaves)

    def by_group(a, b):
        return torch.cat([a[rows] @ matrix for rows, matrix in zip(problem.spans, b, strict=True)])

    ours = derivatives(
        lambda a, b: dualpath.grouped_gemm(a, b, problem.offsets),
        *(x.clone().requires_grad_() for x in (a, b)),
    )
    exact = derivatives(by_group, *(x.double().requires_grad_() for x in (a, b)))
    assert_same([x.double() for x in ours], list(exact))


def test_agrees_with_torch(path):
    problem = Problem.of([40, 0, 24], tail=0)
    theirs = torch.nn.functional.grouped_mm(problem.a, problem.b, offs=problem.offsets)
    torch.testing.assert_close(problem.run(), theirs)
