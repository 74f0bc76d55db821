"""16-bit queries over FP8 keys and values, which the decode kernel serves on the CuTe path."""

import pytest
import torch

from tests.ops.attention.test_features import RULES, path, ranges_of, slopes_of, slow  # noqa: F401
from tests.support import HAS_GPU
from tests.support.serving import E4M3, E5M2, Flavour

BF16, FP16 = torch.bfloat16, torch.float16
CACHE = Flavour(E4M3, (128, 128), page_size=16, queries=BF16)
LONGEST = 9000 if HAS_GPU else 700


@pytest.mark.parametrize(
    ("flavour", "heads", "queries"),
    [
        (CACHE, (8, 2), [1, 2, 0, 1, 3]),
        slow(Flavour(E5M2, (64, 64), queries=FP16), (7, 1), [8, 3, 8, 1, 21]),
        slow(Flavour(E4M3, (256, 192), page_size=5, queries=FP16), (3, 3), [1] * 5),
        slow(Flavour(E5M2, (80, 48), queries=BF16), (48, 1), [1, 2, 1, 0, 4]),
    ],
    ids=str,
)
def test_decodes_and_draft_tokens(path, flavour, heads, queries):  # noqa: F811
    case = flavour.case(queries, [LONGEST, 1, 40, 0, 333], heads)
    case.check(path, causal=True)
    case.check(path, window=(100, 0))


@pytest.mark.parametrize("batch", [slow(1), slow(70)])
def test_one_long_sequence_and_more_than_a_warp_of_short_ones(path, batch):  # noqa: F811
    keys = [4 * LONGEST] if batch == 1 else [i * 37 % 90 for i in range(batch)]
    CACHE.case([1] * batch, keys, (4, 1)).check(path)


@pytest.mark.parametrize("flavour", [slow(CACHE)], ids=str)
def test_every_option_of_the_scores(path, flavour):  # noqa: F811
    case = flavour.case([2, 1, 5], [300, 70, LONGEST], (8, 2))
    ranges = ranges_of(case.values, RULES["left padding"])
    case.check(path, causal=True, softcap=9.0, key_ranges=ranges, alibi_slopes=slopes_of(8))
