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
from dualpath.integrations import _aten_flash
from dualpath.integrations import torch_attention as provider
from tests.support import DEVICE, HAS_GPU, Batch, assert_same, capture, ints, prefix

aten = torch.ops.aten
KEY = DEVICE.type.upper()
OPS = [f"aten::{name}" for name in _aten_flash.ADAPTERS if hasattr(aten, name)]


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

    def call(x, dropout=0.0, **options):
        return aten._flash_attention_forward(
            x, x, x, None, None, 5, 5, dropout, False, False, **options
        )

    x = torch.randn(1, 5, 2, 16, dtype=torch.bfloat16)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", stand_in, "CPU")
        library.impl("_flash_attention_backward", backward_stand_in, "CPU")
        # torch allows one Python kernel per op, and these two stand for C++ ones.
        torch.library._impls -= library._op_impls
        with activated():
            assert_same(call(x, 0.5)[0], x)
            call(x, alibi_slopes=torch.ones(2))
            call(x.float())
            call(x.repeat(1, 1, 1, 17))
            aten._flash_attention_backward(x, x, x, x, x, x, None, None, 5, 5, 0.5, False, x, x)
            assert (seen, ran) == (
                [(0.5, []), (0.0, ["alibi_slopes"]), (0.0, []), (0.0, []), None],
                [],
            )
            call(x)
            assert (len(seen), ran) == (5, ["attention"])
        call(x)
        assert (len(seen), ran) == (6, ["attention"])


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
def test_dropout_stays_on_torchs_kernel(ran):
    qkv = leaves(*[(2, 2, 64, 64)] * 3)

    def run():
        torch.manual_seed(2)
        return with_gradients(flash_sdpa(*qkv, dropout_p=0.5), qkv)

    theirs = run()
    with activated():
        ours = run()
    assert ran == []
    assert_same(ours[0], theirs[0])
    assert_near(ours, theirs)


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
