"""The calls on which a latent attention kernel that has only been emulated is tried and timed."""

import functools
import itertools

from dualpath.ops.latent_attention import samples
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.registry import Workloads
from dualpath.specs.buffers import ceil_div
from dualpath.specs.latent_attention import LatentCall

_DECODE_KEYS = (2000, 500, 4000, 1000)
_MOST_NARROW_ROWS = 48  # With no more rows to a sequence, reading the cache is the limit.


def _edge_cases(call: LatentCall, arch: Architecture) -> LatentCall:
    return samples.miniature(call)


def _waves(call: LatentCall, arch: Architecture) -> LatentCall:
    """Each block takes several short sequences."""
    rounds = arch.multiprocessors
    return samples.like(call, 16, [1, 0, 5, 2] * rounds, [70, 9, 33, 0] * rounds)


def _decode(heads: int, call: LatentCall, arch: Architecture) -> LatentCall:
    batch = ceil_div(arch.multiprocessors, 2)
    keys = list(itertools.islice(itertools.cycle(_DECODE_KEYS), batch))
    return samples.like(call, heads, [1] * batch, keys)


def _closest(call: LatentCall) -> str:
    tokens, heads, _ = call.q_latent.shape
    narrow = tokens * heads <= _MOST_NARROW_ROWS * call.batch
    return "16-head decode" if narrow else "128-head decode"


WORKLOADS = Workloads(
    makers={
        "edge-case": _edge_cases,
        "multi-wave": _waves,
        "16-head decode": functools.partial(_decode, 16),
        "128-head decode": functools.partial(_decode, 128),
    },
    timed=("16-head decode", "128-head decode"),
    closest=_closest,
)
