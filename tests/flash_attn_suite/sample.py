"""Draws cases from parameter grids that are far too large to list.

The sample is a sequence of clusters. A cluster fixes the parameters that pick a compiled kernel and
draws the others, so that its cases share their compiles. Within a test, every case is as likely as
any other. Nothing here depends on an outcome, and any prefix of the sequence is a fair sample.
"""

import itertools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

FILES = {
    "tests/test_flash_attn.py": 2,
    "tests/test_rotary.py": 2,
    "hopper/test_flash_attn.py": 3,
    "hopper/test_torch_compile_and_export.py": 3,
    "tests/cute/test_flash_attn.py": 4,
    "tests/cute/test_flash_attn_combine.py": 4,
    "tests/cute/test_flash_attn_fast.py": 4,
    "tests/cute/test_flash_attn_race_condition.py": 4,
    "tests/cute/test_flash_attn_varlen.py": 4,
}
# It allocates 70 GB, so it can't share a GPU.
LEFT_OUT = {"hopper/test_flash_attn.py::test_flash_attn_race_condition"}

PICKS_A_KERNEL = {
    *("dtype", "d", "D", "mha_type", "softcap", "deterministic", "alibi", "dropout_p"),
    *("page_size", "paged_kv_block_size", "has_batch_idx", "has_leftpad"),
}
CLUSTER = 32
RACE_CLUSTER = 2  # Such a case repeats its calls up to 1,000 times.
LARGEST = 1 << 23  # Above this size, a test's FP32 reference takes tens of GB.


class Grid(NamedTuple):
    """A test function. Each axis lists one `parametrize` mark's choices, as keyword arguments."""

    name: str
    version: int
    axes: list[list[dict]]

    @property
    def size(self) -> int:
        return math.prod(map(len, self.axes))


def clusters(grids: list[Grid], seed: int) -> Iterator[tuple[Grid, list[dict]]]:
    """The versions take turns. Within one, a test's share is the square root of its size."""
    versions = sorted({grid.version for grid in grids})
    streams = [_of_version([x for x in grids if x.version == v], seed, v) for v in versions]
    for turn in itertools.zip_longest(*streams):
        yield from filter(None, turn)


def _of_version(grids: list[Grid], seed: int, version: int) -> Iterator[tuple[Grid, list[dict]]]:
    """Each test comes up at even intervals from a random start, until its clusters run out."""
    rng = random.Random(f"{seed} {version}")
    turns = []
    for grid in sorted(grids, key=lambda grid: grid.name):
        fixed = [axis for axis in grid.axes if axis[0].keys() & PICKS_A_KERNEL]
        choices, start = list(itertools.product(*fixed)), rng.random()
        rng.shuffle(choices)
        interval = 1 / math.sqrt(grid.size)
        turns += [((start + i) * interval, grid, choice) for i, choice in enumerate(choices)]
    for _, grid, choice in sorted(turns, key=lambda turn: turn[0]):
        yield grid, _cases(grid, choice, rng)


def _cases(grid: Grid, fixed: tuple[dict, ...], rng: random.Random) -> list[dict]:
    free = [axis for axis in grid.axes if not axis[0].keys() & PICKS_A_KERNEL]
    cases = [
        {name: value for part in (*fixed, *choice) for name, value in part.items()}
        for choice in itertools.product(*free)
    ]
    cases = [case for case in cases if size(case) <= LARGEST]
    most = RACE_CLUSTER if "race_condition" in grid.name else CLUSTER
    return rng.sample(cases, min(most, len(cases)))


def size(case: dict) -> int:
    """Scores for each head, or for the merge tests, elements of the parts for each head."""
    scores = case.get("seqlen_q", 1) * case.get("seqlen_k", 1)
    return max(scores, case.get("num_splits", 0) * case.get("seqlen", 0) * case.get("d", 0))
