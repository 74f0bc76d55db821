"""What holds for every flavour of serving: FP8, MXFP8, head size 512 and pages."""

import random

import pytest
import torch

from tests.support import assert_same, capture, no_synchronisation, sanitize
from tests.support.guarded_memory import guarded
from tests.support.serving import FLAVOURS, KINDS, MXFP8, flavours

# A prefill, a chunk of one, decodes, no keys, no queries, and more queries than keys.
QUERIES, KEYS = [150, 33, 1, 1, 3, 0, 20], [150, 270, 129, 64, 0, 40, 7]


def without_poison(name, x):
    if x.dtype == torch.uint8:
        return x.masked_fill(x == 255, 127)
    return x.float().nan_to_num(0.0).to(x.dtype) if name in "qkv" else x


@flavours(FLAVOURS, without_gpu=[MXFP8])
def test_nan_in_tails_and_padding_changes_no_bit(path, flavour):
    case = flavour.case(QUERIES[1:], KEYS[1:])
    result = case.check(path, causal=True)
    case.given = {name: without_poison(name, x) for name, x in case.given.items()}
    assert_same(case.run(causal=True), result)


@flavours(FLAVOURS)
@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"window": (45, 3)}, {"causal": True, "align": "top_left"}],
    ids=str,
)
def test_masks(path, flavour, options):
    flavour.case(QUERIES, KEYS).check(path, **options)


@flavours(KINDS)
def test_softcap_with_a_window_and_a_group_of_three(path, flavour):
    flavour.case([40, 2], [190, 300], heads=(3, 1)).check(path, window=(50, 0), softcap=3.0)


@flavours(KINDS)
def test_token_major_lse_and_out(path, flavour):
    case = flavour.case(QUERIES, KEYS)
    out, lse = case.run()
    buffer = torch.full_like(out, 7)
    assert_same(case.run(out=buffer, lse_layout="token_major")[1], lse.T)
    assert_same(buffer, out.masked_fill((-torch.inf == lse.T)[..., None], 7))


@flavours(FLAVOURS, without_gpu=KINDS)
@pytest.mark.parametrize("empty_buffer", [False, True])
def test_no_keys(path, flavour, empty_buffer):
    case = flavour.case([3, 1], [0, 0])
    if empty_buffer:
        case.given |= {name: case.given[name][:0] for name in "kv"}
    out, lse = case.run()
    assert not out.any()
    assert_same(lse, case.values.oracle(sinks=case.given["sinks"])[1].float())


@flavours(FLAVOURS)
def test_more_work_tiles_than_one_wave(kernel_path, flavour, allocations):
    rng = random.Random(0)
    queries = [rng.choice([1, 1, 5, 70, 200]) for _ in range(60)]
    keys = [length + rng.randrange(400) for length in queries]
    flavour.case(queries, keys, heads=(32, 8)).check(kernel_path, causal=True)


@flavours(FLAVOURS)
def test_a_replay_follows_every_tensor_rewritten_in_place(kernel_path, flavour, allocations):
    lengths = [([9, 1, 1], [9, 200, 64]), ([1, 0, 140], [3000, 5, 900]), ([2, 1, 1], [0, 2100, 1])]
    cases = [flavour.case(*pair, room=(140, 3000)) for pair in (lengths[0], *lengths)]
    graph, result = capture(lambda: cases[0].run(causal=True))
    for case in cases[1:]:
        for name, tensor in cases[0].given.items():
            tensor.copy_(case.given[name])
        for tensor in result:
            tensor.fill_(torch.nan)
        graph.replay()
        assert_same(result, case.check(kernel_path, causal=True))


@flavours(FLAVOURS)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_synchronisation(kernel_path, flavour):
    case = flavour.case([1, 70], [2500, 70])
    with no_synchronisation():
        result = case.run()
    case.verify(kernel_path, result)


@flavours(FLAVOURS)
@pytest.mark.parametrize("at_end", [False, True])
def test_nothing_is_read_beside_the_tensors(kernel_path, flavour, at_end):
    case = flavour.case(QUERIES, KEYS)
    expected = case.run(causal=True)
    case.given |= {name: guarded(case.given[name], at_end) for name in "qkv"}
    assert_same(case.run(causal=True), expected)


@pytest.mark.gpu
@pytest.mark.exhaustive
def test_memcheck(kernel_path):
    sanitize("memcheck", "serving", kernel_path)
