"""What the decode kernel serves on the CuTe path: small decodes, and an FP8 cache."""

import pytest
import torch

import dualpath
from tests.support import HAS_GPU, assert_same, capture, features, slow_on_cpu
from tests.support.features import RULES, ranges_of, slopes_of
from tests.support.guarded_memory import guarded
from tests.support.serving import E4M3, E5M2, PLAIN, Flavour, paged

path = features.path

BF16, FP16 = torch.bfloat16, torch.float16
CACHE = Flavour(E4M3, (128, 128), page_size=16, queries=BF16)
LONGEST = 9000 if HAS_GPU else 700


@pytest.mark.parametrize(
    ("flavour", "heads", "queries"),
    [
        (CACHE, (8, 2), [1, 2, 0, 1, 3]),
        slow_on_cpu(Flavour(E5M2, (64, 64), queries=FP16), (7, 1), [8, 3, 8, 1, 21]),
        slow_on_cpu(Flavour(E4M3, (256, 192), page_size=5, queries=FP16), (3, 3), [1] * 5),
        slow_on_cpu(Flavour(E5M2, (80, 48), queries=BF16), (48, 1), [1, 2, 1, 0, 4]),
    ],
    ids=str,
)
def test_decodes_and_draft_tokens(path, flavour, heads, queries):
    case = flavour.case(queries, [LONGEST, 1, 40, 0, 333], heads)
    case.check(path, causal=True)
    case.check(path, window=(100, 0))


@pytest.mark.parametrize("batch", [slow_on_cpu(1), slow_on_cpu(70)])
def test_one_long_sequence_and_more_than_a_warp_of_short_ones(path, batch):
    keys = [4 * LONGEST] if batch == 1 else [i * 37 % 90 for i in range(batch)]
    CACHE.case([1] * batch, keys, (4, 1)).check(path)


@pytest.mark.parametrize("flavour", [slow_on_cpu(CACHE)], ids=str)
def test_every_option_of_the_scores(path, flavour):
    case = flavour.case([2, 1, 5], [300, 70, LONGEST], (8, 2))
    ranges = ranges_of(case.values, RULES["left padding"])
    case.check(path, causal=True, softcap=9.0, key_ranges=ranges, alibi_slopes=slopes_of(8))


def tight(flavour, queries, keys, room=None):
    """With few spare rows, the shapes show that it is a decode."""
    case = flavour.case(queries, keys, room=(max(queries), room or max(keys) + 5))
    explanation = dualpath.explain("varlen_attention", **case.given)
    assert explanation.path != "cute" or explanation.kernel == "cute_attention_decode"
    return case


@pytest.mark.parametrize("drafts", [slow_on_cpu(1), slow_on_cpu(8)])
def test_a_small_16_bit_batch_has_the_same_bits_in_pages(path, drafts):
    case = tight(PLAIN, [drafts, 1, 0, drafts], [LONGEST, 1, 40, 0])
    expected = case.check(path, causal=True)
    case.given["k"], case.given["v"], pages = paged(case.values, 16)
    case.given |= {"page_table": pages["page_table"], "cu_seqlens_k": None}
    if path != "reference":
        assert_same(case.run(causal=True), expected)
    case.check(path, window=(100, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [3, 300])
def test_a_replay_follows_every_tensor_rewritten_in_place(kernel_path, batch, allocations):
    lengths = [[9] * batch, *([(n + 97 * i) % 900 for i in range(batch)] for n in (0, 850))]
    cases = [tight(CACHE, [1] * batch, keys, room=900) for keys in lengths]
    graph, result = capture(cases[0].run)
    for case in cases[1:]:
        for name, tensor in cases[0].given.items():
            if tensor is not None:
                tensor.copy_(case.given[name])
        for tensor in result:
            tensor.fill_(torch.nan)
        graph.replay()
        assert_same(result, case.check(kernel_path))


@pytest.mark.gpu
@pytest.mark.parametrize("flavour", [PLAIN, CACHE], ids=str)
def test_nothing_is_read_beside_the_tensors(kernel_path, flavour):
    case = tight(flavour, [1, 2], [3000, 33])
    expected = case.run()
    for at_end in (False, True):
        case.given |= {name: guarded(case.given[name], at_end) for name in "qkv"}
        assert_same(case.run(), expected)
