"""The three GEMMs of a training step, with both operands quantized."""

import dataclasses

import pytest
import torch

import dualpath
from dualpath import MXFP8, NVFP4, BlockFP8
from dualpath.ops.grouped_gemm.api import quantized_weight_gradient
from tests.support import DEVICE, assert_same, ints, opcheck
from tests.support.gemm import E5M2, SQUARES, Problem, Step, encoded

PASSES = ["forward", "input_gradient", "weight_gradient"]
HADAMARD = NVFP4(columnwise=True, swizzle=True, hadamard=True)
gpu, exhaustive = pytest.mark.gpu, pytest.mark.exhaustive


def check(step, *names):
    for name in names:
        getattr(step, f"check_{name}")()


@pytest.mark.parametrize("name", PASSES)
@pytest.mark.parametrize(
    "sizes", [[33, 0, 1, 130], pytest.param([700, 0, 1, 31, 256] * 8, marks=gpu)], ids=len
)
@pytest.mark.parametrize(
    "fmt",
    [SQUARES, MXFP8(swizzle=True), HADAMARD]
    + [pytest.param(x, marks=exhaustive) for x in (BlockFP8(dtype=E5M2), MXFP8(E5M2), NVFP4())],
    ids=str,
)
def test_groups(path, fmt, sizes, name):
    check(Step.of(fmt, sizes, 160, 96), name)


@pytest.mark.parametrize(
    "fmt",
    [SQUARES, MXFP8(), NVFP4(block_2d=True)]
    + [pytest.param(x, marks=exhaustive) for x in (MXFP8(swizzle=True), NVFP4(swizzle=True))],
    ids=str,
)
def test_stacked_weights(path, fmt):
    check(Step.of(fmt, [9, 20], 64, 128, torch.float16, "stacked"), *PASSES[:2])


@pytest.mark.parametrize("fmt", [MXFP8(swizzle=True), NVFP4()], ids=str)
def test_stacked_weights_whose_scales_share_words(fmt):
    with dualpath.force("triton"):
        Step.of(fmt, [9, 20], 64, 96, layout="stacked").check_input_gradient()


@pytest.mark.parametrize("fmt", [SQUARES, MXFP8(), HADAMARD], ids=str)
def test_one_matrix_and_no_groups(path, fmt):
    check(Step.of(fmt, [160], 64, 96, layout="dense"), *PASSES)


@pytest.mark.parametrize("layout", ["grouped", "dense"])
@pytest.mark.parametrize("fmt", [SQUARES, MXFP8(swizzle=True), NVFP4()], ids=str)
def test_extents_that_nothing_divides(fmt, layout):
    with dualpath.force("triton"):
        check(
            Step.of(fmt, [37] if layout == "dense" else [5, 0, 30], 37, 21, layout=layout), *PASSES
        )


@pytest.mark.parametrize("fmt", [MXFP8(), NVFP4()], ids=str)
def test_more_groups_than_a_kernel_reads_at_once(kernel_path, fmt):
    sizes = [3, *[0] * (300 if DEVICE.type == "cuda" else 8), 17, 2]
    check(Step.of(fmt, sizes, 32, 32), "forward", "weight_gradient")


@pytest.mark.parametrize("fmt", [MXFP8(), NVFP4(swizzle=True)], ids=str)
def test_rows_quantized_without_groups(path, fmt):
    """The bytes are random, and the scales' padding holds NaN."""
    (a, exact_a), (b, exact_b) = encoded(fmt, (33, 96)), encoded(fmt, (3, 40, 96))
    Problem(a, b, [9, 0, 20], exact_a, exact_b.mT, torch.bfloat16).check()


@pytest.mark.parametrize(("sizes", "tail"), [([0, 0], 0), ([0, 0], 5)])
def test_no_rows(path, sizes, tail):
    check(Step.of(NVFP4(), sizes, 32, 32, tail=tail), *PASSES)


@pytest.mark.parametrize("fmt", [BlockFP8(), MXFP8(), NVFP4()], ids=str)
def test_nan_stays_in_its_group(path, fmt):
    fmt, sizes = dataclasses.replace(fmt, columnwise=True), ints([20, 7, 9])
    clean = torch.randn(36, 32, device=DEVICE).bfloat16()
    dirty = clean.clone()
    dirty[20:27] = torch.nan
    with dualpath.force("reference"):
        operands = [dualpath.quantize(x, fmt, group_sizes=sizes) for x in (clean, dirty)]
    assert_same(*(quantized_weight_gradient(x, x)[::2] for x in operands))


def test_the_hadamard_transform_cancels():
    dy, x = torch.randn(2, 600, 32, device=DEVICE).bfloat16()
    left, right = (dualpath.quantize(t, HADAMARD, group_sizes=ints([600])) for t in (dy, x))
    exact = dy.double().T @ x.double()
    # Rounding to NVFP4 costs each operand about 9.5%.
    assert (quantized_weight_gradient(left, right)[0] - exact).norm() < 0.16 * exact.norm()


def quantized(fmt, sizes=(5, 9), rows=14):
    x = torch.ones(rows, 32, dtype=torch.bfloat16, device=DEVICE)
    with dualpath.force("reference"):
        return dualpath.quantize(x, fmt, group_sizes=sizes and ints(list(sizes)))


BOTH = NVFP4(columnwise=True)


@pytest.mark.parametrize(
    ("right", "error", "message"),
    [
        ((HADAMARD,), ValueError, "cancels only if both"),
        ((MXFP8(columnwise=True),), TypeError, "left is NVFP4.* and right is MXFP8"),
        ((NVFP4(),), ValueError, "right has no columnwise data"),
        ((BOTH, None), ValueError, "only one of left and right has group_sizes"),
        ((BOTH, (5, 4, 5)), ValueError, r"right.group_sizes has shape \(3,\)"),
        ((BOTH, (5, 9), 15), ValueError, "right has 15 rows"),
        ((BOTH, (6, 8)), ValueError, r"right.group_sizes\[0\] is 6; that group of left has 5"),
    ],
)
def test_bad_operands_of_the_weight_gradient(right, error, message):
    with dualpath.cross_check(), pytest.raises(error, match=message):
        quantized_weight_gradient(quantized(BOTH), quantized(*right))


def test_bad_operands_of_the_input_gradient():
    a, offsets = quantized(BOTH), ints([5, 14])
    with pytest.raises(ValueError, match="b has hadamard set"):
        dualpath.grouped_gemm(a, quantized(HADAMARD, (32, 32), 64), offsets, columnwise=True)
    b = dataclasses.replace(quantized(BOTH, None, 48), shape=torch.Size((2, 24, 32)))
    with pytest.raises(ValueError, match="spans two matrices"):
        dualpath.grouped_gemm(a, b, offsets, columnwise=True)
    b = quantized(BOTH, (32, 32), 64)
    with dualpath.cross_check(), pytest.raises(ValueError, match=r"a.group_sizes\[0\] is 5; the"):
        dualpath.grouped_gemm(a, b, ints([6, 14]), columnwise=True)


def test_opcheck(kernel_path):
    step = Step.of(SQUARES, [5, 9], 32, 32)
    opcheck("quantized_weight_gradient", kernel_path, step.dy, step.x)
    opcheck("grouped_gemm", kernel_path, step.dy, step.weights, ints([5, 14]), columnwise=True)
