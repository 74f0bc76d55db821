"""`append_kv`'s results, arguments and place in a decode step."""

import pytest
import torch

import dualpath
from tests.support import DEVICE, HAS_GPU, assert_same, capture, ints, launches, opcheck, sanitize
from tests.support.rotary import (
    BF16,
    E4M3,
    assert_rounded,
    caches,
    check_append,
    check_packed,
    check_slots,
    normal,
    rotated,
    tables,
)


def step(dtype=BF16):
    """Two new tokens for each of three sequences, in pages of 16."""
    buffer, given = caches(7, 16, 2, 64, dtype=dtype)
    given |= {"k": normal(3, 2, 2, 64), "v": normal(3, 2, 2, 64), "q": normal(3, 2, 8, 64)}
    given |= {"seqlens": ints([15, 0, 30]), "page_table": ints([[4, 1], [0, -1], [6, 2]])}
    if dtype != BF16:
        given |= {f"{x}_descale": torch.rand(3, 2, device=DEVICE) + 0.01 for x in "kv"}
    return buffer, given | tables(32, 64)


_PLACES = [(4, 15), (1, 0), (0, 0), (0, 1), (2, 14), (2, 15)]


@pytest.mark.parametrize(
    ("dtype", "interleaved"), [(BF16, False), (E4M3, False), (torch.float8_e5m2, True)]
)
def test_slots(path, dtype, interleaved):
    check_slots(dtype, interleaved)


@pytest.mark.parametrize(("batch", "advance_q"), [(1, True), (31, True), (32, False), (70, True)])
def test_packed_sequences(path, batch, advance_q):
    check_packed(batch, advance_q)


@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_dense_sequences_with_positions_and_queries_of_their_own(path, dtype):
    buffer, given = step(dtype)
    given |= {"positions": ints([3, 20, 7], torch.int64), "q": normal(3, 5, 4, 64)}
    q, totals = check_append(buffer, given, _PLACES, [3, 4, 20, 21, 7, 8])
    positions = given["positions"][:, None] + ints(range(5))
    assert_rounded(q, rotated(given["q"], positions, cos=given["cos"], sin=given["sin"]))
    assert_same(totals, ints([17, 2, 32]))


def test_without_a_table_each_sequence_has_its_own_page(path):
    buffer, given = caches(3, 5, 2, 64)
    given |= {"k": normal(2, 2, 2, 64), "v": normal(2, 2, 2, 64), "seqlens": ints([4, 1])}
    q, totals = check_append(buffer, given, [(0, 4), None, (1, 1), (1, 2)])
    assert q is None and totals.tolist() == [6, 3]


def test_nan_and_infinity_in_fp8(path):
    _, given = caches(1, 1, 1, 8, dtype=E4M3)
    new = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0, 1e-9, 896, 900, -2], device=DEVICE)
    descales = dict.fromkeys(("k_descale", "v_descale"), torch.tensor(2.0, device=DEVICE))
    new = new.to(BF16)[None, None]
    dualpath.append_kv(**given, k=new, v=-new, slots=ints([0]), **descales)
    assert given["k_cache"].view(torch.uint8).flatten().tolist() == [
        *(0x7F, 0x7E, 0xFE, 0x80, 0x00, 0x7E, 0x7E, 0xB8)
    ]
    assert given["v_cache"].view(torch.uint8)[0, 0, 0, 0] == 0x7F


def test_empty_inputs(path):
    buffer, given = step()
    before = buffer.clone()
    no_tokens = given | {x: given[x][:, :0] for x in "kvq"}
    assert_same(dualpath.append_kv(**no_tokens)[1], given["seqlens"])
    no_batch = given | {x: given[x][:0] for x in (*"kvq", "seqlens", "page_table")}
    assert dualpath.append_kv(**no_batch)[1].shape == (0,)
    packed = {x: given[x][0] for x in "kvq"} | {"cu_seqlens": ints([0])}
    assert_same(dualpath.append_kv(**no_batch | packed)[0], packed["q"])
    dualpath.append_kv(**given | {"page_table": given["page_table"][:, :0]})
    dualpath.append_kv(**given | {x: given[x][:0] for x in ("k_cache", "v_cache")})
    assert_same(buffer, before)


def test_new_tokens_may_lie_in_the_cache(path):
    _, given = caches(1, 5, 2, 64)
    k, v = (cache[0, :4] for cache in given.values())
    expected = k.clone(), v.clone()
    dualpath.append_kv(**given, k=k, v=v, slots=ints([1, 2, 3, 4]))
    assert_same([cache[0, 1:] for cache in given.values()], list(expected))


def test_it_is_one_launch_on_the_caches_themselves(monkeypatch):
    launched = launches.record_launches(monkeypatch)
    _, given = step()
    dualpath.append_kv(**given)
    ((_, arguments),) = launched
    assert {given[x].data_ptr() for x in ("k_cache", "v_cache")} <= set(arguments)
    assert given["k_cache"]._version > 0


def test_debug_mode_lets_padding_pass(kernel_path):
    _, given = caches(1, 4, 2, 64)
    new = normal(5, 2, 64)
    with dualpath.cross_check():
        dualpath.append_kv(**given, k=new, v=new, slots=ints([0, -1, 3, 0, 0]))
    assert_same(given["k_cache"][0, 3], new[2])


def test_autocast_casts_the_new_tokens():
    buffer, given = step()
    expected = dualpath.append_kv(**given), buffer.clone()
    buffer[2, :, 0] = 0
    with torch.autocast(DEVICE.type, BF16):
        results = dualpath.append_kv(**given | {x: given[x].float() for x in "kvq"})
    assert_same((results, buffer), expected)


def test_opcheck_and_compile(kernel_path):
    buffer, given = step()
    separate = {x: given[x].clone() for x in ("k_cache", "v_cache")}
    opcheck("append_kv", kernel_path, **given | separate)
    slots = ints([[79, 16], [0, 1], [46, 47]])
    opcheck("append_kv", kernel_path, **separate, k=given["k"], v=given["v"], slots=slots)

    def append(buffer):
        k_cache, v_cache = buffer[1:-1].transpose(1, 2).split(64, -1)
        q, totals = dualpath.append_kv(**given | {"k_cache": k_cache, "v_cache": v_cache})
        return q, totals, k_cache[1, 0] + v_cache[1, 0]

    torch._dynamo.reset()
    backend, other = "inductor" if HAS_GPU else "aot_eager", buffer.clone()
    compiled = torch.compile(append, fullgraph=True, dynamic=True, backend=backend)
    assert_same((compiled(other), other), (append(buffer), buffer))


@pytest.mark.gpu
def test_a_captured_decode_step_follows_its_lengths(kernel_path):
    buffer, given = step()

    def decode():
        q, totals = dualpath.append_kv(**given)
        return dualpath.varlen_attention(
            q.flatten(0, 1), given["k_cache"], given["v_cache"], seqlens_q=two, seqlens_k=totals,
            page_table=given["page_table"], causal=True,
        )  # fmt: skip

    two = ints([2, 2, 2])
    graph, out = capture(decode)
    for lengths in ([3, 9, 15], [20, 1, 0]):
        given["seqlens"].copy_(ints(lengths))
        given["k"].normal_()
        before = buffer.clone()
        graph.replay()
        after = buffer.clone()
        buffer.copy_(before)
        assert_same((out, after), (decode(), buffer))


@pytest.mark.gpu
@pytest.mark.huge
def test_offsets_beyond_32_bits(kernel_path, gigabytes):
    cache, new = (
        torch.zeros(2, 1 << 16 | 1, 16, 16, 128, dtype=BF16, device=DEVICE),
        normal(1, 16, 128),
    )
    dualpath.append_kv(*cache, new, new, ints([1 << 20 | 15]))
    assert_same(cache[:, -1, -1], new.expand(2, -1, -1))


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_memcheck(kernel_path):
    sanitize("memcheck", "rotary", kernel_path)


_BY_SLOTS = {"seqlens": None, "page_table": None, "slots": [[0, 1]] * 3, "positions": [0, 1]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": lambda x: x.float()}, "k has dtype torch.float32"),
        ({"v": lambda x: x.half()}, "v has dtype torch.float16; .*like k"),
        ({"v": lambda x: x[:, :1]}, r"v has shape \(3, 1, 2, 64\)"),
        ({"q": lambda x: x[:2]}, "q has shape .* seqlens gives 3 sequences"),
        ({"q": lambda x: x[0]}, "cu_seqlens_q is missing"),
        ({"q": lambda x: x[..., :32]}, "one angle for each rotated pair of q's 32 features"),
        ({"k": lambda x: x.requires_grad_()}, "k requires grad, but append_kv has no gradients"),
        ({"k_cache": lambda x: x[:, :, :1]}, "k_cache has shape .* with k's heads"),
        ({"k_cache": lambda x: x.to(E4M3)}, "v_cache has dtype torch.bfloat16; .*like k_cache"),
        ({"v_cache": lambda x: x[:1].expand(x.shape)}, "must not share memory"),
        (dict.fromkeys(("k_cache", "v_cache"), lambda x: x.to(E4M3)), "k_descale is missing"),
        ({"v_descale": [1]}, "v_descale was given, but k_cache is torch.bfloat16"),
        ({"slots": [[0, 1]] * 3}, "exactly one of slots and seqlens"),
        ({"sin": None}, "give both, or neither"),
        ({"cos": None, "sin": None}, "q was given without cos and sin"),
        ({"cu_seqlens": [0, 2, 4, 6]}, "cu_seqlens was given, but k is dense"),
        ({"page_table": lambda x: x[:2]}, r"page_table has shape \(2, 2\)"),
        (_BY_SLOTS | {"positions": None}, "positions is missing"),
        (_BY_SLOTS | {"advance_q": False}, "advance_q=False was given with slots"),
        (_BY_SLOTS | {"page_table": [[0]] * 3}, "page_table was given with slots"),
        # Only debug mode reads the values that follow.
        (_BY_SLOTS | {"slots": [[0, 1], [-1, 112], [2, 3]]}, r"slots\[1, 1\] is 112; .* 112 slots"),
        ({"seqlens": [15, -1, 30]}, r"seqlens\[1\] is -1"),
        ({"seqlens": [15, 0, 31]}, r"seqlens\[2\] is 31, which puts k\[2, 1\] in row 32, outside"),
        ({"seqlens": [15, 15, 30]}, r"page_table\[1, 1\] is -1; k_cache has 7 pages"),
        ({"positions": [0, 31, 0]}, r"k\[1, 1\] is at position 32; cos has 32 rows"),
        ({"q": lambda x: x[0], "cu_seqlens_q": [0, 2, 1, 2]}, r"cu_seqlens_q\[2\] is 1, after 2"),
        ({"q": lambda x: x[0], "cu_seqlens_q": [0, 1, 2, 3]}, r"\[3\] is 3; q has 2 rows"),
    ],
)
def test_bad_input_is_named(changes, message):
    _, given = step()
    for name, x in changes.items():
        given[name] = x(given[name]) if callable(x) else ints(x) if isinstance(x, list) else x
    with dualpath.cross_check(), pytest.raises((TypeError, ValueError), match=message):
        dualpath.append_kv(**given)
