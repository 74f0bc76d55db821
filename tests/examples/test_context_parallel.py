"""The context-parallel example on gloo ranks, against one process."""

from examples.context_parallel import compare_with_one_process
from tests.support import DEVICE


def _compare(_):
    return compare_with_one_process(DEVICE)


def test_ranks_match_one_process(ranks):
    for errors in ranks.run(4, _compare):
        assert errors.keys() == {"out", "weight gradient"}
        assert max(errors.values()) < 2**-7  # That is one step of BF16.
