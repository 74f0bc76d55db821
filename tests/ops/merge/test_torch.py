"""merge_attention behind the dispatcher, and under torch's tracing."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import dualpath
from dualpath.cli import main
from dualpath.verify import dumps
from tests.support import DEVICE, HAS_GPU, assert_same, opcheck, plant

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def leaves(count=2, tokens=9, dtype=torch.bfloat16):
    outs = [torch.randn(tokens, 3, 16, device=DEVICE).to(dtype) for _ in range(count)]
    lses = [torch.randn(3, tokens, device=DEVICE) for _ in range(count)]
    return [x.requires_grad_() for x in outs], [x.requires_grad_() for x in lses]


def test_opcheck(kernel_path):
    outs, lses = leaves()
    plain = [[x.detach() for x in group] for group in (outs, lses)]
    upstream = [torch.randn_like(group[0]) for group in plain]
    opcheck("merge_attention", kernel_path, outs, lses)
    opcheck("merge_attention_backward", kernel_path, *upstream, *plain)


@pytest.mark.parametrize("stacked", [False, True])
def test_one_dynamic_graph_serves_every_size(kernel_path, stacked):
    def merge(outs, lses):
        out, lse = dualpath.merge_attention(outs, lses)
        return out * 2, lse * 2

    # Inductor would need a C++ compiler for CPU tensors.
    counter = CompileCounterWithBackend("inductor" if HAS_GPU else "aot_eager")
    compiled = torch.compile(merge, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (9, 20, 31):
        given = leaves(tokens=tokens)
        inputs = [*given[0], *given[1]]
        if stacked:
            inputs = given = [torch.stack(group).detach().requires_grad_() for group in given]
        results = compiled(*given), merge(*given)
        upstream = [torch.randn_like(x) for x in results[0]]
        assert_same(*((*r, *torch.autograd.grad(r, inputs, upstream)) for r in results))
    assert counter.frame_count == 1


def test_meta_tensors():
    outs, lses = torch.empty(3, 2, 9, 4, 8, device="meta"), torch.empty(3, 2, 4, 9, device="meta")
    out, lse = dualpath.merge_attention(outs, lses)
    assert (out.shape, lse.shape, out.is_meta) == ((2, 9, 4, 8), (2, 4, 9), True)


def test_second_derivative_is_refused():
    outs, lses = leaves()
    loss = dualpath.merge_attention(outs, lses)[0].sum()
    (gradient,) = torch.autograd.grad(loss, lses[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize(
    ("name", "expected"), [("sm_90", "cute"), ("sm_80", "cute"), ("gfx942", "triton")]
)
def test_explain(pretend, name, expected):
    pretend(name)
    explanation = dualpath.explain(dualpath.merge_attention, *leaves())
    assert explanation.path == expected
    assert ("it is for sm_80 to sm_12x" in str(explanation)) == (expected == "triton")


def test_forcing_carries_to_the_backward_pass(monkeypatch):
    outs, lses = leaves()
    with dualpath.force("triton"):
        out, _ = dualpath.merge_attention(outs, lses)
    plant(monkeypatch, "triton", lambda outputs: outputs.dlses.fill_(7))
    out.sum().backward()
    assert (lses[0].grad == 7).all()


@pytest.mark.parametrize("output", ["out", "lse", "douts", "dlses"])
def test_fault_is_caught_dumped_and_replayed(kernel_path, monkeypatch, tmp_path, output):
    def damage(outputs):
        if output in outputs._fields:
            getattr(outputs, output).view(-1)[5] += 0.01

    monkeypatch.setenv("DUALPATH_DUMP_DIR", str(tmp_path))
    outs, lses = leaves(dtype=torch.float32)
    with monkeypatch.context() as planted:
        plant(planted, kernel_path, damage)
        with pytest.raises(dualpath.CrossCheckError, match=f"\n{output}: 1 of"):
            with dualpath.cross_check():
                out, _ = dualpath.merge_attention([x * 1 for x in outs], lses)
            out.sum().backward()
    (dump,) = tmp_path.iterdir()
    assert_same(dumps.load(dump, DEVICE)[1]["outs"], outs)
    assert main(["compare", "--replay", str(dump)]) == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", ["cancelling", "far apart", "huge lses", "tiny", "infinite"])
def test_no_false_alarm(kernel_path, kind, dtype):
    outs, lses = (torch.stack(group).detach() for group in leaves(10, dtype=dtype))
    if kind == "cancelling":
        outs[1::2], lses[1::2] = -outs[::2], lses[::2]
    elif kind == "infinite":
        outs[0, ..., 0], lses[0, 0] = torch.inf, -200
    outs *= 1e-6 if kind == "tiny" else 1
    lses = lses * (60 if kind == "far apart" else 1) + (1e5 if kind == "huge lses" else 0)
    with dualpath.cross_check():
        merged = dualpath.merge_attention(outs.requires_grad_(), lses.requires_grad_())
    torch.autograd.backward(merged, [torch.randn_like(x) for x in merged])
    assert outs.grad.isfinite().all()


def test_compare_command():
    ops = ["--op", "merge_attention", "--op", "merge_attention_backward"]
    assert main(["compare", "--cases", "4", "--jobs", "1", *ops]) == 0
