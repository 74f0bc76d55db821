"""The ways to divide an attention call among ranks: by heads, or by a dense batch's entries."""

from collections.abc import Callable

from dualpath.ops import rng
from dualpath.runtime.registry import Split
from dualpath.specs.attention import AttentionCall

_DESCALES = "q_descale", "k_descale", "v_descale"
_SHARE_BITS = 15


def splits(call: AttentionCall) -> list[Split]:
    # FP32 descales that are not one value are (B, Hkv). MXFP8 scales have the heads first.
    arrays = [x for x in _DESCALES if getattr(call, x) is not None and getattr(call, x).numel() > 1]
    head_axis = 0 if call.microscaled else 1
    query_heads = {"q": -2, "out": -2, "sinks": 0, "alibi_slopes": -1}
    by_heads: dict[str, int | str] = {"out": -2, "lse": -1 if call.lse_token_major else -2}
    by_heads["amax"] = "max"
    all_heads = {**query_heads, "k": -2, "v": -2, **dict.fromkeys(arrays, head_axis)}
    found = [Split(all_heads, by_heads, localize=_with_own_mask(0))]
    if call.microscaled:
        return found
    if call.k.shape[-2:-1] == (1,):
        found.append(Split(query_heads, by_heads, localize=_with_own_mask(1)))
    if call.dense:
        if call.alibi_slopes is not None and call.alibi_slopes.ndim == 2:
            arrays.append("alibi_slopes")
        names = "q", "k", "v", "out", "seqlens_q", "seqlens_k", "key_ranges", *arrays
        outputs: dict[str, int | str] = {"out": 0, "lse": 0, "amax": "max"}
        found.append(Split(dict.fromkeys(names, 0), outputs, 0, _with_own_mask(2)))
    return found


def _with_own_mask(kind: int) -> Callable[[AttentionCall, int, int], AttentionCall]:
    """Ranks number their heads and entries from 0, so equal seeds would give them equal masks."""

    def localize(call: AttentionCall, index: int, _: int) -> AttentionCall:
        if not call.dropout:
            return call
        state = rng.draw_state(call.device) if call.rng_state is None else call.rng_state
        return call._replace(rng_state=state ^ (index << _SHARE_BITS * (kind + 1)))

    return localize
