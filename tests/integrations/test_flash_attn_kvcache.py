"""`flash_attn_with_kvcache`, against plain PyTorch on one sequence at a time."""

import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import dualpath
from dualpath import dispatch
from dualpath.integrations import flash_attn as v2
from dualpath.integrations import flash_attn_3 as v3
from tests.support import DEVICE, assert_same, capture, ints, prefix
from tests.support.serving import E4M3

ROOM, SIZE = 24, 64
BEFORE, ENTRIES, PADS = [15, 6], [3, 1], [4, 0]


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def turned(x, positions, angles, interleaved):
    """Rotary embedding of the first half of the features, as complex multiplication."""
    pairs = torch.arange(32).view(16, 2) if interleaved else torch.arange(32).view(2, 16).T
    numbers = torch.view_as_complex(x.float()[..., pairs].contiguous())
    result = x.float()
    result[..., pairs] = torch.view_as_real(numbers * (1j * angles[positions]).exp()[:, None])
    return result.to(x.dtype)


def plain(q, k, v, causal=False, chunk=0, slopes=None):
    q, k, v = (x.double().repeat_interleave(4 // x.shape[1], 1).transpose(0, 1) for x in (q, k, v))
    keys = torch.arange(k.shape[1], device=DEVICE)
    diagonal = torch.arange(k.shape[1] - q.shape[1], k.shape[1], device=DEVICE)[:, None]
    logits = q @ k.mT / math.sqrt(SIZE)
    if slopes is not None:
        logits -= slopes[:, None, None] * (keys - diagonal).abs()
    hidden = (keys > diagonal) & causal
    if chunk:
        hidden |= keys // chunk != diagonal // chunk
    return (logits.masked_fill(hidden, -math.inf).softmax(-1) @ v).transpose(0, 1)


def check(
    module, page_size=None, indexed=False, padded=False, packed=False, interleaved=None,
    causal=True, chunk=0, alibi=False, dtype=torch.bfloat16, head_major=False,
):  # fmt: skip
    entries, pads = ENTRIES if indexed else [0, 1], PADS if padded else [0, 0]
    queries, added = ([3, 2], [2, 3]) if packed else ([3, 3], [3, 3])
    q, k, v = (random(sum(n), h, SIZE, dtype=dtype) for n, h in [(queries, 4), *[(added, 2)] * 2])
    whole, angles = random(2, 4, ROOM, 2, SIZE, dtype=dtype), 6 * torch.rand(ROOM, 16).to(DEVICE)
    options = dict(cache_seqlens=ints(BEFORE), causal=causal)
    caches = whole.transpose(2, 3).contiguous().transpose(2, 3) if head_major else whole.clone()
    if page_size:
        table = torch.randperm(4 * ROOM // page_size, device=DEVICE).int().view(4, -1)
        caches = whole.view(2, -1, page_size, 2, SIZE).float()[:, table.flatten().argsort()]
        caches = caches.to(dtype)
        options["block_table" if module is v2 else "page_table"] = table if indexed else table[:2]
    for name, value, wanted in (
        ("cache_batch_idx", ints(entries), indexed),
        ("cache_leftpad", ints(pads), padded),
        ("cu_seqlens_q", prefix(queries), packed),
        ("cu_seqlens_k_new", prefix(added), packed),
        ("attention_chunk", chunk, chunk),
        ("alibi_slopes", torch.rand(4, device=DEVICE), alibi),
        ("rotary_cos", angles.cos(), interleaved is not None),
        ("rotary_sin", angles.sin(), interleaved is not None),
        ("rotary_interleaved", interleaved, interleaved is not None),
    ):
        options |= {name: value} if wanted else {}

    given = [x if packed else x.unflatten(0, (2, 3)) for x in (q, k, v)]
    read = []
    with dispatch.watching(lambda op, call: read.append(call.k.data_ptr())):
        out = module.flash_attn_with_kvcache(given[0], *caches, *given[1:], **options)
    assert read[-1] == caches.data_ptr(), "attention read a copy of the cache"

    expected = []
    for b, (q_b, k_b, v_b) in enumerate(
        zip(q.split(queries), k.split(added), v.split(added), strict=True)
    ):
        start, end, entry = BEFORE[b], BEFORE[b] + added[b], whole[:, entries[b]]
        if interleaved is not None:
            positions = start + torch.arange(queries[b]) * bool(causal or chunk)
            q_b = turned(q_b, positions, angles, interleaved)
            k_b = turned(k_b, torch.arange(start, end), angles, interleaved)
        entry[0, start:end], entry[1, start:end] = k_b, v_b
        keys, values = entry[:, pads[b] : end]
        expected.append(plain(q_b, keys, values, causal, chunk, options.get("alibi_slopes")))
    written = caches.float()[:, table.flatten()].view_as(whole) if page_size else caches.float()
    step = torch.finfo(dtype).eps
    torch.testing.assert_close(written, whole.float(), atol=1e-5, rtol=step)
    assert out.shape == given[0].shape
    torch.testing.assert_close(out.double().view_as(q), torch.cat(expected), atol=step, rtol=step)


@pytest.mark.parametrize(
    "case",
    [
        dict(interleaved=True),
        dict(interleaved=False, causal=False, page_size=8),
        dict(indexed=True, alibi=True),
        dict(padded=True, interleaved=False, alibi=True),
        dict(padded=True, head_major=True),
        dict(padded=True, indexed=True, causal=False),
    ],
    ids=str,
)
def test_version_2(case):
    check(v2, **case)


@pytest.mark.parametrize(
    "case",
    [
        dict(packed=True, interleaved=True),
        dict(packed=True, head_major=True),
        dict(page_size=1, indexed=True, padded=True, packed=True),
        dict(page_size=12, chunk=5, padded=True),
        dict(chunk=5, padded=True, packed=True, causal=False, interleaved=False),
        dict(dtype=E4M3, page_size=4, interleaved=True),
    ],
    ids=str,
)
def test_version_3(case):
    check(v3, **case)


def test_left_padding_of_a_plain_cache_may_hold_anything():
    q, caches = random(2, 1, 2, SIZE), random(2, 2, ROOM, 2, SIZE)
    expected = dualpath.attention(q, *caches[:, :, 5:])
    caches[:, :, :5] = math.nan
    assert_same(v2.flash_attn_with_kvcache(q, *caches, cache_leftpad=ints([5, 5])), expected)


def test_rotary_positions_of_their_own():
    q, k, v = random(3, 1, 2, 2, SIZE)
    caches, angles = random(2, 1, ROOM, 2, SIZE), torch.rand(ROOM, 16, device=DEVICE)
    tables = dict(rotary_cos=angles.cos(), rotary_sin=angles.sin())
    v3.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=9, rotary_seqlens=ints([3]), **tables
    )
    torch.testing.assert_close(caches[0, 0, 9:11], turned(k[0], [3, 4], angles, True))


@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3])
def test_the_call_that_sglang_makes(dtype):
    q, (k, v) = random(7, 4, SIZE, dtype=dtype), random(2, 40, 1, 2, SIZE, dtype=dtype)
    table, lengths, cu = torch.randperm(40).int().view(2, 20).to(DEVICE), [20, 9], prefix([6, 1])
    sinks, descale = random(4), torch.tensor(0.5, device=DEVICE).expand(2, 2)
    buffer = torch.empty_like(q, dtype=torch.bfloat16)
    metadata = v3.get_scheduler_metadata(2, 6, 20, 4, 2, SIZE, ints(lengths), cu_seqlens_q=cu)
    out, lse, *_ = v3.flash_attn_with_kvcache(
        q=q, k_cache=k, v_cache=v, page_table=table, cache_seqlens=ints(lengths), cu_seqlens_q=cu,
        cu_seqlens_k_new=prefix(lengths), max_seqlen_q=6, softmax_scale=0.2, causal=True,
        window_size=(7, 0), softcap=0.0, k_descale=descale, v_descale=descale, num_splits=0,
        return_softmax_lse=True, out=buffer, scheduler_metadata=metadata, sinks=sinks,
    )  # fmt: skip
    descales = dict(q_descale=2 * descale, k_descale=descale, v_descale=descale)
    expected = dualpath.varlen_attention(
        q, k, v, page_table=table, seqlens_k=ints(lengths), cu_seqlens_q=cu, scale=0.2,
        window=(7, 0), sinks=sinks, return_lse=True, **(descales if dtype == E4M3 else {}),
    )  # fmt: skip
    assert out is buffer
    assert_same((out, lse), expected)


@pytest.mark.parametrize("contiguous", [False, True])
def test_dense_queries_over_pages_write_to_out(contiguous):
    q, caches, table = random(2, 3, 2, SIZE), random(2, 2, 16, 2, SIZE), ints([[1], [0]])
    buffer = torch.empty_like(q) if contiguous else random(3, 2, 2, SIZE).transpose(0, 1)
    assert v3.flash_attn_with_kvcache(q, *caches, page_table=table, out=buffer) is buffer
    assert_same(buffer, v3.flash_attn_with_kvcache(q, *caches, page_table=table))


@pytest.mark.parametrize(
    ("length", "where", "message"),
    [
        (16, {}, "outside the cache"),
        (-1, {}, "is -1"),
        (0, {"page_table": [[-1]]}, "is -1; k_cache has 2 pages"),
        (0, {"cache_batch_idx": [2]}, "is 2; k_cache has 2 pages"),
        (0, {"cache_batch_idx": [1], "page_table": [[0]]}, "k_cache has 2 pages"),
    ],
)
def test_a_token_outside_the_cache_is_skipped_and_debug_mode_names_it(length, where, message):
    caches, new = random(2, 2, 16, 1, SIZE).zero_(), random(1, 1, 1, SIZE)
    options = {name: ints(x) for name, x in where.items()} | {"cache_seqlens": length}
    v3.flash_attn_with_kvcache(new, *caches, new, new, **options)
    assert not caches.any()
    with dualpath.cross_check(), pytest.raises(ValueError, match=message):
        v3.flash_attn_with_kvcache(new, *caches, new, new, **options)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        (lambda x: {"k": x}, ValueError, "give all of k, v and cache_seqlens"),
        (lambda x: {"rotary_cos": x, "rotary_sin": x}, ValueError, "for rotary embeddings"),
        (lambda x: {"cache_batch_idx": x}, TypeError, "cache_batch_idx has dtype"),
        (lambda x: {"cache_leftpad": ints([0, 0])}, ValueError, "cache_leftpad has shape"),
        (lambda x: {"cu_seqlens_q": prefix([1])}, ValueError, "with cu_seqlens_q it must be"),
        (lambda x: {"only_qv": True}, dualpath.UnsupportedError, "flash-attn's only_qv;"),
    ],
)
def test_bad_input_is_named(given, error, message):
    x = random(1, 1, 1, SIZE)
    with pytest.raises(error, match=message):
        v3.flash_attn_with_kvcache(x, x, x, **given(x))


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda q: {"attention_chunk": -1}, "attention_chunk is -1"),
        (lambda q: {"attention_chunk": 1.5}, "attention_chunk is a float"),
        (lambda q: {"cache_leftpad": ints([0])}, "cache_leftpad has shape"),
        (lambda q: {"softmax_scale": math.inf}, "scale is inf"),
        (lambda q: {"softcap": math.inf}, "softcap is inf"),
        (lambda q: {"window_size": (1.5, 0)}, r"window\[0\] is a float"),
        (lambda q: {"sinks": random(3)}, "sinks has shape"),
        (lambda q: {"out": q.float()}, "out has dtype"),
        (lambda q: {"out": q[:1].expand_as(q)}, "must not share memory"),
        (lambda q: {"q": q[:, :, :3]}, "q has 3 heads"),
        (lambda q: {"q": q[..., :32]}, "k has head size"),
        (
            lambda q: {"q": q[:, 0], "cu_seqlens_q": prefix([1, 1]).float()},
            "cu_seqlens_q has dtype",
        ),
        (lambda q: {"qv": q, "page_table": ints([[1], [0]]), "softmax_scale": -1.0}, "scale is -1"),
        (lambda q: {"qv": q, "out": q[:1]}, "out has shape"),
        (lambda q: {"alibi_slopes": torch.ones(3, device=DEVICE)}, "alibi_slopes has shape"),
    ],
)
def test_a_refused_call_appends_nothing(given, message, warm):
    q, new, (k_cache, v_cache) = (
        random(2, 1, 4, SIZE),
        random(2, 1, 2, SIZE),
        random(2, 2, ROOM, 2, SIZE),
    )
    valid = dict(q=q, k_cache=k_cache, v_cache=v_cache, k=new, v=new, cache_seqlens=ints(BEFORE))
    module = v2 if "alibi" in message else v3
    if warm:
        module.flash_attn_with_kvcache(**valid | {"k": -new, "v": -new}, softmax_scale=0.1)
    before = k_cache.clone(), v_cache.clone()
    with pytest.raises((TypeError, ValueError), match=message):
        module.flash_attn_with_kvcache(**valid | {"softmax_scale": 0.1} | given(q))
    assert_same((k_cache, v_cache), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, E4M3])
def test_a_descale_that_only_attention_refuses_appends_nothing(dtype):
    new, caches = random(1, 1, 2, SIZE, dtype=dtype), random(2, 1, ROOM, 2, SIZE, dtype=E4M3)
    before, per_head = caches.clone(), torch.ones(2, device=DEVICE)
    with pytest.raises(ValueError, match="k_descale has shape"):
        v3.flash_attn_with_kvcache(new, *caches, new, new, cache_seqlens=3, k_descale=per_head)
    assert_same(caches, before)


@pytest.mark.parametrize("descaled", [False, True])
def test_16_bit_tokens_are_rotated_and_quantized_into_an_fp8_cache(descaled):
    q, (k, v) = random(2, 1, 4, SIZE), random(2, 2, 1, 2, SIZE)
    caches, angles = random(2, 2, ROOM, 2, SIZE, dtype=E4M3), torch.rand(ROOM, 16, device=DEVICE)
    scales = (2.0 if descaled else 1.0) ** (torch.arange(8, device=DEVICE).view(2, 2, 2) % 3 - 1)
    descales = dict(q_descale=scales[0], k_descale=scales[0], v_descale=scales[1])
    out = v3.flash_attn_with_kvcache(
        q, *caches, k, v, rotary_cos=angles.cos(), rotary_sin=angles.sin(),
        cache_seqlens=ints(BEFORE), **descales if descaled else {},
    )  # fmt: skip
    meant = caches.float() * scales[:, :, None, :, None]
    for b, place in enumerate(BEFORE):
        new = torch.cat([turned(k[b], [place], angles, True), v[b]]).float()
        torch.testing.assert_close(meant[:, b, place], new, atol=2**-9, rtol=2**-4)
        expected = plain(turned(q[b], [place], angles, True), *meant[:, b, : place + 1])
        torch.testing.assert_close(out[b].double(), expected, atol=2**-7, rtol=2**-7)


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [(torch.bfloat16, "dense"), (E4M3, "packed"), (torch.bfloat16, "paged")],
)
def test_a_step_is_two_ops(dtype, layout):
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if not function.is_view:
                seen.append(function.name())
            return function(*args, **kwargs or {})

    q, caches = random(2, 1, 2, SIZE), random(2, 2, ROOM, 2, SIZE, dtype=dtype)
    angles, one, seen = random(ROOM, 16), torch.ones((), device=DEVICE), []
    options = dict(rotary_cos=angles, rotary_sin=angles, k_descale=one, v_descale=one)
    options |= {"cache_seqlens": ints(BEFORE)}
    if layout != "dense":
        options["page_table"] = ints([[1], [0]])
    if layout == "packed":
        q, options["cu_seqlens_q"], options["cu_seqlens_k_new"] = q[:, 0], *[prefix([1, 1])] * 2
    with Counting():
        v3.flash_attn_with_kvcache(q, *caches, q, q, causal=True, **options)
    assert [name.startswith("dualpath") for name in seen] == [True, True], seen


def decode(q, k_cache, v_cache, lengths, entries, pads):
    return v3.flash_attn_with_kvcache(
        q, k_cache, v_cache, q, q, cache_seqlens=lengths, cache_batch_idx=entries,
        cache_leftpad=pads, attention_chunk=7, causal=True,
    )  # fmt: skip


def test_a_step_traces_whole():
    q, caches = random(2, 1, 2, SIZE), random(2, 4, ROOM, 2, SIZE)
    compiled = torch.compile(decode, fullgraph=True, backend="aot_eager")
    ours, theirs = ([x.clone() for x in caches] for _ in range(2))
    places = [ints(x) for x in (BEFORE, ENTRIES, PADS)]
    assert_same((compiled(q, *ours, *places), ours), (decode(q, *theirs, *places), theirs))


def test_one_graph_checks_steps_of_any_batch_size_and_scale(fresh_compiler):
    def step(q, caches, lengths, scale):
        return v3.flash_attn_with_kvcache(
            q, *caches, q, q, cache_seqlens=lengths, softmax_scale=scale
        )

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=counter)
    counts = []
    for batch, scale in ((3, 0.1), (5, 0.2)):
        q, ours = random(batch, 1, 2, SIZE), [random(batch, ROOM, 2, SIZE) for _ in range(2)]
        theirs, given = [x.clone() for x in ours], (ints([4] * batch), scale)
        assert_same((compiled(q, ours, *given), ours), (step(q, theirs, *given), theirs))
        counts.append(counter.frame_count)
    assert counts[0] == counts[1]


@pytest.mark.gpu
def test_a_captured_step_follows_new_values():
    q, caches = random(2, 1, 2, SIZE), random(2, 4, ROOM, 2, SIZE)
    places = ints([[1, 2], [0, 2], [0, 0]])
    graph, out = capture(lambda: decode(q, *caches, *places))
    places.copy_(ints([BEFORE, ENTRIES, PADS]))
    expected = decode(q, *caches.clone(), *places)
    graph.replay()
    assert_same(out, expected)
