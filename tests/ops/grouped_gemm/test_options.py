"""grouped_gemm's bias and `out`, and the weights that checkpoints hold."""

import math

import pytest
import torch

import dualpath
from dualpath import MXFP4, NVFP4, BlockFP8
from tests.support import DEVICE, HAS_GPU, assert_same, ints, opcheck
from tests.support.gemm import E5M2, SQUARES, Problem, assert_rounded

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SIZES = [
    [0, 17, 40],
    pytest.param([90, 0, 17, 129], marks=pytest.mark.gpu),
    pytest.param([300, 0, 17, 529], marks=pytest.mark.gpu),
]


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize(
    ("weights", "dtype", "bias_dtype"),
    [("rows", BF16, BF16), ("columns", FP16, FP32), (MXFP4(), BF16, FP32), (SQUARES, FP16, FP16)],
    ids=str,
)
def test_bias(path, sizes, weights, dtype, bias_dtype):
    Problem.of(sizes, 96, 136, weights, dtype).with_bias(bias_dtype).check()


def test_bias_is_added_before_rounding(path):
    a, b = (torch.ones(shape, dtype=BF16, device=DEVICE) for shape in ((1, 264), (1, 264, 8)))
    a[0, 257:] = 0  # BF16 can't hold 257.
    bias = torch.full((1, 8), -256.0, dtype=BF16, device=DEVICE)
    assert dualpath.grouped_gemm(a, b, ints([1]), bias=bias).tolist() == [[1.0] * 8]


def test_bias_may_have_any_strides(path):
    problem = Problem.of([5, 9], 32, 24).with_bias()
    for view in (problem.bias.T.contiguous().T, problem.bias[:1].expand(2, -1)):
        problem.bias = view
        problem.check()


def test_bias_is_all_of_a_product_with_no_depth(path):
    problem = Problem.of([4, 0, 5], 0, 16).with_bias()
    for _ in range(2):
        problem.check()


@pytest.mark.parametrize(("weights", "dtype"), [("rows", BF16), (SQUARES, FP32)], ids=str)
def test_gradient_of_the_bias(path, weights, dtype):
    problem = Problem.of([70, 0, 1], 32, 24, weights).with_bias(dtype)
    problem.bias.requires_grad_()
    out = problem.run()
    dout = torch.randn_like(out)
    dout[71:] = math.nan
    (gradient,) = torch.autograd.grad(out, problem.bias, dout)
    assert gradient.dtype == dtype
    exact = torch.stack([dout[rows].double().sum(0) for rows in problem.spans])
    assert_rounded(gradient.bfloat16(), exact)


def test_out_is_written_and_returned(path):
    problem = Problem.of([5, 0, 9], 32, 24)
    for _ in range(2):
        out = torch.full((17, 24), math.nan, dtype=BF16, device=DEVICE)
        assert problem.run(out=out) is out
        problem.verify(out)


@pytest.mark.parametrize("view", [lambda x: x[:17, 3:27], lambda x: x[:24, :17].T])
def test_a_strided_out_takes_triton(pretend, view):
    problem, whole = Problem.of([5, 0, 9], 32, 24), torch.ones(30, 30, dtype=BF16, device=DEVICE)
    with dualpath.force("triton"):
        problem.verify(problem.run(out=view(whole)).contiguous())
    view(whole).fill_(1)
    assert (whole == 1).all()
    pretend("sm_90")
    given = problem.a, problem.b, problem.offsets
    assert dualpath.explain("grouped_gemm", *given, out=view(whole)).path == "triton"


def test_out_may_be_the_input(path):
    problem = Problem.of([5, 0, 9], 32, 32)
    problem.verify(problem.run(out=problem.a))


def test_opcheck_with_bias(kernel_path):
    problem = Problem.of([5, 9], 32, 16, tail=0).with_bias()
    given = problem.a.requires_grad_(), problem.b, problem.offsets
    opcheck("grouped_gemm", kernel_path, *given, bias=problem.bias.requires_grad_())


def test_bias_and_out_compile():
    def layer(problem, out):
        return problem.run(problem.ends, out=out) * 2

    problem = Problem.of([5, 9], 32, 16, MXFP4()).with_bias()
    problem.ends, out = problem.offsets, torch.empty(17, 16, dtype=BF16, device=DEVICE)
    assert_same(torch.compile(layer, fullgraph=True, backend="aot_eager")(problem, out), 2 * out)
    problem.verify(out)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize(("runs", "swizzle"), [(2, False), (17, True)])
def test_an_amax_for_each_run_of_rows(path, sizes, runs, swizzle):
    Problem.of(sizes, 96, 136, NVFP4(swizzle=swizzle)).with_amax_runs(runs).check()


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize(
    ("weights", "dtype"), [(SQUARES, BF16), (BlockFP8(dtype=E5M2), FP16)], ids=str
)
def test_block_fp8_weights_beside_16_bits(path, sizes, weights, dtype):
    Problem.of(sizes, 304, 136, weights, dtype, a_fmt="plain").check()


def test_mxfp4_with_the_depth_of_gpt_oss(path):
    """Its 90 scales end in the middle of a word, whose padding holds NaN here."""
    Problem.of([3, 9], 2880, 136 if HAS_GPU else 8, MXFP4()).check()


def test_odd_extents_on_triton():
    with dualpath.force("triton"):
        Problem.of([5, 0, 30], 37, 21, MXFP4()).with_bias().check()
