"""flash-attn's interfaces. Each call must give the bits of the dualpath call that it stands for."""

import inspect

import pytest
import torch

import dualpath
from dualpath.integrations import flash_attn as v2
from dualpath.integrations import flash_attn_3 as v3
from dualpath.integrations import flash_attn_4 as v4
from tests.support import DEVICE, Batch, assert_same, ints, prefix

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
FUNCTIONS = [getattr(module, name) for module in (v2, v3, v4) for name in module.__all__]
FUNCTIONS.remove(v2.flash_attn_with_kvcache)  # it has tests of its own
HONOURED = {
    *f"q k v kv qkv cu_seqlens max_seqlen {LENGTHS} seqused_q seqused_k num_heads_q".split(),
    *("softmax_scale", "causal", "window_size", "softcap", "learnable_sink", "deterministic"),
    *("return_attn_probs", "return_lse"),
    *("block_table", "page_table", "q_descale", "k_descale", "v_descale"),
}
HINTS = {"num_splits": 4, "pack_gqa": True, "min_seqlen_k": 1, "disable_scheduler_metadata": True}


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
        for name, _, default in parameters(function)
    ]
    assert written == SIGNATURES[function].split()


@pytest.mark.parametrize("name", v4.__all__)
def test_signatures_of_version_4(name):
    real = pytest.importorskip("flash_attn.cute", reason="flash-attn-4 is not installed")
    assert parameters(getattr(v4, name)) == parameters(getattr(real, name))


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
    with pytest.raises(dualpath.UnsupportedError, match="None means no bound"):
        v4.flash_attn_func(x, x, x, window_size=(-1, 0))


def test_every_version_traces_whole():
    def step(qkv, cu):
        q, k, v = qkv.unbind(1)
        return (
            v2.flash_attn_varlen_qkvpacked_func(qkv, cu, 9, causal=True),
            v3.flash_attn_varlen_func(q, k, v, cu, cu, 9, 9, window_size=(2, -1)),
            *v4.flash_attn_func(q[None], k[None], v[None]),
        )

    inputs = leaf(14, 3, 2, 16), prefix([5, 9])
    assert_same(torch.compile(step, fullgraph=True, backend="aot_eager")(*inputs), step(*inputs))
