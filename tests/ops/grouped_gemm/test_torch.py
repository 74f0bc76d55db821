"""grouped_gemm's errors, debug mode, and life under torch's tracing."""

import dataclasses

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import dualpath
from dualpath import MXFP4, MXFP8, NVFP4, BlockFP8
from dualpath.cli import main
from tests.support import DEVICE, HAS_GPU, assert_same, ints, opcheck, plant
from tests.support.gemm import SQUARES, Problem, encoded

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def arguments(weights="rows", sizes=(5, 9), **changes):
    problem = Problem.of(sizes, 32, 16, weights, tail=0)
    given = {"a": problem.a, "b": problem.b, "offsets": problem.offsets}
    return given | {name: change(given.get(name)) for name, change in changes.items()}


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16, device=DEVICE)


def replaced(**fields):
    return lambda qt: dataclasses.replace(qt, **{k: f(getattr(qt, k)) for k, f in fields.items()})


@pytest.mark.parametrize(
    ("weights", "changes", "error", "message"),
    [
        ("rows", {"a": lambda a: a.float()}, TypeError, "a has dtype torch.float32"),
        ("rows", {"a": lambda a: a[None]}, ValueError, "two dimensions"),
        ("rows", {"a": lambda a: a.tolist()}, TypeError, "a is a list"),
        ("rows", {"b": lambda b: b.half()}, TypeError, "b has dtype torch.float16.*like a"),
        ("rows", {"b": lambda b: b.mT}, ValueError, r"\(G, K, N\), where K = 32.*pass b.mT"),
        ("rows", {"b": lambda b: b[0]}, ValueError, r"must be \(G, K, N\)"),
        ("rows", {"b": lambda b: b.to("meta")}, ValueError, "b is on meta"),
        ("rows", {"offsets": lambda o: o.long()}, TypeError, "must be torch.int32"),
        ("rows", {"offsets": lambda o: o.tolist()}, TypeError, "offsets is a list"),
        ("rows", {"offsets": lambda o: o[None]}, ValueError, "one dimension"),
        ("rows", {"offsets": lambda _: ints([0, 5, 14])}, ValueError, "no leading 0"),
        ("rows", {"out_dtype": lambda _: torch.float16}, TypeError, "None or torch.bfloat16"),
        (SQUARES, {"out_dtype": lambda _: torch.float32}, TypeError, "out_dtype is torch.float32"),
        (SQUARES, {"a": lambda a: torch.ones(a.shape)}, TypeError, "a has dtype torch.float32"),
        (NVFP4(), {"a": lambda a: encoded(MXFP8(), a.shape)[0]}, TypeError, "a is MXFP8.*both"),
        (MXFP4(), {"a": lambda a: encoded(MXFP4(), a.shape)[0]}, TypeError, "a is MXFP4.*both"),
        ("rows", {"a": lambda a: encoded(MXFP8(), a.shape)[0]}, TypeError, "b is a Tensor"),
        ("rows", {"columnwise": lambda _: True}, ValueError, "a is a plain tensor"),
        (SQUARES, {"columnwise": lambda _: True}, ValueError, "b has no columnwise data"),
        (SQUARES, {"columnwise": lambda _: 1}, TypeError, "True or False"),
        ("rows", {"bias": lambda _: zeros(16)}, ValueError, r"must be \(2, 16\): one row for"),
        ("rows", {"bias": lambda _: zeros(2, 16).double()}, TypeError, "bias has dtype"),
        ("rows", {"out": lambda _: zeros(14, 16).float()}, TypeError, "out has dtype"),
        ("rows", {"out": lambda _: zeros(16, 14)}, ValueError, "that of the result"),
        ("rows", {"out": lambda _: zeros(16).expand(14, 16)}, ValueError, "share memory"),
        ("rows", {"out": lambda _: zeros(14, 16).requires_grad_()}, ValueError, "no gradient"),
        (NVFP4(), {"b": replaced(rowwise_amax=lambda x: x.expand(2, 3))}, ValueError, "equal runs"),
        (SQUARES, {"a": lambda a: encoded(SQUARES, a.shape)[0]}, ValueError, r"be \(1, 128\)"),
        (MXFP8(), {"a": lambda a: a[:, :16]}, ValueError, r"\(G, N, K\).*K = 16"),
        (MXFP8(), {"b": replaced(shape=lambda _: (32, 32))}, ValueError, r"\(G, N, K\)"),
        (MXFP8(), {"b": replaced(rowwise_data=lambda _: None)}, ValueError, "no rowwise data"),
        (MXFP8(), {"b": replaced(rowwise_scales=lambda s: s[:32])}, ValueError, r"be \(128, 4\)"),
        (NVFP4(), {"b": replaced(rowwise_data=lambda d: d.int())}, TypeError, "needs torch.uint8"),
        (NVFP4(), {"b": replaced(rowwise_amax=lambda _: None)}, TypeError, "b.rowwise_amax"),
        (NVFP4(), {"b": replaced(rowwise_amax=lambda x: x.expand(3))}, ValueError, "each group"),
        (NVFP4(), {"b": replaced(group_sizes=lambda _: ints([32]))}, ValueError, "b.group_sizes"),
    ],
)
def test_bad_arguments(weights, changes, error, message):
    with pytest.raises(error, match=message):
        dualpath.grouped_gemm(**arguments(weights, **changes))


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([-1, 14], r"offsets\[0\] is -1; it must not be less than 0"),
        ([9, 5], r"offsets\[1\] is 5; it must not be less than offsets\[0\], which is 9"),
        ([5, 15], r"offsets\[1\] is 15; it must not exceed the 14 rows"),
    ],
)
def test_debug_mode_names_bad_offsets(offsets, message):
    with dualpath.cross_check(), pytest.raises(ValueError, match=message):
        dualpath.grouped_gemm(**arguments(offsets=lambda _: ints(offsets)))


def test_debug_mode_names_unequal_groups_of_weights():
    given = arguments()
    with dualpath.force("reference"):
        given["b"] = dualpath.quantize(
            given["b"].mT.flatten(0, 1), MXFP8(), group_sizes=ints([9, 23])
        )
    with dualpath.cross_check(), pytest.raises(ValueError, match=r"group_sizes\[0\] is 9.*16 rows"):
        dualpath.grouped_gemm(**given)


@pytest.mark.parametrize("weights", ["rows", NVFP4(), SQUARES], ids=str)
def test_fault_is_caught_dumped_and_replayed(kernel_path, monkeypatch, tmp_path, weights):
    monkeypatch.setenv("DUALPATH_DUMP_DIR", str(tmp_path))
    with monkeypatch.context() as planted, dualpath.cross_check():
        plant(planted, kernel_path, lambda outputs: outputs.out[3, 5].add_(0.125))
        with pytest.raises(dualpath.CrossCheckError, match=r"out: 1 of[^[]*\[3, 5\]"):
            dualpath.grouped_gemm(**arguments(weights))
    (dump,) = tmp_path.iterdir()
    assert main(["compare", "--replay", str(dump)]) == 0


def test_overrides_carry_to_the_backward_pass(monkeypatch):
    given = arguments(b=lambda b: b.requires_grad_())
    with dualpath.force("triton"), dualpath.cross_check():
        out = dualpath.grouped_gemm(**given)
    plant(monkeypatch, "triton", lambda outputs: outputs.out.add_(1))
    with pytest.raises(dualpath.CrossCheckError, match="grouped_gemm_weight_gradient"):
        out.sum().backward()


@pytest.mark.parametrize("block_fp8", [False, True])
@pytest.mark.parametrize("kind", ["positive", "cancelling", "outliers", "tiny", "overflowing"])
def test_no_false_alarm(kernel_path, kind, block_fp8):
    depth = 8192 if HAS_GPU else 256
    a, w = torch.randn(40, depth, device=DEVICE), torch.randn(2, 16, depth, device=DEVICE)
    if kind in ("positive", "cancelling"):
        a, w = a.abs(), w.abs()
        w[..., depth // 2 :] *= 1 if kind == "positive" else -1
    elif kind == "outliers":
        a, w = a**5 / 10, w**5 / 100
    else:
        a *= (2e-6 if kind == "tiny" else 6e4) / depth**0.5
    a, b = a.half(), w.half().mT
    if block_fp8:
        with dualpath.force("reference"):
            a, b = dualpath.quantize(a, BlockFP8()), dualpath.quantize(w, BlockFP8())
    with dualpath.cross_check():
        assert not dualpath.grouped_gemm(a, b, ints([11, 40])).isnan().any()


def test_compare_command():
    names = "grouped_gemm", "grouped_gemm_weight_gradient", "quantized_weight_gradient"
    ops = [word for name in names for word in ("--op", name)]
    assert main(["compare", "--cases", "4" if HAS_GPU else "1", "--jobs", "1", *ops]) == 0


@pytest.mark.parametrize(
    ("name", "expected"),
    [("sm_90", "cute"), ("sm_120", "cute"), ("sm_100", "cute"), ("gfx942", "triton")],
)
def test_explain(pretend, name, expected):
    pretend(name)
    assert dualpath.explain(dualpath.grouped_gemm, **arguments(NVFP4())).path == expected


@pytest.mark.parametrize(
    ("weights", "depth", "features", "reason"),
    [
        ("rows", 32, 20, "20 columns; it needs a multiple of 8"),
        ("rows", 36, 16, "a has a stride of 72 bytes"),
        (NVFP4(), 48, 16, "b has a stride of 24 bytes"),
    ],
    ids=str,
)
def test_hopper_kernel_says_what_it_cannot_take(pretend, weights, depth, features, reason):
    problem = Problem.of([5, 9], depth, features, weights)
    pretend("sm_90")
    with dualpath.force("cute"), pytest.raises(dualpath.UnsupportedError, match=reason):
        problem.run()


@pytest.mark.parametrize(
    "weights", ["columns", pytest.param(NVFP4(), marks=pytest.mark.gpu), SQUARES], ids=str
)
def test_opcheck(kernel_path, weights):
    given = arguments(weights)
    for operand in filter(torch.is_tensor, (given["a"], given["b"])):
        operand.requires_grad_()
    opcheck("grouped_gemm", kernel_path, **given)


def test_opcheck_of_the_weight_gradient(kernel_path):
    left, right = (arguments()["a"].requires_grad_() for _ in range(2))
    opcheck("grouped_gemm_weight_gradient", kernel_path, left, right, ints([5, 14]))


@pytest.mark.parametrize(
    "weights",
    ["rows", *(pytest.param(x, marks=pytest.mark.gpu) for x in (NVFP4(), SQUARES))],
    ids=str,
)
def test_one_dynamic_graph_serves_every_size(kernel_path, weights):
    def layer(a, b, offsets):
        if isinstance(weights, BlockFP8):
            a = dualpath.quantize(a, BlockFP8())
        return dualpath.grouped_gemm(a, b, offsets) * 2

    # Inductor would need a C++ compiler for CPU tensors.
    counter = CompileCounterWithBackend("inductor" if HAS_GPU else "aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    counts = set()
    for sizes in ([5, 9], [20, 0], [30, 41]):
        a, given = arguments(sizes=sizes)["a"], arguments(weights, sizes)
        leaves = [x.requires_grad_() for x in (a, given["b"]) if isinstance(x, torch.Tensor)]
        results = [f(a, given["b"], given["offsets"]) for f in (compiled, layer)]
        assert_same(*results)
        if not isinstance(weights, BlockFP8):
            assert_same(*(torch.autograd.grad(result.sum(), leaves) for result in results))
        counts.add(counter.frame_count)
    assert len(counts) == 1


def test_meta_tensors():
    out = dualpath.grouped_gemm(**{name: x.to("meta") for name, x in arguments().items()})
    assert (out.shape, out.is_meta) == ((14, 16), True)
