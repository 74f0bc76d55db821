"""Key ranges, ALiBi, dropout, windows off the diagonal and any page size, on every kernel."""

import math

import pytest
import torch

import dualpath
from dualpath.runtime import architectures
from tests.support import DEVICE, HAS_GPU, Batch, assert_same, features, ints, slow_on_cpu
from tests.support.features import RULES, ranges_of, slopes_of
from tests.support.serving import FP8, MXFP8, PLAIN, Flavour

path = features.path

QUERIES = [700, 1, 64, 193, 129, 0, 385, 17] if HAS_GPU else [150, 1, 0, 33]
KEYS = [733, 2900, 64, 192, 0, 5, 1281, 81] if HAS_GPU else [290, 1100, 5, 20]
HEADS = (8, 2) if HAS_GPU else (2, 1)
STATE = [0x1234_5678_9ABC_DEF0, -(2**40) - 7]


def check(batch, deterministic=False, **options):
    batch.check(**options)
    batch.check_gradients(deterministic=deterministic, **options)


def everything(batch):
    return {
        "key_ranges": ranges_of(batch, RULES["prefix"]),
        "alibi_slopes": slopes_of(len(batch.q_spans), batch.q.shape[1]),
        "dropout": 0.3,
        "rng_state": ints(STATE, torch.int64),
    }


@pytest.mark.parametrize("rule", [x if x == "reversed" else slow_on_cpu(x) for x in RULES])
def test_key_ranges(path, rule):
    batch = Batch.of(QUERIES, KEYS, heads=HEADS)
    check(batch, key_ranges=ranges_of(batch, RULES[rule]))


@pytest.mark.parametrize("rule", [slow_on_cpu("anywhere"), slow_on_cpu("reversed")])
def test_key_ranges_within_a_window_with_deterministic_gradients(path, rule):
    batch = Batch.of(QUERIES, KEYS, heads=(3, 1), dims=(128, 128))
    options = {"key_ranges": ranges_of(batch, RULES[rule]), "window": (200, 90)}
    check(batch, deterministic=True, **options)
    upstream = batch.upstream()
    assert_same(*(batch.gradients(upstream, deterministic=True, **options) for _ in range(2)))


def test_tiles_outside_every_range_are_not_read(path):
    batch = Batch.of([20], [900], heads=HEADS)
    options = {"key_ranges": ints([[384, 512]]).expand(20, 2)}
    upstream = batch.upstream()

    def results():
        return *batch.run(**options), *batch.gradients(upstream, **options)

    clean = results()
    for x in (batch.k, batch.v):
        x[:384] = x[512:] = math.nan
    for ours, expected in zip(results(), clean, strict=True):
        torch.testing.assert_close(ours, expected)


def test_dense_key_ranges_of_any_integer_type_and_strides(path):
    batch = Batch.of([40, 40], [90, 90], heads=HEADS)
    ranges = ints([[-(2**40), 17], [2**32 + 3, 2**40]], torch.int64).T.contiguous().T
    dense = [x.unflatten(0, (2, -1)) for x in batch.qkv]
    same_in_32_bits = ints([[0, 0], [17, 0]]).T
    expected = batch.check(key_ranges=same_in_32_bits.repeat_interleave(40, 0))[0]
    for given in (ranges, same_in_32_bits):
        out = dualpath.attention(*dense, key_ranges=given[:, None].expand(2, 40, 2))
        assert_same(out.flatten(0, 1), expected)


@pytest.mark.parametrize(
    "window", [(None, -1), slow_on_cpu((-3, 40)), slow_on_cpu((150, -100))], ids=str
)
def test_windows_that_leave_out_the_diagonal(path, window):
    batch = Batch.of(QUERIES, [n % 400 for n in KEYS], heads=HEADS)
    check(batch, deterministic=True, window=window, causal=window[0] is None)


@pytest.mark.parametrize(
    ("heads", "options"),
    [
        (HEADS, {"causal": True}),
        slow_on_cpu((3, 3), {"align": "top_left"}),
        slow_on_cpu((16, 1), {"softcap": 5.0, "window": (300, 20)}),
    ],
    ids=str,
)
def test_alibi(path, heads, options):
    batch = Batch.of(QUERIES, [n % 800 for n in KEYS], heads=heads)
    check(batch, alibi_slopes=slopes_of(2 * heads[0])[::2], **options)


@pytest.mark.parametrize(
    ("heads", "dims", "options"),
    [
        (HEADS, (64, 64), {"dropout": 0.1}),
        slow_on_cpu((3, 3), (128, 128), {"dropout": 0.9, "causal": True}),
        slow_on_cpu((14, 2), (96, 96), {"dropout": 0.5, "window": (101, 7)}),
    ],
    ids=str,
)
def test_dropout(path, heads, dims, options):
    batch = Batch.of(QUERIES, KEYS, heads=heads, dims=dims)
    check(batch, rng_state=ints(STATE, torch.int64), **options)


def test_dropout_of_everything(path):
    batch = Batch.of([30], heads=HEADS)
    out, lse = batch.run(dropout=1.0)
    assert not out.any()
    torch.testing.assert_close(lse, batch.run(dropout=0.5)[1])


@pytest.mark.parametrize(
    ("heads", "dims"),
    [
        slow_on_cpu((8, 2), (128, 128)),
        slow_on_cpu((5, 1), (192, 128)),
        slow_on_cpu((2, 2), (256, 256)),
    ],
    ids=str,
)
def test_everything_at_once(path, heads, dims):
    batch = Batch.of(QUERIES, KEYS, heads=heads, dims=dims, dtype=torch.float16)
    sinks = torch.randn(heads[0], device=DEVICE)
    check(batch, softcap=8.0, sinks=sinks, window=(600, None), **everything(batch))


@pytest.mark.parametrize(
    "flavour",
    [
        PLAIN._replace(page_size=1),
        slow_on_cpu(PLAIN._replace(page_size=48)),
        slow_on_cpu(Flavour(torch.float16, (72, 200), page_size=1000)),
        slow_on_cpu(FP8._replace(page_size=3)),
    ],
    ids=str,
)
def test_any_page_size(path, flavour):
    case = flavour.case(QUERIES[1:], KEYS[1:], HEADS)
    case.check(path, causal=True)
    case.check(path, window=(77, 0))


@pytest.mark.parametrize(
    "flavour", [slow_on_cpu(x) for x in (PLAIN._replace(page_size=64), FP8, MXFP8)], ids=str
)
def test_key_ranges_and_alibi_when_serving(path, flavour):
    if flavour.microscaled and architectures.of(DEVICE).family.mma == "mma.sync":
        pytest.skip("the warp-MMA kernel takes no MXFP8")
    case = flavour.case(QUERIES, KEYS, HEADS)
    ranges = ranges_of(case.values, RULES["left padding"])
    case.check(path, causal=True, key_ranges=ranges, alibi_slopes=slopes_of(HEADS[0]))


def test_left_padding_in_a_paged_cache_may_hold_nan(path):
    case = PLAIN._replace(page_size=64).case([1], [300], HEADS)
    options = {"key_ranges": ints([[37, 300]]).expand(len(case.values.q), 2)}
    for name in "kv":
        case.given[name][case.given["page_table"][0, 0], :37] = math.nan
    case.check(path, **options)
