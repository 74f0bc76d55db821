"""The emulator must catch 90% of deleted waits, barriers and fences. The rest are explained."""

import collections
from typing import NamedTuple

import pytest

from tests.emulator import mutation
from tests.emulator.cases import CASES, WITHOUT_GPU

pytestmark = [pytest.mark.emulator, *WITHOUT_GPU]


class Left(NamedTuple):
    """Up to `count` deletions of opcodes that start like this go unnoticed."""

    opcode: str
    count: int
    reason: str


_WARP, _BLOCK, _MBARRIER = "bar.warp.sync", "bar.sync", "mbarrier.try_wait"
_LAST_DRAIN = Left(_WARP, 1, "After the last drain, nothing uses the staging buffer.")
_SKIPPED_KEYS = Left(
    _MBARRIER, 1, "The ping-pong puts a warpgroup without rows behind one that has waited for K."
)
_NEVER_BLOCKS = "It repeats an earlier wait for V, and is there only to end a basic block."
_FIRST_FENCES = Left("tcgen05.fence", 2, "No tcgen05 work comes before the block's first barrier.")
_WHOLE_WARP = Left(_WARP, 1, "In 16 bits P is in tensor memory, which the whole warp waits for.")
_CONVERGES = Left(_WARP, 2, "It only gathers the lanes for the cluster's aligned barrier.")
_SENT_TILE = Left(_WARP, 1, "Each lane sends its own copy of the tile, and signals for it.")
_PADDING_TILE = Left(
    "griddepcontrol.wait",
    1,
    "A tile of padding waits only so that its launch ends after the one before. The emulator "
    "runs launches one after another.",
)

# A key is a case. Cases whose names go on with one of `_VARIANTS` run the same kernels.
_VARIANTS = ("", " split", " short", " turns", " with amax")
_SETUP = "sm_90 many sequences"  # Every attention call has the setup kernel, so it counts once.
MUTATED = {
    _SETUP: [Left(_BLOCK, 3, "Another barrier stands between the same two accesses.")],
    "sm_90 attention bfloat16-64": [Left(_MBARRIER, 2, _NEVER_BLOCKS), _SKIPPED_KEYS, _LAST_DRAIN],
    "sm_90 attention e4m3fn-128": [
        Left(_MBARRIER, 1, _NEVER_BLOCKS),
        Left(
            _MBARRIER, 1, "The same warp has just acquired a stage of K, whose pipeline is shorter."
        ),
        Left(_WARP, 2, "Likewise, a stage of raw V is free before either transposer releases it."),
        _SKIPPED_KEYS,
        _LAST_DRAIN,
    ],
    "sm_90 attention backward 64": [
        Left(
            "wgmma.wait_group", 2, "dO's pipeline is as long as Q's here, and Q is released later."
        ),
        Left(_WARP, 2, "One elected lane starts a writer's copies, waits for them and signals."),
        Left("fence.proxy.async.global", 3, "Only TMA touches dQ's accumulator."),
        Left(_BLOCK, 1, "It prevents a cycle of waits that these short sequences can't form."),
    ],
    "sm_100 attention bfloat16-128": [_FIRST_FENCES, _WHOLE_WARP, _LAST_DRAIN],
    "sm_100 attention float16-256": [_FIRST_FENCES, _WHOLE_WARP, _LAST_DRAIN],
    "sm_100 attention mx-e4m3fn-128": [
        _FIRST_FENCES,
        _LAST_DRAIN,
        Left("fence", 2, "The proxy fence for each tile's scales passes on the prologue's too."),
        Left(_WARP, 1, "The block's first barrier follows the store of P's scales."),
    ],
    "sm_120 attention bfloat16-64": [
        Left("cp.async.wait_all", 1, "A work tile without keys waits twice in a row.")
    ],
    "sm_80 gemm bf16": [],
    "sm_90 gemm bf16": [_CONVERGES, _SENT_TILE],
    "sm_90 gemm fp8": [
        _CONVERGES,
        _SENT_TILE,
        Left(_WARP, 3, "A warpgroup without rows has read and written nothing."),
        Left(_WARP, 1, "One elected lane starts the storer's copies, waits for them and signals."),
        Left(
            _MBARRIER, 1, "A warpgroup without rows releases a stage only after the next is full."
        ),
        Left(
            _MBARRIER, 1, "With no results to write, it commits behind the warpgroup that waited."
        ),
    ],
    "sm_90 gated gemm": [_CONVERGES, _SENT_TILE],
    "sm_90 gemm mxfp8 few": [
        _SENT_TILE,
        Left(_WARP, 1, "The weights' warp synchronises again before it lets the pipeline wrap."),
        Left("cp.async.bulk.wait_group", 2, "It is in a block's last store, so no write follows."),
    ],
    "sm_100 gemm mxfp8": [
        _CONVERGES,
        _SENT_TILE,
        Left(_WARP, 2, "The whole warp has just waited, for a stage or for tensor memory."),
    ],
    "sm_100 mxfp8": [],
    "sm_100 block fp8": [],
    "sm_100 nvfp4": [_PADDING_TILE],
    "sm_100 nvfp4 groups": [
        _PADDING_TILE,
        Left("griddepcontrol.wait", 1, "With groups, the amax kernel has waited already."),
    ],
    "sm_100 sequences": [
        Left(_BLOCK, 2, "A kernel's first scan has no earlier reads to wait for in a small batch.")
    ],
}


def sites_of(name):
    cases = [CASES[name + variant] for variant in _VARIANTS if name + variant in CASES]
    return mutation.sites_of(cases, "setup" if name == _SETUP else "^(?!.*attention_setup)")


@pytest.mark.parametrize("name", MUTATED)
def test_every_deletion_is_caught_or_explained(name):
    outcomes = {site: mutation.outcome(site, cases) for site, cases in sites_of(name).items()}
    print(name, len(outcomes), dict(collections.Counter(outcomes.values())))
    assert outcomes
    assert not [str(x.statement) for x, found in outcomes.items() if found == mutation.UNREACHED]
    allowed, unexplained = [x.opcode for x in MUTATED[name] for _ in range(x.count)], []
    for statement in (x.statement for x, found in outcomes.items() if found == mutation.MISSED):
        if matching := [x for x in allowed if statement.opcode.startswith(x)]:
            allowed.remove(matching[0])
        else:
            unexplained.append(str(statement))
    assert not unexplained


def test_at_most_a_tenth_are_left():
    left = sum(x.count for each in MUTATED.values() for x in each)
    sites = sum(len(sites_of(name)) for name in MUTATED)
    print(f"At most {left} of {sites} are left.")
    assert left <= sites / 10
