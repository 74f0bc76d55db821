"""The provider for torch.nn.attention.

torch's flash ops have no CPU kernel. Without a GPU the same overrides go on the CPU dispatch key,
so torch's own schemas, autograd formulas and meta kernels still surround them.
"""

import contextlib
import math
import warnings

import pytest
import torch
from torch.nn import attention as torch_attention
from torch.nn.attention.varlen import AuxRequest, varlen_attn

import dualpath
from dualpath import dispatch
from dualpath.integrations import _aten_cudnn, _aten_flash
from dualpath.integrations import torch_attention as provider
from dualpath.ops import rng
from tests.support import DEVICE, HAS_GPU, Batch, assert_same, capture, ints, prefix

aten = torch.ops.aten
KEY = DEVICE.type.upper()
OPS = [f"aten::{x}" for x in _aten_flash.ADAPTERS | _aten_cudnn.ADAPTERS if hasattr(aten, x)]


@contextlib.contextmanager
def activated():
    with pytest.MonkeyPatch.context() as patch:
        if not HAS_GPU:
            patch.setattr(provider._Overrides.__init__, "__defaults__", ("CPU",))
        provider.activate()
    try:
        yield
    finally:
        torch_attention.restore_flash_attention_impl()


@pytest.fixture
def active():
    with activated():
        yield


@pytest.fixture
def ran():
    """The names of the dualpath ops that have run."""
    names = []
    with dispatch.watching(lambda op, _: names.append(op.name)):
        yield names


def leaves(*shapes, dtype=torch.bfloat16):
    return [torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=True) for shape in shapes]


def with_gradients(out, inputs):
    dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return out, *torch.autograd.grad(out, inputs, dout)


def assert_near(ours, theirs):
    """Two kernels, or two orders of atomic adds, each round a few times to BF16."""
    for x, y in zip(ours, theirs, strict=True):
        assert x.shape == y.shape
        assert (x.float() - y.float()).norm() <= 2**-7 * y.float().norm()


def flash_sdpa(q, k, v, **options):
    if not HAS_GPU:
        return aten._scaled_dot_product_flash_attention(q, k, v, **options)[0]
    with torch_attention.sdpa_kernel(torch_attention.SDPBackend.FLASH_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)


def test_import_lists_the_provider_and_activates_nothing():
    assert "dualpath" in torch_attention.list_flash_attention_impls()
    assert torch_attention.current_flash_attention_impl() is None


def test_activation_is_quiet_repeatable_and_undone():
    def tables():
        return [torch._C._dispatch_dump(op) for op in OPS]

    before = tables()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        provider.activate()
        provider.activate()
    during, name = tables(), torch_attention.current_flash_attention_impl()
    torch_attention.restore_flash_attention_impl()
    assert name == "dualpath"
    assert all(new != old for new, old in zip(during, before, strict=True))
    assert tables() == before


@pytest.mark.parametrize(
    ("window_size", "window"),
    [((-1, -1), (None, None)), ((-1, 0), (None, 0)), ((5, 0), (5, 0)), ((3, 2), (3, 2))],
)
def test_varlen_attn(active, ran, window_size, window):
    qkv = leaves((40, 2, 64), (45, 2, 64), (45, 2, 64))
    cu_q, cu_k = prefix([7, 20, 0, 13]), prefix([30, 11, 4, 0])
    out, lse = varlen_attn(
        *qkv, cu_q, cu_k, 20, 30, scale=0.2, window_size=window_size, return_aux=AuxRequest(True)
    )
    ours = with_gradients(out, qkv)
    assert ran == ["varlen_attention", "varlen_attention_backward"]
    out, native_lse = dualpath.varlen_attention(
        *qkv, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, scale=0.2, window=window, return_lse=True
    )
    assert_near(ours, with_gradients(out, qkv))
    assert_same(lse, native_lse.where(native_lse != -math.inf, math.inf))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("token_major", [False, True])
def test_flash_sdpa(active, ran, causal, token_major):
    qkv = leaves((2, 4, 33, 64), (2, 2, 33, 64), (2, 2, 33, 64))
    if token_major:
        qkv = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv]
    ours = with_gradients(flash_sdpa(*qkv, is_causal=causal, scale=0.2), qkv)
    assert ran == ["attention", "attention_backward"]
    plain = torch.nn.functional.scaled_dot_product_attention(
        *(x.double() for x in qkv), is_causal=causal, scale=0.2, enable_gqa=True
    )
    assert_near(ours, with_gradients(plain.bfloat16(), qkv))


@pytest.mark.parametrize("head_major", [False, True])
def test_the_aten_op_with_used_keys_and_spare_rows(active, head_major):
    batch = Batch.at([(0, 3), (3, 4)], [(0, 6), (10, 5)], rows=(9, 20))
    if head_major:
        batch.q = batch.q.transpose(0, 1).contiguous().transpose(0, 1)
    cu = prefix([3, 4]), prefix([10, 10])
    result = aten._flash_attention_forward(
        *batch.qkv, *cu, 4, 10, 0.0, True, False, seqused_k=ints([6, 5])
    )
    out, lse = result[:2]
    batch.verify((out, lse.where(lse != math.inf, -math.inf)), causal=True)


def test_varlen_attn_out(active, ran):
    if not hasattr(torch_attention.varlen, "varlen_attn_out"):
        pytest.skip("this torch has no varlen_attn_out")
    batch = Batch.of([5, 9])
    out, cu = torch.empty_like(batch.q), prefix([5, 9])
    _, lse = torch_attention.varlen.varlen_attn_out(
        out, *batch.qkv, cu, cu, 9, 9, enable_gqa=True, num_splits=1, return_aux=AuxRequest(True)
    )
    assert ran == ["varlen_attention"]
    batch.verify((out, lse))


def test_sdpa_with_dropout(active, ran):
    qkv = leaves(*[(2, 2, 33, 64)] * 3)
    torch.manual_seed(2)
    ours = with_gradients(flash_sdpa(*qkv, dropout_p=0.3), qkv)
    assert ran == ["attention", "attention_backward"]
    torch.manual_seed(2)
    options = dict(dropout=0.3, rng_state=rng.draw_state(qkv[0].device))
    out = dualpath.attention(*(x.transpose(1, 2) for x in qkv), **options).transpose(1, 2)
    assert_near(ours, with_gradients(out, qkv))


@pytest.mark.parametrize("name", ["alibi_slopes", "seqused_k"])
def test_gradients_follow_what_torchs_backward_op_does_not_take(active, name):
    qkv, cu = leaves(*[(30, 2, 64)] * 3), prefix([10, 20])
    value = torch.rand(2, device=DEVICE) if name == "alibi_slopes" else ints([4, 15])
    out = aten._flash_attention_forward(*qkv, cu, cu, 20, 20, 0.0, False, False, **{name: value})[0]
    options = {"cu_seqlens_q": cu, "cu_seqlens_k": cu, name.replace("seqused", "seqlens"): value}
    expected = dualpath.varlen_attention(*qkv, **options)
    assert_near(with_gradients(out, qkv), with_gradients(expected, qkv))


@pytest.mark.parametrize("causal", [False, True])
def test_cudnns_packed_ops(active, ran, causal):
    qkv = leaves((40, 2, 64), (45, 2, 64), (45, 2, 32))
    cu_q, cu_k = prefix([7, 20, 13]), prefix([30, 11, 4])
    out, *_ = aten._cudnn_attention_forward(*qkv, None, cu_q, cu_k, 20, 30, True, 0.0, causal)
    ours = with_gradients(out, qkv)
    assert ran == ["varlen_attention", "varlen_attention_backward"]
    out = dualpath.varlen_attention(
        *qkv, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, causal=causal, align="top_left"
    )
    assert_near(ours, with_gradients(out, qkv))


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "CUDNN_ATTENTION"])
def test_varlen_attn_on_either_backend_that_torch_picks(active, ran, monkeypatch, backend):
    if not hasattr(torch_attention.varlen, "_select_backend"):
        pytest.skip("this torch always picks flash attention")
    chosen = getattr(torch_attention.SDPBackend, backend).value
    monkeypatch.setattr(torch_attention.varlen, "_select_backend", lambda *_: chosen)
    qkv, cu = leaves(*[(32, 2, 64)] * 3), prefix([12, 20])
    ours = with_gradients(varlen_attn(*qkv, cu, cu, 20, 20, window_size=(-1, 0)), qkv)
    assert ran == ["varlen_attention", "varlen_attention_backward"]
    out = dualpath.varlen_attention(*qkv, cu_seqlens_q=cu, causal=True)
    assert_near(ours, with_gradients(out, qkv))

    q, k, v = qkv[0].detach(), *(x.detach().unflatten(0, (2, 16)) for x in qkv[1:])
    table, used = ints([[1, 0], [0, 1]]), ints([30, 25])
    out = torch_attention.varlen.varlen_attn_out(
        torch.empty_like(q), q, k, v, cu, None, 20, 30, window_size=(-1, 0), seqused_k=used,
        block_table=table,
    )  # fmt: skip
    paged = dict(cu_seqlens_q=cu, seqlens_k=used, page_table=table, causal=True)
    assert_same(out, dualpath.varlen_attention(q, k, v, **paged))


def test_a_choice_of_cudnn_alone_stands():
    x, cu = leaves((5, 2, 64))[0].detach(), prefix([5])
    with torch_attention.sdpa_kernel(torch_attention.SDPBackend.CUDNN_ATTENTION):
        assert _aten_cudnn.forward(x, x, x, None, cu, cu, 5, 5, True) is NotImplemented


def described(results):
    return [(x.shape, x.stride(), x.dtype) if torch.is_tensor(x) else x for x in results]


def assert_like_meta(op, *args):
    results = op(*args)
    meta = [
        torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
        if torch.is_tensor(x)
        else x
        for x in args
    ]
    assert described(results) == described(op(*meta))
    return results


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "fused"])
def test_results_are_laid_out_as_the_meta_kernels_say(active, layout):
    def qkv(*shape):
        x = torch.randn(3, *shape, device=DEVICE, dtype=torch.bfloat16)
        axis = {"contiguous": None, "transposed": (-2, -3), "fused": (0, -3)}[layout]
        return (x if axis is None else x.transpose(*axis).contiguous().transpose(*axis)).unbind()

    inputs = qkv(2, 4, 9, 64)
    out, lse, *rest = assert_like_meta(aten._scaled_dot_product_flash_attention, *inputs)
    assert_like_meta(
        aten._scaled_dot_product_flash_attention_backward,
        *(out, *inputs, out, lse, *rest[:4], 0.0, False, *rest[4:6]),
    )
    for inputs, cu in ((qkv(2, 9, 4, 64), None), (qkv(14, 4, 64), prefix([5, 9]))):
        shared = (cu, cu, 9, 9, 0.0, True)
        out, lse, *rest = assert_like_meta(aten._flash_attention_forward, *inputs, *shared, False)
        assert_like_meta(aten._flash_attention_backward, out, *inputs, out, lse, *shared, *rest[:2])


@pytest.mark.skipif(HAS_GPU, reason="with a GPU, the tests below use torch's real kernels")
def test_other_calls_reach_the_kernel_that_was_there(ran):
    seen = []

    def stand_in(*args, **kwargs):
        seen.append((args[7], list(kwargs)))
        return (args[0].clone(),) * 5

    def backward_stand_in(dout, q, k, v, out, lse, cu_q, *rest):
        seen.append(cu_q)
        return q.clone(), k.clone(), v.clone()

    def call(x, dropout=0.0, debug_mask=False):
        return aten._flash_attention_forward(x, x, x, None, None, 5, 5, dropout, False, debug_mask)

    x = torch.randn(1, 5, 2, 16, dtype=torch.bfloat16)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", stand_in, "CPU")
        library.impl("_flash_attention_backward", backward_stand_in, "CPU")
        # torch allows one Python kernel per op, and these two stand for C++ ones.
        torch.library._impls -= library._op_impls
        with activated():
            assert_same(call(x, debug_mask=True)[0], x)
            call(wide := x.float(), 0.5)
            call(x.repeat(1, 1, 1, 17))
            aten._flash_attention_backward(*[wide] * 6, None, None, 5, 5, 0.5, False, x, x)
            with pytest.raises(dualpath.UnsupportedError, match="return_debug_mask, and with drop"):
                call(x, 0.5, debug_mask=True)
            assert (seen, ran) == ([(0.0, []), (0.5, []), (0.0, []), None], [])
            call(x)
            assert (len(seen), ran) == (4, ["attention"])
        call(x)
        assert (len(seen), ran) == (5, ["attention"])


def test_compiled_code_runs_on_the_provider(active, ran):
    def step(q, k, v, cu):
        dense = flash_sdpa(*(x.transpose(0, 1)[None] for x in (q, k, v)), is_causal=True)
        return varlen_attn(q, k, v, cu, cu, 9, 9) + dense[0].transpose(0, 1)

    qkv, cu = leaves(*[(14, 2, 64)] * 3), prefix([5, 9])
    compiled = torch.compile(step, fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")
    ours = with_gradients(compiled(*qkv, cu), qkv)
    assert len(set(ran)) == 4
    assert_near(ours, with_gradients(step(*qkv, cu), qkv))


@pytest.mark.gpu
@pytest.mark.parametrize("ours", ["forward", "backward", "both"])
def test_either_pass_can_be_torchs_own(ran, ours):
    """The second sequence has rows with no key, whose LSE the two backward passes read apart."""
    qkv = leaves((300, 2, 64), (260, 2, 64), (260, 2, 64))
    lengths = prefix([100, 200]), prefix([190, 70]), 200, 190

    def run(ours):
        with activated() if ours in ("forward", "both") else contextlib.nullcontext():
            out = varlen_attn(*qkv, *lengths, window_size=(-1, 0))
        with activated() if ours in ("backward", "both") else contextlib.nullcontext():
            return with_gradients(out, qkv)

    theirs = run(None)
    assert ran == []
    assert_near(run(ours), theirs)
    assert len(ran) == (2 if ours == "both" else 1)


@pytest.mark.gpu
def test_torchs_errors_stay(active):
    (x,), cu = leaves((5, 2, 64), dtype=torch.float32), prefix([5])
    with pytest.raises(RuntimeError, match="FlashAttention"):
        varlen_attn(x, x, x, cu, cu, 5, 5)


@pytest.mark.gpu
def test_a_captured_call_follows_new_lengths(active):
    batch = Batch.of([100, 200], heads=(2, 2))
    cu = prefix([250, 50])
    graph, result = capture(
        lambda: varlen_attn(*batch.qkv, cu, cu, 300, 300, return_aux=AuxRequest(True))
    )
    cu.copy_(prefix([100, 200]))
    graph.replay()
    batch.verify(result)
