"""Debug mode sees a small error in one row at any length, and is quiet on hard inputs."""

import math

import pytest
import torch

import dualpath
from dualpath import dispatch
from dualpath.ops.attention import rounding, row_blocks
from dualpath.runtime import architectures, registry
from dualpath.verify import crosscheck
from dualpath.verify.comparison import failures
from tests.support import DEVICE, DTYPES, HAS_GPU, Batch, on_gpu, rounding_kernel
from tests.support.serving import UNSCALED, cast_to_fp8

FORWARD, BACKWARD = (registry.find(x) for x in ("varlen_attention", "varlen_attention_backward"))
LENGTHS = [1, 2, 7, 300, 4096, on_gpu(32_768), 131_072]


@pytest.fixture
def quick_kernels(monkeypatch, kernel_path):
    rounding_kernel.stand_in_for_triton(monkeypatch)


def two_results(op, call, path):
    """The result on `path`, and the one that debug mode compares it with."""
    arch = architectures.of(DEVICE)
    able = [k for k in op.kernels if not dispatch.objections(k, arch, call)]
    kernels = [next(k for k in able if (k.path == path) == own) for own in (True, False)]
    return [crosscheck.result_of(op, arch, call, kernel) for kernel in kernels]


def assert_sees(op, call, results, name, share):
    """Every row is given an error of that share of its norm, along itself and then at random."""
    first, second = results
    assert not failures(op.checks.differences(call, first, second))
    right = getattr(first.outputs, name)
    size = right.float().norm(dim=-1, keepdim=True)
    noise = torch.nn.functional.normalize(torch.randn_like(right, dtype=torch.float32), dim=-1)
    for error in (share * right.float(), share * size * noise):
        outputs = first.outputs._replace(**{name: (right + error).to(right.dtype)})
        (found,) = failures(op.checks.differences(call, first._replace(outputs=outputs), second))
        # By chance, the terms of a few rows cancel, and those are ill-conditioned.
        assert found.output == name and found.count_over >= 0.9 * found.total


@pytest.mark.parametrize("keys", LENGTHS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_two_percent_of_an_output_row_is_caught(quick_kernels, kernel_path, dtype, keys):
    batch = Batch.of([8], [keys], heads=(4, 1), dims=(128, 128), dtype=dtype)
    call = dispatch.prepare(FORWARD, *batch.qkv, **batch.prefixes, return_lse=True)
    assert_sees(FORWARD, call, two_results(FORWARD, call, kernel_path), "out", 0.02)


def test_two_percent_is_caught_with_key_ranges_alibi_and_dropout(quick_kernels, kernel_path):
    batch = Batch.of([200, 100], heads=(4, 1), dims=(128, 128))
    starts = torch.randint(20, (300,), device=DEVICE)
    options = batch.prefixes | {
        "key_ranges": torch.stack([starts, 40 * starts + 50], 1),
        "alibi_slopes": torch.rand(4, device=DEVICE) / 64,
        "dropout": 0.3,
        "rng_state": torch.arange(2, device=DEVICE),
    }
    call = dispatch.prepare(FORWARD, *batch.qkv, **options, return_lse=True)
    results = two_results(FORWARD, call, kernel_path)
    assert_sees(FORWARD, call, results, "out", 0.02)
    out, lse, _ = results[0].outputs
    call = dispatch.prepare(BACKWARD, batch.upstream()[0], *batch.qkv, out, lse, **options)
    results = two_results(BACKWARD, call, kernel_path)
    for name in ("dq", "dk", "dv"):
        assert_sees(BACKWARD, call, results, name, 0.02)


@pytest.mark.parametrize("keys", LENGTHS)
def test_fifteen_percent_of_an_fp8_row_is_caught(quick_kernels, kernel_path, keys):
    batch = cast_to_fp8(Batch.of([8], [keys], heads=(4, 1), dims=(128, 128)))
    call = dispatch.prepare(FORWARD, *batch.qkv, **batch.prefixes, **UNSCALED)
    first, second = two_results(FORWARD, call, kernel_path)
    assert_sees(
        FORWARD, call, (first if HAS_GPU else first._replace(path="cute"), second), "out", 0.15
    )


@pytest.mark.parametrize(
    ("queries", "keys"),
    [(16, 7), (300, 300), (8, 4096), (4096, 8), on_gpu(8, 131_072), on_gpu(131_072, 8)],
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_two_percent_of_a_gradient_row_is_caught(quick_kernels, kernel_path, dtype, queries, keys):
    batch = Batch.of([queries], [keys], heads=(4, 1), dims=(128, 128), dtype=dtype)
    # As a loss scaler would, this keeps the gradients of FP16 out of its subnormal range.
    (out, lse), dout = batch.run(), batch.upstream()[0] * (64 if keys > queries else 1)
    call = dispatch.prepare(BACKWARD, dout, *batch.qkv, out, lse, **batch.prefixes)
    results = two_results(BACKWARD, call, kernel_path)
    for name in ("dq", "dk", "dv"):
        assert_sees(BACKWARD, call, results, name, 0.02)


def hard(kind, dtype, queries, keys):
    batch = Batch.of([queries, 3], [keys, 5], heads=(4, 1), dims=(128, 128), dtype=dtype)
    q, k, v = (x[:count] for x, count in zip(batch.qkv, (queries, keys, keys), strict=True))
    dout, half = batch.upstream()[0], keys // 2
    if kind == "outlier channels":
        q[..., :2], k[..., 0], k[..., 1] = 100, 100, -100
    elif kind == "keys with a large mean":
        k += 30 * torch.randn_like(k[0])
    elif kind == "sink":
        q[..., 0], k[..., 0], k[0, :, 0], v[0] = 8, 0, 16, 0
    elif kind == "repeated keys":
        k.copy_(k[torch.arange(keys) % 3])
        v.copy_(v[torch.arange(keys) % 3])
    elif kind == "two clusters that cancel":
        k[:half], k[half:], v[:half], v[half:] = k[0].clone(), k[0] * 1.01, v[0].clone(), -v[0]
    elif kind == "interleaved clusters that cancel":
        k[::2], k[1::2], v[::2], v[1::2] = k[0].clone(), k[0] * 1.01, v[0].clone(), -v[0]
    elif kind == "cancelling pairs":
        k[1::2], v[1::2] = k[::2] + 0.01, -v[::2]
    elif kind == "values along one direction":
        v.copy_(v[..., :1] * v[0])
    elif kind == "equal values":
        v.copy_(v[0].clone())
    elif kind == "gradients that cancel":
        q.copy_(q[0].clone())
        dout[: queries // 2], dout[queries // 2 :] = dout[0].clone(), -dout[0]
    elif kind == "large logits":
        q *= 200
    elif kind == "tiny values":
        v *= 1e-6
    elif kind in ("loss scaling", "tiny gradients"):
        dout *= 16384 if kind == "loss scaling" else 1e-6
    else:
        assert kind == "overflowed gradients"
        dout[1, 0, 3] = math.inf
    return batch, dout


HARD = [
    *("outlier channels", "keys with a large mean", "sink", "repeated keys"),
    *("two clusters that cancel", "interleaved clusters that cancel", "cancelling pairs"),
    *("values along one direction", "equal values", "large logits", "tiny values"),
]
HARD_BACKWARD = ["gradients that cancel", "loss scaling", "tiny gradients", "overflowed gradients"]
SHAPES = [(60, 2000), (2000, 60), on_gpu(2, 131_072), on_gpu(3000, 3000)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", HARD + HARD_BACKWARD)
@pytest.mark.parametrize(("queries", "keys"), SHAPES)
def test_no_false_alarm(quick_kernels, kind, dtype, queries, keys):
    batch, dout = hard(kind, dtype, queries, keys)
    with dualpath.cross_check():
        gradients = batch.gradients((dout, None), causal=queries == keys)
    overflows = kind == "overflowed gradients" or (kind, dtype) == ("loss scaling", torch.float16)
    assert overflows or all(x.isfinite().all() for x in gradients)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", HARD)
@pytest.mark.parametrize(("queries", "keys"), SHAPES)
def test_no_false_alarm_in_fp8(kernel_path, kind, queries, keys):
    batch = hard(kind, torch.bfloat16, queries, keys)[0]
    batch.q.clamp_(-448, 448)
    with dualpath.cross_check():
        assert cast_to_fp8(batch).run(**UNSCALED)[0].isfinite().all()


def test_only_the_ill_conditioned_rows_get_a_wide_tolerance(quick_kernels, kernel_path):
    batch = hard("two clusters that cancel", torch.bfloat16, 8, 2000)[0]
    call = dispatch.prepare(FORWARD, *batch.qkv, **batch.prefixes)
    first, second = two_results(FORWARD, call, kernel_path)
    # Against these rows' own size, the error is large. In the other sequence's rows, it is small.
    first.outputs.out.add_(batch.v[0] * 2**-10)[8:] *= 1.02
    (found,) = failures(FORWARD.checks.differences(call, first, second))
    assert found.count_over == 3 * 4 and all(place[0] >= 8 for place, _, _ in found.worst)


def test_a_lost_fp8_tail_is_caught():
    batch = Batch.of([2], [32_768], heads=(1, 1), dims=(128, 128))
    batch.q[..., 0], batch.k[..., 0], batch.k[0, :, 0] = 8, 0, 20
    batch.v.add_(1)[0] = 0
    call = dispatch.prepare(FORWARD, *cast_to_fp8(batch).qkv, **batch.prefixes, **UNSCALED)
    truth = crosscheck.result_of(FORWARD, architectures.of(DEVICE), call, FORWARD.reference)
    lossy = FORWARD.allocate(call)
    rounding_kernel.forward(None, call, lossy)
    result = truth._replace(path="cute", outputs=lossy)
    assert failures(FORWARD.checks.differences(call, result, truth))


def test_an_ordinary_step_has_few_rows_worked_out(quick_kernels, monkeypatch):
    """This is what keeps debug mode's cost a small multiple of the step's."""
    scores, logits = [], rounding._logits
    monkeypatch.setattr(
        rounding, "_logits", lambda *x: scores.append(x[1].visible.numel()) or logits(*x)
    )
    lengths = [600, 300, *[40] * 20]
    batch = Batch.of(lengths, heads=(4, 1), dims=(128, 128))
    with dualpath.cross_check():
        batch.gradients(batch.upstream(), causal=True)
    assert len(scores) <= 3 and sum(scores) <= sum(n * n for n in lengths) / 10


def test_a_sequence_without_keys_or_queries_can_be_examined():
    batch = Batch.of([3, 4, 0], [0, 9, 5])
    call = dispatch.prepare(FORWARD, *batch.qkv, **batch.prefixes)
    for by_keys, rows in ((False, 7), (True, 14)):
        chosen = torch.ones(rows, dtype=torch.bool, device=DEVICE)
        (block,) = row_blocks.blocks(call, chosen, by_keys)
        assert (block.q_rows.tolist(), block.k_rows.tolist()) == ([3, 4, 5, 6], [*range(9)])
