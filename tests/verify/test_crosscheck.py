"""Debug mode catches planted faults, and raises no false alarm."""

import dataclasses
import math
import re

import pytest
import torch

import dualpath
from dualpath.runtime import registry
from dualpath.verify import dumps
from dualpath.verify.draw import Draw
from tests.support import DEVICE, DTYPES, HAS_GPU, Batch, assert_same, ints, plant, replace_kernels
from tests.support.quantize import assert_same_bits


def nudge(outputs):
    outputs.out[..., 3, 1, 5] += 0.05


FAULTS = {
    "one element": (nudge, r"out: 1 of 120 rows differ.*\n  out\[3, 1, 5\]"),
    "3% too large": (lambda outputs: outputs.out.mul_(1.03), "out: 116 of 120"),
    "NaN": (lambda outputs: outputs.out[0].fill_(math.nan), "out: 4 of"),
    "padding not cleared": (lambda outputs: outputs.out[29].fill_(1e-3), r"out\[29, "),
    "LSE": (lambda outputs: outputs.lse[2, 7].add_(1e-3), r"lse: 1 of 120.*\n  lse\[2, 7\]"),
    "LSE of padding": (lambda outputs: outputs.lse[:, 29].zero_(), "lse: 4 of 120"),
}


@pytest.fixture
def batch():
    return Batch.of([20, 9], rows=(30, 30))


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_fault_is_caught(kernel_path, monkeypatch, batch, fault):
    damage, place = FAULTS[fault]
    plant(monkeypatch, kernel_path, damage)
    batch.run()
    with dualpath.cross_check(), pytest.raises(dualpath.CrossCheckError, match=place) as caught:
        batch.run()
    assert re.match(
        rf"varlen_attention on \w+: {kernel_path}_attention\w* and \w+ disagree", str(caught.value)
    )
    assert "q: bfloat16[30, 4, 64]" in str(caught.value)


@pytest.mark.parametrize(
    ("wrong", "right"), [("cute", "triton_attention"), ("triton", "cute_attention_sm90")]
)
def test_report_says_whom_the_reference_agrees_with(pretend, monkeypatch, batch, wrong, right):
    pretend("sm_90")
    op = registry.find("varlen_attention")
    replace_kernels(
        monkeypatch, op, [dataclasses.replace(k, run=op.reference.run) for k in op.kernels]
    )
    plant(monkeypatch, wrong, nudge)
    monkeypatch.setenv("DUALPATH_DEBUG", "1")
    with pytest.raises(dualpath.CrossCheckError, match=f"The reference agrees with {right}\\."):
        batch.run()
    with dualpath.cross_check(False):
        batch.run()


def test_write_to_a_row_that_out_should_keep_is_caught(kernel_path, monkeypatch, batch):
    plant(monkeypatch, kernel_path, lambda outputs: outputs.out[29].zero_())
    with dualpath.cross_check(), pytest.raises(dualpath.CrossCheckError, match=r"out\[29, "):
        batch.run(out=torch.ones_like(batch.q))


def test_result_is_the_chosen_paths(kernel_path, batch):
    expected = batch.run(out=torch.ones_like(batch.q))
    with dualpath.cross_check():
        assert_same(batch.run(out=torch.ones_like(batch.q)), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "kind", ["cancelling", "huge logits", "huge values", "tiny values", "capped"]
)
def test_no_false_alarm(kernel_path, kind, dtype):
    batch = Batch.of([40], [300], dtype=dtype)
    if kind == "cancelling":
        batch.k[1::2], batch.v[1::2] = batch.k[::2] + 0.01, -batch.v[::2]
    batch.q *= 200 if kind in ("huge logits", "capped") else 1
    batch.v *= {"huge values": 1e4, "tiny values": 1e-6}.get(kind, 1)
    with dualpath.cross_check():
        out, _ = batch.run(softcap=50.0 if kind == "capped" else None)
    assert out.isfinite().all()


@pytest.mark.parametrize("name", registry.OPS)
def test_samples_pass(name):
    op = registry.find(name)
    for seed in range(4 if HAS_GPU else 2):
        arguments = op.checks.sample(Draw(seed, DEVICE))
        with dualpath.cross_check(), dualpath.force("triton" if HAS_GPU else "auto"):
            checked = op.function(**arguments)
            with dualpath.cross_check(False):
                assert_same_bits(checked, op.function(**arguments))


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ({"cu_seqlens_q": [0, 9, 4]}, r"cu_seqlens_q\[2\] is 4, after 9"),
        (
            {"seqlens_q": [3], "cu_seqlens_k": [10, 41]},
            r"cu_seqlens_k\[1\] is 41, which is row 31; k has 30",
        ),
        ({"seqlens_q": [3, 3], "seqlens_k": [3, -1]}, r"seqlens_k\[1\] is -1"),
        ({"seqlens_q": [20, 11]}, r"seqlens_q\[1\] is 11, which brings the total to 31"),
        ({"cu_seqlens_q": [0, 5], "seqlens_q": [6]}, r"seqlens_q\[0\] is 6; its slot in q has 5"),
    ],
)
def test_bad_value_is_named(batch, lengths, message):
    with dualpath.cross_check(), pytest.raises(ValueError, match=message):
        batch.run({name: ints(values) for name, values in lengths.items()})


def test_dump_keeps_values_and_layout(kernel_path, monkeypatch, tmp_path, batch):
    plant(monkeypatch, kernel_path, nudge)
    monkeypatch.setenv("DUALPATH_DUMP_DIR", str(tmp_path / "new"))
    batch.k = torch.cat([batch.v, batch.k], 1)[:, 2:]
    for _ in range(2):
        with dualpath.cross_check(), pytest.raises(dualpath.CrossCheckError, match="--replay"):
            batch.run(causal=True)
    first, _second = (tmp_path / "new").iterdir()
    name, arguments = dumps.load(first, DEVICE)
    assert (name, arguments["causal"]) == ("varlen_attention", True)
    assert (arguments["k"].stride(), arguments["k"].storage_offset()) == (batch.k.stride(), 128)
    assert_same(arguments["k"][:29], batch.k[:29])


def test_mismatch_is_reported_even_if_the_dump_fails(kernel_path, monkeypatch, tmp_path, batch):
    plant(monkeypatch, kernel_path, nudge)
    (tmp_path / "file").touch()
    monkeypatch.setenv("DUALPATH_DUMP_DIR", str(tmp_path / "file"))
    with (
        dualpath.cross_check(),
        pytest.raises(dualpath.CrossCheckError, match="could not be saved"),
    ):
        batch.run()
