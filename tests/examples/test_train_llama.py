"""The Llama example learns by attending, and every mode follows the same loss curve."""

import functools
import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from benchmarks import training
from examples import train_llama
from examples.train_llama import NO_TARGET, TINY, Trainer, make_batches
from tests.support import DEVICE, HAS_GPU, assert_same

# Runs differ by BF16 rounding. On a GPU, so do two runs of the same code.
SAME_CURVE = {"atol": 0.02, "rtol": 0}


def curve(step, batches):
    return torch.stack([step(batch) for batch in batches])


def masked_attention(q, k, v, cu_seqlens, longest):
    sequence = torch.bucketize(torch.arange(len(q), device=DEVICE), cu_seqlens, right=True)
    seen = (sequence[:, None] == sequence).tril()
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
    return out[0].transpose(0, 1)


@pytest.fixture(scope="module")
def batches():
    return make_batches(TINY, 8, DEVICE)


@pytest.fixture(scope="module")
def eager_curve(batches):
    return curve(Trainer(TINY, DEVICE).step, batches)


def test_lengths_change_and_shapes_do_not(batches):
    assert len({tuple(x.shape for x in batch) for batch in batches}) == 1
    assert len({int(batch.cu_seqlens.diff().count_nonzero()) for batch in batches}) > 1
    for tokens, targets, positions, cu_seqlens in batches:
        assert cu_seqlens.unique().tolist() == [*(positions == 0).nonzero()[:, 0], TINY.tokens]
        assert_same(targets, tokens.masked_fill(positions == 0, NO_TARGET).roll(-1))


def test_it_learns_what_only_attention_can():
    def blind(q, *_):
        return q * 0

    batches = make_batches(TINY, 60, DEVICE)
    seeing, unseeing = (
        curve(trainer.step, batches)[-10:].mean()
        for trainer in (Trainer(TINY, DEVICE), Trainer(TINY, DEVICE, blind))
    )
    assert math.log(TINY.topic_words) < seeing < unseeing - 0.2


def test_masked_attention_gives_the_same_curve(batches, eager_curve):
    masked = curve(Trainer(TINY, DEVICE, masked_attention).step, batches)
    torch.testing.assert_close(masked, eager_curve, **SAME_CURVE)


def test_warming_up_leaves_no_trace():
    cpu = torch.device("cpu")  # where a run repeats bit for bit
    batches, fresh, warm = make_batches(TINY, 4, cpu), Trainer(TINY, cpu), Trainer(TINY, cpu)
    warm.warm_up(batches[-1])
    assert_same(curve(warm.step, batches), curve(fresh.step, batches))


def test_one_compiled_graph_serves_every_step(monkeypatch, batches, eager_curve):
    torch._dynamo.reset()
    # Inductor would need a C++ compiler for CPU tensors.
    counter = CompileCounterWithBackend("inductor" if HAS_GPU else "aot_eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    compiled = curve(Trainer(TINY, DEVICE, compiled=True).step, batches)
    torch.testing.assert_close(compiled, eager_curve, **SAME_CURVE)
    assert counter.frame_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("attention", training.ATTENTIONS)
def test_one_cuda_graph_serves_every_step(batches, eager_curve, attention):
    result = training.measure(TINY, batches, "graph", attention)
    torch.testing.assert_close(result["losses"], eager_curve.tolist(), **SAME_CURVE)
    assert result["median_step_ms"] > 0 and result["peak_bytes"] > 0


def test_command(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("sys.argv", ["train_llama.py", "--steps", "2"])
    train_llama.main()
    assert "step   2:" in capsys.readouterr().out
    monkeypatch.setattr("sys.argv", ["train_llama.py", "--mode", "graph"])
    with pytest.raises(SystemExit):
        train_llama.main()
    assert "needs a GPU" in capsys.readouterr().err
