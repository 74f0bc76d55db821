"""The ways to divide an attention call among ranks: by heads, or by a dense batch's entries."""

from dualpath.runtime.registry import Split
from dualpath.specs.attention import AttentionCall

_DESCALES = "q_descale", "k_descale", "v_descale"


def splits(call: AttentionCall) -> list[Split]:
    # FP32 descales that are not one value are (B, Hkv). MXFP8 scales have the heads first.
    arrays = [x for x in _DESCALES if getattr(call, x) is not None and getattr(call, x).numel() > 1]
    head_axis = 0 if call.microscaled else 1
    query_heads = {"q": -2, "out": -2, "sinks": 0}
    by_heads: dict[str, int | str] = {"out": -2, "lse": -1 if call.lse_token_major else -2}
    by_heads["amax"] = "max"
    found = [Split({**query_heads, "k": -2, "v": -2, **dict.fromkeys(arrays, head_axis)}, by_heads)]
    if call.microscaled:
        return found
    if call.k.shape[-2:-1] == (1,):
        found.append(Split(query_heads, by_heads))
    if call.dense:
        entries = dict.fromkeys(("q", "k", "v", "out", "seqlens_q", "seqlens_k", *arrays), 0)
        found.append(Split(entries, {"out": 0, "lse": 0, "amax": "max"}, multiple=0))
    return found
