"""Where sequences lie: every way to say it, rows in no sequence, and bad values."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dualpath
from dualpath.specs import attention_metadata as layout
from tests.support import (
    DEVICE,
    HAS_GPU,
    TUNED_HEAD_DIMS,
    Batch,
    assert_same,
    ints,
    live_rows,
    on_gpu,
    prefix,
)

FORMS = ["lengths", "prefix", "slots"]


def described(side, form, lengths, dtype):
    """(spans, arguments) of one side."""
    slots = [length + 5 * (form == "slots") for length in lengths]
    arguments = {
        f"cu_seqlens_{side}": prefix(slots, 0, dtype),
        f"seqlens_{side}": ints(lengths, dtype),
    }
    if form != "slots":
        del arguments[f"seqlens_{side}" if form == "prefix" else f"cu_seqlens_{side}"]
    return list(zip(itertools.accumulate(slots, initial=0), lengths, strict=False)), arguments


@pytest.mark.parametrize(("q_form", "k_form"), list(itertools.product(FORMS, FORMS)))
def test_each_side_has_its_own_form(path, q_form, k_form):
    q_spans, queries = described("q", q_form, [70, 0, 9], torch.int32)
    k_spans, keys = described("k", k_form, [30, 4, 101], torch.int64)
    Batch.at(q_spans, k_spans, rows=(100, 160)).check(queries | keys, causal=True)


@pytest.mark.parametrize("form", FORMS)
def test_keys_default_to_the_queries_form(path, form):
    spans, queries = described("q", form, [70, 0, 9], torch.int64)
    Batch.at(spans, spans, rows=(100, 100)).check(queries)


@pytest.mark.parametrize("bases", [(1000, 7000), (-50, 2**40)])
def test_prefix_bases_are_subtracted(path, bases):
    batch = Batch.of([20, 70], [90, 11])
    based = {
        "cu_seqlens_q": prefix([20, 70], bases[0]),
        "cu_seqlens_k": prefix([90, 11], bases[1], torch.int64),
    }
    assert_same(batch.run(based), batch.check())


def test_absolute_rows(path):
    batch = Batch.at([(13, 20), (33, 70)], [(100, 90), (190, 11)])
    batch.check(
        {
            "cu_seqlens_q": ints([13, 33, 103]),
            "cu_seqlens_k": ints([100, 190, 201]),
            "rebase": False,
        }
    )


def test_strided_lengths(path):
    batch = Batch.of([20, 70], [9, 9])
    lengths = {"cu_seqlens_q": ints([5, 0, 5, 20, 5, 90])[1::2], "seqlens_k": ints([9]).expand(2)}
    assert_same(batch.run(lengths), batch.run())


@pytest.mark.parametrize("dims", TUNED_HEAD_DIMS, ids=str)
def test_nan_tail_equals_zero_tail(path, dims):
    batch = Batch.of([200, 150, 47], heads=(2, 1), dims=dims, rows=(640, 640))
    with_nan = batch.check(causal=True)
    batch.q, batch.k, batch.v = (x.nan_to_num() for x in batch.qkv)
    assert_same(batch.run(causal=True), with_nan)


@pytest.mark.parametrize("dims", TUNED_HEAD_DIMS, ids=str)
def test_partly_used_cache_slots(path, dims):
    used = [32, 64, 96, 48]
    k_spans = [(128 * i, length) for i, length in enumerate(used)]
    batch = Batch.at([(i, 1) for i in range(4)], k_spans, dims=dims, rows=(4, 512))
    batch.check(
        {"seqlens_q": ints([1] * 4), "cu_seqlens_k": prefix([128] * 4), "seqlens_k": ints(used)}
    )


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("name", "qkv")
def test_one_sequence_cannot_poison_another(path, name, poison):
    batch = Batch.of([37, 50, 21])
    expected, _ = batch.run()
    getattr(batch, name)[37:87] = poison
    out, _ = batch.run()
    assert not out[37:87].isfinite().any()
    assert_same((out[:37], out[87:]), (expected[:37], expected[87:]))


@pytest.mark.parametrize("dims", [*TUNED_HEAD_DIMS, (40, 24)], ids=str)
def test_out_keeps_rows_in_no_sequence(path, dims):
    spans, lengths = described("q", "slots", [70, 0, 9], torch.int32)
    batch = Batch.at(spans, spans, dims=dims, rows=(130, 130))
    expected, expected_lse = batch.check(lengths)
    buffer = torch.full((130, 5, dims[1] + 8), 7, dtype=torch.bfloat16, device=DEVICE)
    wanted, target = buffer.clone(), buffer[:, :4, : dims[1]]
    live = live_rows(spans, 130)
    wanted[live, :4, : dims[1]] = expected[live]
    out, lse = batch.run(lengths, out=target)
    assert out is target
    assert_same((buffer, lse), (wanted, expected_lse))


def test_sequences_without_keys(path):
    out, lse = Batch.of([30, 20, 10], [0, 83, 77]).check()
    assert not out[:30].any()
    assert (lse[:, :30] == -math.inf).all()


@pytest.mark.parametrize(
    ("q_lengths", "k_lengths", "rows"),
    [
        ([5, 9], [0, 0], (14, 0)),
        ([], [], (6, 6)),
        ([], [], (0, 0)),
        ([0], [7], (0, 7)),
        ([0, 0], [0, 0], (3, 3)),
    ],
    ids=str,
)
def test_empty_inputs(path, q_lengths, k_lengths, rows):
    batch = Batch.of(q_lengths, k_lengths, rows=rows)
    batch.check()
    batch.check({"seqlens_q": ints(q_lengths), "seqlens_k": ints(k_lengths)})


@pytest.mark.parametrize(("entries", "queries", "keys"), [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_empty_dense_inputs(path, entries, queries, keys):
    q, k = (torch.randn(entries, rows, 2, 64, device=DEVICE).half() for rows in (queries, keys))
    out, lse = dualpath.attention(q, k, k, return_lse=True)
    assert_same(
        (out, lse),
        (torch.zeros_like(q), torch.full((entries, 2, queries), -math.inf, device=DEVICE)),
    )


BAD_VALUES = {
    "decreasing": ({"cu_seqlens_q": [0, 40, 10, 60]}, [(0, 40), (40, 0), (40, 20)]),
    "past the end": ({"cu_seqlens_q": [0, 40, 2**31 - 1, 2**50]}, [(0, 40), (40, 24), (64, 0)]),
    "before the start": ({"cu_seqlens_q": [-9, 5, 20], "rebase": False}, [(0, 5), (5, 15)]),
    "below the base": ({"cu_seqlens_q": [30, 0, 40]}, [(0, 0), (0, 10)]),
    "all below the first": (
        {"cu_seqlens_q": [50] + [0] * 69 + [60], "rebase": False},
        [(50, 0)] * 69 + [(50, 10)],
    ),
    "negative length": ({"seqlens_q": [10, -7, 20]}, [(0, 10), (10, 0), (10, 20)]),
    "total too large": (
        {"seqlens_q": [50, 2**31 - 1, 2**62, 5]},
        [(0, 50), (50, 14), (64, 0), (64, 0)],
    ),
    "longer than its slot": (
        {"cu_seqlens_q": [0, 10, 30], "seqlens_q": [25, 5]},
        [(0, 10), (10, 5)],
    ),
}


@pytest.mark.parametrize("name", BAD_VALUES)
def test_bad_values_are_clamped(path, name):
    values, spans = BAD_VALUES[name]
    lengths = {
        key: value if key == "rebase" else ints(value, torch.int64) for key, value in values.items()
    }
    batch = Batch.at(spans, spans, rows=(64, 64))
    batch.check(lengths)
    with dualpath.cross_check(), pytest.raises(ValueError, match=r"seqlens_q\[\d+\] is"):
        batch.run(lengths)


def test_bad_dense_lengths_are_clamped(path):
    q, k, v = (x.unflatten(0, (2, -1)) for x in Batch.of([20, 20]).qkv)
    out = dualpath.attention(q, k, v, seqlens_q=ints([99, -1]))
    assert_same(out, dualpath.attention(q, k, v, seqlens_q=ints([20, 0])))


@pytest.mark.parametrize("dtype", [torch.bfloat16, on_gpu(torch.float16)], ids=str)
@pytest.mark.parametrize("dims", TUNED_HEAD_DIMS, ids=str)
def test_more_work_tiles_than_one_wave(path, dims, dtype):
    count, longest = (160, 420) if HAS_GPU else (7, 40)
    q_lengths, k_lengths = (torch.randint(longest, (count,)).tolist() for _ in range(2))
    k_lengths[::9] = [0] * len(k_lengths[::9])
    batch = Batch.of(q_lengths, k_lengths, heads=(8, 4), dims=dims, dtype=dtype)
    result = batch.check(causal=True)
    assert_same(batch.run(causal=True), result)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_80000_sequences(kernel_path, allocations, form):
    _, lengths = described("q", form, [16] * 80_000, torch.int32)
    slots = torch.randn(3, 80_000, 21 if form == "slots" else 16, 2, 64, device=DEVICE).bfloat16()
    out = dualpath.varlen_attention(*slots.flatten(1, 2), **lengths).view(slots.shape[1:])
    q, k, v = slots[:, :, :16].float().transpose(2, 3)
    expected = ((q @ k.mT / 8).softmax(-1) @ v).transpose(1, 2)
    torch.testing.assert_close(out[:, :16].float(), expected, atol=2**-6, rtol=2**-8)
    assert not out[:, 16:].any()


@pytest.mark.gpu
def test_long_sequence_whose_heads_go_in_sections(kernel_path, allocations):
    Batch.of([300, 130], [40_000, 20_000], heads=(10, 5), dims=(128, 128)).check(causal=True)


def test_work_is_ordered_longest_first_in_two_queues(kernel_path, allocations):
    q_lengths, k_lengths = [1, 70, 0, 70, 1, 70], [20, 130, 90, 300, 250, 190]
    Batch.of(q_lengths, k_lengths, heads=(2, 1)).run()
    words = allocations[0].tolist()
    assert len(words) == layout.workspace_words(6)
    assert words[layout.order_offset(6) :][:6] == [3, 5, 1, 4, 0, 2]
    assert words[layout.QUEUE_FIRST :][:2] == [0, 3]
    ends = words[layout.work_ends_offset(6) :]
    assert words[layout.QUEUE_END :][:2] == [ends[2], ends[5]]
    assert words[layout.LIVE_ROWS] == sum(q_lengths)


LENGTH = st.one_of(st.integers(0, 3), st.integers(0, 450 if HAS_GPU else 90))
BOUND = st.one_of(st.none(), st.integers(0, 150))


@given(
    sequences=st.lists(st.tuples(LENGTH, LENGTH, st.integers(0, 9)), min_size=1, max_size=5),
    window=st.tuples(BOUND, BOUND),
    align=st.sampled_from(["bottom_right", "top_left"]),
    dims=st.sampled_from(TUNED_HEAD_DIMS),
)
def test_any_lengths_stay_within_the_rounding_bound(path, sequences, window, align, dims):
    torch.manual_seed(0)
    q_lengths, k_lengths, gaps = zip(*sequences, strict=True)
    arguments, spans, rows = {}, [], []
    for side, lengths in (("q", q_lengths), ("k", k_lengths)):
        edges = prefix([length + gap for length, gap in zip(lengths, gaps, strict=True)])
        arguments |= {f"cu_seqlens_{side}": edges, f"seqlens_{side}": ints(lengths)}
        spans.append(list(zip(edges.tolist(), lengths, strict=False)))
        rows.append(int(edges[-1]))
    batch = Batch.at(*spans, dims=dims, rows=rows)
    out, lse = batch.run(arguments, window=window, align=align)
    exact, exact_lse = batch.oracle(window=window, align=align)
    batch.v = batch.v.abs()
    magnitude, _ = batch.oracle(window=window, align=align)
    # Weights and output are each rounded once, by at most half a step.
    assert ((out - exact).abs() <= 2**-8 * (magnitude + exact.abs())).all()
    torch.testing.assert_close(lse.double(), exact_lse, atol=2e-5, rtol=0)
