"""Paged KV, FP8 and head size 512, on the paths that take them."""

import math

import pytest
import torch

import dualpath
from dualpath.integrations import flash_attn, flash_attn_3, flash_attn_4
from support import DEVICE, HAS_GPU, Batch, assert_same, capture, ints, plant

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
LENGTHS = [1, 40, 3, 2], [150, 64, 0, 17]


def paged(batch, page_size):
    """(k, v, arguments). Pages are shuffled; spare ones, tails and spare entries are poison."""
    lengths = [length for _, length in batch.k_spans]
    per_sequence = max(lengths) // page_size + 2
    table = torch.randperm(len(lengths) * per_sequence).view(len(lengths), -1).to(DEVICE)
    caches = []
    for x in batch.qkv[1:]:
        cache = torch.full((table.numel() * page_size, *x.shape[1:]), math.nan, device=DEVICE)
        for pages, (start, length) in zip(table, batch.k_spans, strict=True):
            rows = (pages[:, None] * page_size + torch.arange(page_size, device=DEVICE)).flatten()
            cache[rows[:length]] = x[start : start + length].float()
        caches.append(cache.unflatten(0, (-1, page_size)).to(x.dtype))
    spare = torch.arange(per_sequence, device=DEVICE) * page_size >= ints(lengths)[:, None]
    arguments = {"page_table": table.masked_fill(spare, -1).int(), "seqlens_k": ints(lengths)}
    return *caches, arguments | {"cu_seqlens_q": batch.prefixes["cu_seqlens_q"]}


def run_paged(batch, page_size=16, **options):
    k, v, arguments = paged(batch, page_size)
    return dualpath.varlen_attention(batch.q, k, v, **arguments, return_lse=True, **options)


def in_fp8(batch, dtype=E4M3, per_head=True):
    """(the batch in FP8, its descales, the values it stands for). Those are exact in BF16."""
    codes, values, descales, kv_heads = [], [], {}, batch.k.shape[1]
    for name, x, spans in zip("qkv", batch.qkv, (batch.q_spans, *[batch.k_spans] * 2), strict=True):
        descale = 2.0 ** torch.randint(-2, 1, (len(spans), kv_heads) if per_head else (1, 1))
        descales[f"{name}_descale"] = descale = descale.to(DEVICE)
        codes.append(x.to(dtype))
        values.append(codes[-1].bfloat16())
        for factors, (start, length) in zip(
            descale.expand(len(spans), kv_heads), spans, strict=True
        ):
            by_head = factors.repeat_interleave(x.shape[1] // kv_heads)
            values[-1][start : start + length] *= by_head[:, None]
    spans = batch.q_spans, batch.k_spans
    return Batch(*codes, *spans), descales, Batch(*values, *spans)


@pytest.mark.parametrize("page_size", [16, 64, 256])
@pytest.mark.parametrize(
    "options", [{"causal": True}, {"window": (21, 2), "softcap": 3.0}], ids=str
)
def test_pages_change_no_bit(path, page_size, options):
    batch = Batch.of(*LENGTHS)
    options = options | {"sinks": torch.randn(4, device=DEVICE)}
    assert_same(run_paged(batch, page_size, **options), batch.check(**options))


def test_bad_pages_and_lengths_are_clamped_and_named(path):
    q, (k, v) = Batch.of([2]).q, torch.randn(2, 3, 16, 2, 64, device=DEVICE).bfloat16()

    def run(pages, length, k=k, v=v):
        lengths = {"seqlens_q": ints([2]), "seqlens_k": ints([length])}
        return dualpath.varlen_attention(q, k, v, **lengths, page_table=ints([pages]))

    assert_same(run([-5, 2**30], 10**6), run([0, 2], 32))
    assert not run([0, 1], 20, k[:0], v[:0]).any()
    with dualpath.cross_check():
        with pytest.raises(ValueError, match=r"page_table\[0, 1\] is 3; k has 3 pages"):
            run([0, 3], 17)
        with pytest.raises(ValueError, match=r"seqlens_k\[0\] is 33"):
            run([0, 1], 33)
        assert_same(run([0, 3], 16), run([0], 16))


@pytest.mark.parametrize("dims", [(64, 64), (192, 128)], ids=str)
@pytest.mark.parametrize(("dtype", "per_head"), [(E4M3, True), (E5M2, False)], ids=str)
def test_fp8_is_attention_on_the_dequantized_inputs(path, dtype, per_head, dims):
    batch = Batch.of(*LENGTHS, dims=dims, rows=(60, 250))
    fp8, descales, values = in_fp8(batch, dtype, per_head)
    options = {"causal": True, "softcap": 5.0, "sinks": torch.randn(4, device=DEVICE)}
    result = fp8.run(**descales, **options)
    values.verify(result, **options)
    assert_same(run_paged(fp8, **descales, **options), result)


def test_descales_of_any_sign(path):
    fp8, descales, values = in_fp8(Batch.of(*LENGTHS))
    flipped = {name: -descale for name, descale in descales.items()} | {
        "k_descale": descales["k_descale"]
    }
    Batch(-values.q, values.k, -values.v, fp8.q_spans, fp8.k_spans).verify(fp8.run(**flipped))


@pytest.mark.parametrize("out_dtype", [E4M3, E5M2], ids=str)
def test_fp8_output_saturates_and_amax_comes_before_scaling(path, out_dtype):
    fp8, descales, values = in_fp8(Batch.of(*LENGTHS, rows=(60, None)))
    exact, info = values.oracle()[0], torch.finfo(out_dtype)
    scale = (2 * info.max / exact.abs().max()).float()
    out, _, amax = fp8.run(**descales, out_dtype=out_dtype, out_scale=scale, return_amax=True)
    assert out.dtype == out_dtype
    expected = (exact * scale).clamp(-info.max, info.max)
    torch.testing.assert_close(out.double(), expected, rtol=info.eps / 2, atol=info.max * 2**-10)
    torch.testing.assert_close(amax.double(), exact.abs().max(), rtol=2**-10, atol=0)


@pytest.mark.parametrize("dims", [(512, 512), (320, 264)], ids=str)
def test_head_sizes_up_to_512_train(path, dims):
    batch = Batch.of([70, 9], heads=(2, 1), dims=dims)
    batch.check(causal=True)
    batch.check_gradients(causal=True)


def test_the_cute_kernel_says_why_it_declines(pretend):
    pretend("sm_90")
    (fp8, descales, _), wide = in_fp8(Batch.of([9])), Batch.of([9], dims=(512, 512))
    for batch, options, reason in ((fp8, descales, "FP8"), (wide, {}, "head size is 512")):
        explanation = dualpath.explain("varlen_attention", *batch.qkv, **batch.prefixes, **options)
        assert explanation.path == "triton"
        assert reason in explanation.rejected["cute_attention_sm90"][0]


@pytest.mark.parametrize("name", ["out", "amax"])
def test_cross_check_covers_fp8_results(monkeypatch, name):
    fp8, descales, _ = in_fp8(Batch.of(*LENGTHS))
    options = {
        "out_dtype": E4M3,
        "out_scale": torch.tensor(64.0, device=DEVICE),
        "return_amax": True,
    }
    with dualpath.force("triton"), dualpath.cross_check():
        run_paged(fp8, **descales, **options)
        plant(
            monkeypatch, "triton", lambda x: getattr(x, name).copy_(getattr(x, name).float() * 0.7)
        )
        with pytest.raises(dualpath.CrossCheckError, match=f"\n{name}: "):
            run_paged(fp8, **descales, **options)


@pytest.mark.parametrize("with_out", [False, True])
def test_it_traces_whole(with_out):
    fp8, descales, _ = in_fp8(Batch.of(*LENGTHS))
    k, v, arguments = paged(fp8, 16)

    def attend(q, k, v, arguments):
        out = torch.ones_like(q, dtype=torch.float16) if with_out else None
        return dualpath.varlen_attention(q, k, v, **arguments, out=out, return_amax=True)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(*(f(fp8.q, k, v, arguments | descales) for f in (compiled, attend)))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_replay_follows_new_pages_lengths_and_descales():
    fp8, descales, values = in_fp8(Batch.of([3] * 300, [200] * 300))
    k, v, arguments = paged(fp8, 16)

    def run():
        with dualpath.force("triton"):
            return dualpath.varlen_attention(fp8.q, k, v, **arguments, **descales, return_lse=True)

    graph, result = capture(run)
    graph.replay()
    values.verify(result)
    arguments["page_table"].copy_(arguments["page_table"].roll(1, 0))
    arguments["seqlens_k"] -= 77
    descales["k_descale"] *= 3
    graph.replay()
    torch.cuda.set_sync_debug_mode("error")
    try:
        eager = run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(result, eager)


ONE = torch.ones(1, device=DEVICE)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"v": lambda v: v.bfloat16()}, TypeError, "v has dtype torch.bfloat16.*like q"),
        ({"k": lambda k: k.view(E5M2)}, TypeError, "k has dtype torch.float8_e5m2"),
        ({"k_descale": None}, ValueError, "k_descale is missing"),
        ({"v_descale": ONE.expand(2)}, ValueError, r"v_descale has shape \(2,\).*\(4, 2\)"),
        ({"q_descale": 1.0}, TypeError, "q_descale is a float"),
        ({"out_dtype": E4M3}, ValueError, "out_scale is missing"),
        ({"out_scale": ONE}, ValueError, "out_scale was given"),
        ({"out_dtype": torch.float32}, TypeError, "dtype is torch.float32"),
        ({"q": lambda q: q.requires_grad_()}, ValueError, "q requires grad.*no gradients"),
        (dict.fromkeys("qkv", lambda x: x.bfloat16()), ValueError, "q_descale was given"),
        (dict.fromkeys("kv", lambda x: x[:, :12]), ValueError, "12 tokens a page"),
        (dict.fromkeys("kv", lambda x: x[0]), ValueError, "must be .pages, tokens"),
        ({"page_table": lambda table: table[1:]}, ValueError, r"it must be \(4, pages"),
        ({"seqlens_k": None}, ValueError, "as seqlens_k"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    fp8, descales, _ = in_fp8(Batch.of(*LENGTHS))
    k, v, given = paged(fp8, 16)
    given |= {"q": fp8.q, "k": k, "v": v} | descales
    given |= {name: x(given[name]) if callable(x) else x for name, x in changes.items()}
    with pytest.raises(error, match=message):
        dualpath.varlen_attention(**given)


def test_flash_attn_signatures_take_pages_and_fp8(path):
    batch = Batch.of(*LENGTHS)
    k, v, given = paged(batch, 16)
    expected, table, prefixes = batch.run()[0], given.pop("page_table"), batch.prefixes.values()
    assert_same(
        flash_attn.flash_attn_varlen_func(batch.q, k, v, *prefixes, 40, 150, block_table=table),
        expected,
    )
    given["seqused_k"] = given.pop("seqlens_k")
    assert_same(
        flash_attn_4.flash_attn_varlen_func(batch.q, k, v, page_table=table, **given)[0], expected
    )

    fp8, descales, _ = in_fp8(Batch.of([20, 20]))
    dense = [x.unflatten(0, (2, 20)) for x in fp8.qkv]
    out = flash_attn_3.flash_attn_func(*dense, v_descale=descales["v_descale"])
    assert_same(out.flatten(0, 1), fp8.run(**descales | {"q_descale": ONE, "k_descale": ONE})[0])


def turned(x, positions, angles, interleaved):
    """Rotary embedding of the first half of the features, as complex multiplication."""
    pairs = torch.arange(32).view(16, 2) if interleaved else torch.arange(32).view(2, 16).T
    product = (
        torch.view_as_complex(x[..., pairs].float().contiguous())
        * (1j * angles[positions]).exp()[:, :, None]
    )
    result = x.clone()
    result[..., pairs] = torch.view_as_real(product).to(x.dtype)
    return result


@pytest.mark.parametrize("interleaved", [None, True, False])
@pytest.mark.parametrize("with_pages", [False, True])
def test_kvcache_appends_and_attends(with_pages, interleaved):
    before, positions = ints([15, 0]), ints([[15, 16, 17], [0, 1, 2]])
    q, k, v = (torch.randn(2, 3, heads, 64, device=DEVICE).bfloat16() for heads in (4, 2, 2))
    whole = torch.randn(2, 2, 32, 2, 64, device=DEVICE).bfloat16()
    table = ints([[3, 2], [1, 0]]) if with_pages else None
    caches = whole.view(2, 4, 16, 2, 64).flip(1) if with_pages else whole.clone()
    angles, rotary, seen = 6 * torch.rand(32, 16, device=DEVICE), {}, [q, k]
    if interleaved is not None:
        rotary = {
            "rotary_cos": angles.cos(),
            "rotary_sin": angles.sin(),
            "rotary_interleaved": interleaved,
        }
        seen = [turned(x, positions, angles, interleaved) for x in seen]

    out = flash_attn.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=before, block_table=table, causal=True, **rotary
    )
    whole[:, ints([[0], [1]]), positions] = torch.stack([seen[1], v])
    torch.testing.assert_close(caches.flip(1).view_as(whole) if with_pages else caches, whole)
    expected = dualpath.attention(seen[0], *whole, seqlens_k=before + 3, causal=True)
    torch.testing.assert_close(out, expected, atol=2**-7, rtol=2**-7)


@pytest.mark.skipif(HAS_GPU, reason="a failed index check would end the CUDA context")
@pytest.mark.parametrize(("length", "page"), [(16, 0), (-1, 0), (0, -1), (0, 2)])
def test_kvcache_writes_nothing_outside_its_pages(length, page):
    caches, new = torch.zeros(2, 2, 16, 1, 8).half(), torch.ones(1, 1, 1, 8).half()
    with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
        flash_attn.flash_attn_with_kvcache(
            new, *caches, new, new, cache_seqlens=length, block_table=ints([[page]])
        )
    assert not caches.any()


@pytest.mark.parametrize("name", ["cache_batch_idx", "cache_leftpad", "alibi_slopes"])
def test_kvcache_refuses_by_name(name):
    x = torch.zeros(1, 1, 1, 8).half()
    with pytest.raises(dualpath.UnsupportedError, match=name):
        flash_attn.flash_attn_with_kvcache(x, x, x, **{name: torch.zeros(1)})
