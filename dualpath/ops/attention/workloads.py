"""The calls on which an attention kernel that has only been emulated is tried and timed."""

import functools
import itertools
from collections.abc import Callable

from dualpath.ops.attention.miniature import (
    kv_heads_for,
    made_up,
    miniature,
    partial_tiles,
    with_upstream,
)
from dualpath.runtime import registry
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.registry import Workloads
from dualpath.specs.attention import AttentionCall, total_rows
from dualpath.specs.attention_backward import BackwardCall
from dualpath.specs.buffers import ceil_div
from dualpath.verify import judge

# Each is a sequence's query rows for one KV head, and its keys. They end on and off tiles' edges.
_RAGGED = ((300, 300), (1, 700), (0, 40), (130, 129), (17, 1), (3, 0), (520, 600), (64, 256))
_WAVES = 4
_PREFILL_KEYS = 4096
_PREFILL_ROWS_PER_SM = 1024
_DECODE_KEYS = (4096, 1024, 8192, 2048)  # For head sizes up to 128. Larger heads get fewer.
_DECODE_QUERIES = 8  # A call with no more queries to a sequence counts as a decode.
_NARROW_KEYS = 512  # A backward call whose queries see fewer keys than this counts as a window.


def _edge_cases(call: AttentionCall, arch: Architecture) -> AttentionCall:
    return miniature(call)


def _empty(call: AttentionCall, arch: Architecture) -> AttentionCall:
    """No block gets a work tile."""
    return made_up(call, (0, 0), (1100, 0), call.device)


def _waves(call: AttentionCall, arch: Architecture) -> AttentionCall:
    """Whatever the tile size, there are several work tiles for each multiprocessor."""
    batch = max(len(_RAGGED), _WAVES * arch.multiprocessors // kv_heads_for(call))
    rows, keys = zip(*itertools.islice(itertools.cycle(_RAGGED), batch), strict=True)
    queries = [ceil_div(each, call.group) for each in rows]
    return made_up(call, queries, keys, call.device)._replace(causal=False)


def _prefill(call: AttentionCall, arch: Architecture) -> AttentionCall:
    heads = kv_heads_for(call) * call.group
    tokens = ceil_div(_PREFILL_ROWS_PER_SM * arch.multiprocessors, heads)
    batch = ceil_div(tokens, _PREFILL_KEYS)
    return made_up(call, [min(tokens, _PREFILL_KEYS)] * batch, [_PREFILL_KEYS] * batch, call.device)


def _decode(call: AttentionCall, arch: Architecture) -> AttentionCall:
    batch, shrink = (
        ceil_div(arch.multiprocessors, kv_heads_for(call)),
        max(256, sum(call.head_dims)),
    )
    keys = [x * 256 // shrink for x in itertools.islice(itertools.cycle(_DECODE_KEYS), batch)]
    return made_up(call, [1] * batch, keys, call.device)


def _conform(made: AttentionCall, call: AttentionCall) -> AttentionCall:
    """A narrow window, for one, may have tiles of its own."""
    names = "causal", "window", "deterministic", "return_lse", "return_amax", "lse_layout"
    options = {name: getattr(call, name) for name in names}
    return made._replace(sinks=None if call.sinks is None else made.sinks, **options)


def _closest(call: AttentionCall) -> str:
    # A deterministic sequence must get the same kernel whatever else is in the batch.
    if call.deterministic or total_rows(call.q) > _DECODE_QUERIES * call.batch:
        return "prefill"
    return "decode"


WORKLOADS = Workloads(
    makers={
        "edge-case": _edge_cases,
        "empty": _empty,
        "multi-wave": _waves,
        "prefill": _prefill,
        "decode": _decode,
    },
    timed=("prefill", "decode"),
    conform=_conform,
    closest=_closest,
)


def _partial_tiles(call: AttentionCall, arch: Architecture) -> AttentionCall:
    return partial_tiles(call)


def _narrow_window(call: AttentionCall, arch: Architecture) -> AttentionCall:
    return _prefill(call, arch)._replace(window=(_NARROW_KEYS // 2 - 1, None))


def _backward_of(
    make: Callable[[AttentionCall, Architecture], AttentionCall],
    call: BackwardCall,
    arch: Architecture,
) -> BackwardCall:
    """The forward results are not from a CuTe kernel, which may be untried itself."""
    forward = make(call.forward, arch)
    out, lse, _ = judge.opinion(registry.find("varlen_attention"), arch, forward).outputs
    return with_upstream(forward, out, lse)


def _conform_backward(made: BackwardCall, call: BackwardCall) -> BackwardCall:
    return made._replace(forward=made.forward._replace(deterministic=call.forward.deterministic))


def _closest_backward(call: BackwardCall) -> str:
    forward = call.forward
    short = not forward.deterministic and total_rows(forward.k) < _NARROW_KEYS * forward.batch
    return "narrow-window" if short or forward.left + forward.right < _NARROW_KEYS else "prefill"


BACKWARD_WORKLOADS = Workloads(
    makers={
        "edge-case": functools.partial(_backward_of, _partial_tiles),
        "empty": functools.partial(_backward_of, _empty),
        "multi-wave": functools.partial(_backward_of, _waves),
        "prefill": functools.partial(_backward_of, _prefill),
        "narrow-window": functools.partial(_backward_of, _narrow_window),
    },
    timed=("prefill", "narrow-window"),
    conform=_conform_backward,
    closest=_closest_backward,
)
