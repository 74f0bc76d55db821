"""Attention under torch.compile, fake tensors and autograd."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import dualpath
from tests.support import DEVICE, HAS_GPU, Batch, assert_same, ints, opcheck

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.parametrize("return_lse", [False, True])
@pytest.mark.parametrize("with_out", [False, True])
def test_opcheck(kernel_path, with_out, return_lse):
    batch = Batch.of([20, 9])
    options = {
        "causal": True,
        "return_lse": return_lse,
        "out": batch.q.clone() if with_out else None,
    }
    opcheck("varlen_attention", kernel_path, *batch.qkv, **batch.prefixes, **options)


def packed(q, k, v, lengths, sinks):
    out, lse = dualpath.varlen_attention(
        q, k, v, **lengths, max_seqlen_q=q.shape[0], window=(9, None), causal=True,
        scale=0.2, softcap=20.0, sinks=sinks, return_lse=True,
    )  # fmt: skip
    return out * 2, lse


def into_buffer(q, k, v, lengths, sinks):
    out = torch.ones_like(q)
    dualpath.varlen_attention(q, k, v, **lengths, out=out)
    return out * 2


def dense(q, k, v, lengths, sinks):
    return dualpath.attention(q[None], k[None], v[None], seqlens_q=lengths["cu_seqlens_q"][1:2]) * 2


@pytest.mark.parametrize("function", [packed, into_buffer, dense])
def test_one_dynamic_graph_serves_every_size(kernel_path, function):
    # Inductor would need a C++ compiler for CPU tensors.
    counter = CompileCounterWithBackend("inductor" if HAS_GPU else "aot_eager")
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=counter)
    sinks, frames = torch.randn(4, device=DEVICE), []
    for lengths in ([20, 9], [5, 30, 7, 1], [3, 3, 11, 2, 2]):
        batch = Batch.of(lengths, rows=(sum(lengths) + 5,) * 2)
        arguments = (*batch.qkv, batch.prefixes, sinks)
        assert_same(compiled(*arguments), function(*arguments))
        frames.append(counter.frame_count)
    assert frames[-1] == frames[0] > 0


def test_forcing_holds_in_and_around_compiled_code():
    q = torch.zeros(1, 4, 1, 20, dtype=torch.float16, device=DEVICE)

    def forced_inside(q):
        with dualpath.force("cute"):
            return dualpath.attention(q, q, q)

    with pytest.raises(dualpath.UnsupportedError, match="forced cute"):
        torch.compile(forced_inside, fullgraph=True, backend="aot_eager")(q)
    compiled = torch.compile(
        lambda q: dualpath.attention(q, q, q), fullgraph=True, backend="aot_eager"
    )
    with dualpath.force("reference"):
        assert_same(compiled(q), q)
    with dualpath.force("cute"), pytest.raises(dualpath.UnsupportedError, match="forced cute"):
        compiled(q)


def test_meta_tensors():
    q = torch.empty(3, 10, 4, 32, dtype=torch.float16, device="meta")
    out, lse = dualpath.attention(q, q, q[..., :8], return_lse=True)
    assert (out.shape, lse.shape, out.is_meta) == ((3, 10, 4, 8), (3, 4, 10), True)


def test_autograd_sees_the_write_to_out_and_no_other(kernel_path):
    batch = Batch.of([9])
    out = torch.zeros_like(batch.q)
    batch.run(out=out)
    assert out._version > 0
    assert [x._version for x in batch.qkv] == [0, 0, 0]


def test_inference_mode_and_autocast(kernel_path):
    batch = Batch.of([9], dtype=torch.float16)
    expected = batch.run()
    with torch.inference_mode(), torch.autocast(DEVICE.type, torch.bfloat16):
        assert_same(batch.run({"seqlens_q": ints([9])}, out=torch.empty_like(batch.q)), expected)
