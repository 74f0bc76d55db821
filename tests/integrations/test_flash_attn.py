"""flash-attn's interfaces. Each call must give the bits of the dualpath call that it stands for."""

import collections
import inspect
import math

import pytest
import torch

import dualpath
from dualpath.integrations import flash_attn as v2
from dualpath.integrations import flash_attn_3 as v3
from dualpath.integrations import flash_attn_4 as v4
from dualpath.integrations._flash import passes_2, passes_3, passes_4
from tests.support import DEVICE, Batch, assert_same, ints, prefix
from tests.support.serving import E4M3

V2_OPTIONS = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 "
    "alibi_slopes=None deterministic=False return_attn_probs=False"
)
V3_SHARED = (
    "q_descale=None k_descale=None v_descale=None window_size=(-1,-1) attention_chunk=0 softcap=0.0"
)
V3_OPTIONS = (
    f"softmax_scale=None causal=False qv=None {V3_SHARED} num_splits=1 pack_gqa=None "
    "deterministic=False sm_margin=0 return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SIGNATURES = {
    v2.flash_attn_func: f"q k v {V2_OPTIONS}",
    v2.flash_attn_kvpacked_func: f"q kv {V2_OPTIONS}",
    v2.flash_attn_qkvpacked_func: f"qkv {V2_OPTIONS}",
    v2.flash_attn_varlen_func: f"q k v {LENGTHS} {V2_OPTIONS} block_table=None",
    v2.flash_attn_varlen_kvpacked_func: f"q kv {LENGTHS} {V2_OPTIONS}",
    v2.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen {V2_OPTIONS}",
    v3.flash_attn_func: f"q k v {V3_OPTIONS}",
    v3.flash_attn_varlen_func: f"q k v {LENGTHS} seqused_q=None seqused_k=None {V3_OPTIONS}",
    v3.flash_attn_qkvpacked_func: f"qkv softmax_scale=None causal=False {V3_SHARED} "
    "deterministic=False num_heads_q=None sm_margin=0 return_attn_probs=False",
}
FUNCTIONS = [getattr(m, name) for m in (v2, v3, v4) for name in m.__all__ if name.endswith("_func")]
HONOURED = {
    *f"q k v kv qkv cu_seqlens max_seqlen {LENGTHS} seqused_q seqused_k num_heads_q".split(),
    *("softmax_scale", "causal", "window_size", "softcap", "learnable_sink", "deterministic"),
    *("return_attn_probs", "return_lse"),
    *("block_table", "page_table", "q_descale", "k_descale", "v_descale", "scales"),
    *("dropout_p", "alibi_slopes", "attention_chunk", "seqlen_k_per_split"),
    *("qv", "return_softmax_lse", "sinks", "out"),
}
HINTS = {"num_splits": 4, "pack_gqa": True, "min_seqlen_k": 1, "disable_scheduler_metadata": True}
HINTS |= {"sm_margin": 8, "scheduler_metadata": object()}
OF_VERSION_2 = [function for function in FUNCTIONS if function.__module__ == v2.__name__]


def name_of(function):
    return f"{function.__module__.rpartition('.')[2]}.{function.__name__}"


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def leaf(*shape):
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)


def operands(function):
    """One leaf, the arguments that `function` takes from it, and dualpath's equivalent call."""
    packed, names = "varlen" in function.__name__, inspect.signature(function).parameters
    qkv = leaf(*((23,) if packed else (2, 12)), 3, 2, 16)
    q, k, v = qkv.unbind(-3)
    cu = prefix([9, 0, 11], base=2)  # flash-attn's prefixes are absolute rows
    given = dict(q=q, k=k, v=v, kv=qkv[..., 1:, :, :], qkv=qkv, cu_seqlens=cu, max_seqlen=11)
    given |= dict(cu_seqlens_q=cu, cu_seqlens_k=cu, max_seqlen_q=11, max_seqlen_k=11)

    def native(**options):
        if packed:
            return dualpath.varlen_attention(q, k, v, cu_seqlens_q=cu, rebase=False, **options)
        return dualpath.attention(q, k, v, **options)

    return qkv, {name: value for name, value in given.items() if name in names}, native


def first(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize("function", SIGNATURES, ids=name_of)
def test_signatures_of_versions_2_and_3(function):
    written = [
        name if default is inspect.Parameter.empty else f"{name}={default}".replace(" ", "")
        for name, kind, default in parameters(function)
        if kind is not inspect.Parameter.KEYWORD_ONLY  # Those are SGLang's additions.
    ]
    assert written == SIGNATURES[function].split()


@pytest.mark.parametrize("name", sorted(set(v4.__all__) - {"TensorwiseScales"}))
def test_signatures_of_version_4(name):
    real = pytest.importorskip("flash_attn.cute.interface", reason="flash-attn-4 is not installed")
    theirs = parameters(getattr(real, name))  # Later releases add to the end.
    assert parameters(getattr(v4, name))[: len(theirs)] == theirs


@pytest.mark.parametrize("function", FUNCTIONS, ids=name_of)
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {}),
        ({"causal": True, "window_size": (3, -1)}, {"causal": True, "window": (3, None)}),
        (
            {"softmax_scale": 0.7, "softcap": 2.0, "window_size": [2, 1]},
            {"scale": 0.7, "softcap": 2.0, "window": (2, 1)},
        ),
        ({"window_size": (-1, -1)}, {}),
        ({"window_size": torch.tensor([4, -1])}, {"window": (4, None)}),
    ],
)
def test_results_and_gradients(function, theirs, ours):
    qkv, given, native = operands(function)
    out = first(function(**given, **theirs, deterministic=True))
    expected = native(**ours, deterministic=True)
    assert_same(out, expected)
    dout = torch.randn_like(out)
    assert_same(torch.autograd.grad(out, qkv, dout), torch.autograd.grad(expected, qkv, dout))


@pytest.mark.parametrize("function", FUNCTIONS, ids=name_of)
def test_what_is_returned(function):
    _, given, native = operands(function)
    out, lse = native(return_lse=True)
    if function.__module__ == v4.__name__:
        assert_same(function(**given), (out, lse))  # an input requires grad
        given = {name: x.detach() if torch.is_tensor(x) else x for name, x in given.items()}
        assert function(**given)[1] is None
        assert_same(function(**given, return_lse=True), (out, lse))
    else:
        assert_same(function(**given), out)
        probabilities = [out.new_empty(0)] if function.__module__ == v2.__name__ else []
        assert_same(function(**given, return_attn_probs=True), (out, lse, *probabilities))


@pytest.mark.parametrize("function", FUNCTIONS, ids=name_of)
def test_every_other_argument_is_a_hint_or_refused_by_name(function):
    _, given, native = operands(function)
    for name, _, _ in parameters(function):
        if name in HINTS:
            assert_same(first(function(**given, **{name: HINTS[name]})), native())
        elif name not in HONOURED:
            with pytest.raises(dualpath.UnsupportedError, match=f"flash-attn's {name};"):
                function(**given, **{name: 1})


def test_causal_is_bottom_right_and_sinks_are_differentiable():
    batch = Batch.of([3, 9], [8, 4], dims=(16, 16))
    sinks = torch.randn(4, device=DEVICE, requires_grad=True)
    result = v4.flash_attn_varlen_func(
        *batch.qkv, **batch.prefixes, causal=True, learnable_sink=sinks
    )
    batch.verify(result, causal=True, sinks=sinks)
    assert torch.autograd.grad(result[1].sum(), sinks)[0].gt(0).all()


@pytest.mark.parametrize("packed_q", [False, True])
@pytest.mark.parametrize("packed_k", [False, True])
@pytest.mark.parametrize("used_k", [None, [7, 2]])
def test_each_side_is_dense_or_packed_with_its_own_used_rows(packed_q, packed_k, used_k):
    k_spans = list(zip([0, 8], used_k or [8, 8], strict=True))
    batch = Batch.at([(0, 4), (5, 3)], k_spans, dims=(16, 16), rows=(10, 16))
    q = batch.q if packed_q else batch.q.unflatten(0, (2, 5))
    k, v = (x if packed_k else x.unflatten(0, (2, 8)) for x in (batch.k, batch.v))
    cu = prefix([5, 5]) if packed_q else None, prefix([8, 8]) if packed_k else None
    used = ints([4, 3]), used_k and ints(used_k)
    out, lse = v3.flash_attn_varlen_func(q, k, v, *cu, 5, 8, *used, return_attn_probs=True)
    assert_same(v4.flash_attn_varlen_func(q, k, v, None, *cu, 5, 8, None, *used)[0], out)
    if not packed_q:
        assert (out.shape, lse.shape) == ((2, 5, 4, 16), (2, 4, 5))
        out, lse = out.flatten(0, 1), lse.transpose(0, 1).flatten(1)
    batch.verify((out, lse))


def test_version_3_splits_grouped_heads():
    qkv = leaf(2, 9, 8, 16)
    expected = dualpath.attention(qkv[:, :, :4], qkv[:, :, 4:6], qkv[:, :, 6:])
    assert_same(v3.flash_attn_qkvpacked_func(qkv, num_heads_q=4), expected)


def test_bad_input_is_named():
    x = leaf(2, 9, 2, 16)
    with pytest.raises(ValueError, match=r"qkv has shape .* \(batch, tokens, 3, heads"):
        v2.flash_attn_qkvpacked_func(x)
    with pytest.raises(ValueError, match=r"kv has shape .* \(tokens, 2, heads"):
        v2.flash_attn_varlen_kvpacked_func(x[0], x, prefix([9]), prefix([9]), 9, 9)
    with pytest.raises(ValueError, match="num_heads_q is None"):
        v3.flash_attn_qkvpacked_func(x)
    with pytest.raises(ValueError, match="without cu_seqlens_k"):
        v4.flash_attn_varlen_func(x[0], x[0], x[0], cu_seqlens_q=prefix([9]))
    with pytest.raises(TypeError, match="window_size is 4"):
        v2.flash_attn_func(x, x, x, window_size=4)
    with pytest.raises(ValueError, match="attention_chunk is -2"):
        v3.flash_attn_func(x, x, x, attention_chunk=-2)
    with pytest.raises(dualpath.UnsupportedError, match="scales is a BlockScales"):
        v4.flash_attn_func(x, x, x, scales=collections.namedtuple("BlockScales", "q k")(x, x))
    with pytest.raises(dualpath.UnsupportedError, match="flash-attn's mask_mod;"):
        passes_4._flash_attn_fwd(x, x, x, mask_mod=max, score_mod=None, tile_mn=(64, 64))


@pytest.mark.parametrize(
    ("window_size", "causal", "window"),
    [
        ((-1, 0), False, (None, 0)),
        ((-1, 3), False, (None, 3)),
        ((-5, 2), False, (None, 2)),
        ((-2, None), True, (None, 0)),
        ((3, -2), True, (3, 0)),
        ((None, -1), False, (None, -1)),
        ((-3, None), False, (-3, None)),
        ((5, -2), False, (5, -2)),
    ],
)
def test_negative_sides_of_version_4s_window(window_size, causal, window):
    _, given, native = operands(v4.flash_attn_func)
    out, _ = v4.flash_attn_func(**given, window_size=window_size, causal=causal, config=None)
    assert_same(out, native(window=window))


@pytest.mark.parametrize("module", [v2, v3, v4])
def test_a_negative_softcap_is_none_before_version_4(module):
    _, given, native = operands(module.flash_attn_func)
    out = first(module.flash_attn_func(**given, softcap=-2.0))
    assert_same(out, native(softcap=2.0 if module is v4 else None))


def test_descales_apply_only_to_fp8():
    x, descale = leaf(2, 9, 2, 16).detach(), torch.rand(2, 2, device=DEVICE)
    assert_same(v3.flash_attn_func(x, x, x, k_descale=descale), dualpath.attention(x, x, x))
    x, one = x.to(E4M3), torch.ones(1, device=DEVICE)
    expected = dualpath.attention(x, x, x, q_descale=one, k_descale=descale, v_descale=one)
    assert_same(v3.flash_attn_func(x, x, x, k_descale=descale), expected)
    assert_same(v4.flash_attn_func(x, x, x, scales=v4.TensorwiseScales(k=descale))[0], expected)


@pytest.mark.parametrize("kind", ["paged", "fp8", "compiled"])
def test_a_forward_only_call_fails_only_in_backward(kind):
    x = leaf(2, 16, 2, 16)

    def call(x):
        if kind == "fp8":
            return v4.flash_attn_func(*[x.to(E4M3)] * 3, return_lse=True)
        return v4.flash_attn_varlen_func(x, x, x, page_table=table, return_lse=True)

    table = ints([[1], [0]])
    run = torch.compile(call, fullgraph=True, backend="aot_eager") if kind == "compiled" else call
    assert_same(run(x), call(x.detach()))
    for which in range(2):
        with pytest.raises(dualpath.UnsupportedError, match="no backward pass"):
            run(x)[which].mul_(2).sum().backward()


@pytest.mark.parametrize("function", OF_VERSION_2, ids=name_of)
def test_dropout_and_alibi(function):
    qkv, given, native = operands(function)
    slopes = torch.rand(2, device=DEVICE)
    torch.manual_seed(5)
    expected = native(dropout=0.3, alibi_slopes=slopes, deterministic=True)
    for probs in (False, True):
        torch.manual_seed(5)
        options = dict(dropout_p=0.3, deterministic=True, return_attn_probs=probs)
        out = first(function(**given, **options, alibi_slopes=slopes.clone().requires_grad_()))
        assert_same(out, expected)
    assert_same(*(torch.autograd.grad(x.square().sum(), qkv) for x in (out, expected)))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_the_returned_mask_gives_the_output(packed, causal):
    """The slopes are steep enough for most probabilities to underflow FP16."""
    queries, keys = ([30, 0, 50], [70, 5, 20]) if packed else ([40, 40], [60, 60])
    batch = Batch.of(queries, keys, dims=(16, 16), dtype=torch.float16)
    options = dict(dropout_p=0.25, causal=causal, window_size=(45, -1), softcap=3.0)
    options |= dict(alibi_slopes=torch.rand(len(keys), 4, device=DEVICE), return_attn_probs=True)
    if packed:
        prefixes = batch.prefixes.values()
        out, _, mask = v2.flash_attn_varlen_func(*batch.qkv, *prefixes, 50, 70, **options)
    else:
        out, _, mask = v2.flash_attn_func(*(x.unflatten(0, (2, -1)) for x in batch.qkv), **options)
    assert (mask.shape, mask.dtype) == ((len(keys), 4, 128, 128), torch.float16)
    assert float((mask < 0).sum() / (mask != 0).sum()) == pytest.approx(0.25, abs=0.03)
    for b, (rows, values) in enumerate(
        zip(out.view(-1, 4, 16).split(queries), batch.v.split(keys), strict=True)
    ):
        signed = mask[b, :, : len(rows), : len(values)].float()
        assert signed.count_nonzero() == mask[b].count_nonzero()
        kept = (signed.relu() / signed.abs().sum(-1, keepdim=True)).nan_to_num()
        expected = kept @ values.repeat_interleave(2, 1).transpose(0, 1).float() / 0.75
        torch.testing.assert_close(rows.float(), expected.transpose(0, 1), atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("packed", [False, True])
def test_a_query_sees_the_chunk_that_holds_its_diagonal(packed):
    """Equal logits and one-hot values make the output show which keys were seen."""
    queries, keys = [7, 12], [16, 9]
    q = torch.zeros(2, 12, 1, 16, device=DEVICE, dtype=torch.bfloat16)
    v = torch.eye(16, device=DEVICE, dtype=torch.bfloat16)[:, None].repeat(2, 1, 1, 1)
    cu = prefix([12, 12]) if packed else None
    out = v3.flash_attn_varlen_func(
        q.flatten(0, 1) if packed else q, v, v, cu, None, 12, 16, ints(queries), ints(keys),
        attention_chunk=5,
    )  # fmt: skip
    seen = [
        [[i < sq and j < sk and j // 5 == (i + sk - sq) // 5 for j in range(16)] for i in range(12)]
        for sq, sk in zip(queries, keys, strict=True)
    ]
    assert (out.view(2, 12, 16) > 0).tolist() == seen


@pytest.mark.parametrize("module", [v3, v4])
def test_combine(module):
    outs = torch.randn(11, 2, 4, 3, 16, device=DEVICE).transpose(2, 3)
    lses = torch.randn(11, 2, 4, 3, device=DEVICE).mT
    lses[4:, 0] = -math.inf
    expected = (lses.softmax(0)[..., None] * outs).sum(0)
    out, lse = module.flash_attn_combine(outs, lses, out_dtype=torch.float16)
    torch.testing.assert_close((out, lse), (expected.half(), lses.logsumexp(0)))
    assert lse.mT.is_contiguous()
    buffer = torch.empty_like(expected)
    assert module.flash_attn_combine(outs, lses, buffer)[0] is buffer
    torch.testing.assert_close(buffer, expected)
    with pytest.raises(ValueError, match="out has shape"):
        module.flash_attn_combine(outs, lses, buffer[0])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("version", [2, 3, 4])
def test_the_separate_passes_give_autograds_gradients(version, packed):
    qkv, given, native = operands(v2.flash_attn_varlen_func if packed else v2.flash_attn_func)
    q, k, v = (given[name].detach() for name in "qkv")
    cu, dout = given.get("cu_seqlens_q"), torch.randn_like(q)
    dq, dk, dv = (found := torch.empty_like(qkv)).unbind(-3)
    lengths = dict(cu_seqlens_q=cu, cu_seqlens_k=cu, max_seqlen_q=11, max_seqlen_k=11)
    options = dict(softmax_scale=0.3, window_size_left=4, window_size_right=-1, softcap=0.0)
    buffers = dict(dq=dq, dk=dk, dv=dv, deterministic=True)
    dropout = 0.2 if version == 2 else 0.0
    torch.manual_seed(3)
    if version == 2:
        name = "_flash_attn_varlen" if packed else "_flash_attn"
        forward, backward = (getattr(passes_2, name + x) for x in ("_forward", "_backward"))
        options |= dict(dropout_p=dropout, causal=True, alibi_slopes=None)
        options |= lengths if packed else {}
        out, lse, _, state = forward(q, k, v, return_softmax=False, **options)
        backward(dout, q, k, v, out, lse, rng_state=state, **options, **buffers)
    elif version == 3:
        out, lse, *_ = passes_3._flash_attn_forward(q, k, v, causal=True, **lengths, **options)
        passes_3._flash_attn_backward(
            dout, q, k, v, out, lse, is_causal=True, **lengths, **options, **buffers
        )
    else:
        options |= lengths | dict(causal=True)
        out, lse, *_ = passes_4._flash_attn_fwd(q, k, v, return_lse=True, **options)
        assert passes_4._flash_attn_bwd(q, k, v, out, dout, lse, **options, **buffers)[0] is dq
    torch.manual_seed(3)
    expected = native(scale=0.3, window=(4, 0), dropout=dropout, deterministic=True)
    assert_same((out, found), (expected, *torch.autograd.grad(expected, qkv, dout)))


def test_the_backward_pass_of_dense_queries_over_packed_keys():
    q, k, v = leaf(2, 5, 2, 16), leaf(13, 2, 16), leaf(13, 2, 16)
    options = dict(cu_seqlens_k=prefix([4, 9]), deterministic=True)
    results = v4.flash_attn_varlen_func(q, k, v, **options)
    dout, dlse = map(torch.randn_like, results)
    found = passes_4._flash_attn_bwd(q, k, v, results[0], dout, results[1], dlse=dlse, **options)
    assert_same(found, torch.autograd.grad(results, (q, k, v), (dout, dlse)))


def test_every_version_traces_whole():
    def step(qkv, cu):
        q, k, v = qkv.unbind(1)
        return (
            v2.flash_attn_varlen_qkvpacked_func(qkv, cu, 9, causal=True),
            v3.flash_attn_varlen_func(q, k, v, cu, cu, 9, 9, window_size=(2, -1)),
            v3.flash_attn_varlen_func(q, k, v, cu, cu, 9, 9, attention_chunk=4),
            *v4.flash_attn_func(q[None], k[None], v[None]),
        )

    inputs = leaf(14, 3, 2, 16), prefix([5, 9])
    assert_same(torch.compile(step, fullgraph=True, backend="aot_eager")(*inputs), step(*inputs))
