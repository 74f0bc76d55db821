"""Attention over a batch whose tokens are divided among ranks: the public function."""

from typing import Any, Literal, TypedDict, overload

import torch.distributed as dist
from torch import Tensor
from typing_extensions import Unpack

from dualpath.distributed import groups, ring, shards
from dualpath.ops.attention.api import PACKED
from dualpath.runtime import frontend, records, settings
from dualpath.specs.attention import AttentionCall


class RingOptions(TypedDict, total=False):
    """The options of `varlen_attention` that a ring honours."""

    align: str
    window: tuple[int | None, int | None]
    key_ranges: Tensor | None
    scale: float | None
    softcap: float | None
    sinks: Tensor | None
    lse_layout: str
    deterministic: bool
    max_seqlen_q: int | Tensor | None
    max_seqlen_k: int | Tensor | None


_HONOURED = tuple(RingOptions.__annotations__)
_DEFAULTS = AttentionCall._field_defaults


@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, *, cu_seqlens: Tensor, group: dist.ProcessGroup | None = None,
    causal: bool = True, return_lse: Literal[False] = False, **options: Unpack[RingOptions],
) -> Tensor: ...  # fmt: skip
@overload
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, *, cu_seqlens: Tensor, group: dist.ProcessGroup | None = None,
    causal: bool = True, return_lse: Literal[True], **options: Unpack[RingOptions],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, *, cu_seqlens: Tensor, group: dist.ProcessGroup | None = None,
    causal: bool = True, return_lse: bool = False, **options: Unpack[RingOptions],
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """Self-attention over a packed batch of which each rank has the tokens that `shard` gives it.

    Every rank of the group must call it with the same shapes, lengths and options, and must run
    the backward pass if any does.

    Args:
        q, k, v: This rank's `(rows, Hq, D)`, `(rows, Hkv, D)` and `(rows, Hkv, Dv)`, in FP16 or
            BF16. Token t of the batch is row `t // N` of the group's rank `t % N`.
        cu_seqlens: The `(B + 1,)` prefix sums of the whole batch. Later tokens are padding.
        group: The ranks that share the batch. The default is all.
        causal: Unlike `varlen_attention`'s, it is on by default.
        options: `window`, `key_ranges`, `scale`, `softcap`, `sinks`, `lse_layout` and
            `deterministic`, as for `varlen_attention`. Windows and ranges count the tokens of whole
            sequences, and `key_ranges` has this rank's rows. Options that it lacks are refused.

    Returns:
        This rank's rows of the output, and of the LSE if asked for. The gradient of `sinks` is the
        term of this rank's rows, as that of any replicated parameter is.
    """
    group = groups.resolve(group)
    honoured = _honoured(dict(options))
    for name, operand in (("q", q), ("k", k), ("v", v)):
        if isinstance(operand, Tensor) and operand.itemsize == 1:
            raise TypeError(f"{name} has dtype {operand.dtype}; ring_attention takes FP16 or BF16")
    shards.check_prefix(cu_seqlens, q.device if isinstance(q, Tensor) else None)
    call = AttentionCall(q, k, v, cu_seqlens, causal=causal, **honoured)
    groups.refuse_dtensors(records.tensors(call))
    call = frontend.prepared(PACKED, call)
    if k.shape[0] != q.shape[0]:
        raise ValueError(f"k and v have {k.shape[0]} rows; they must have q's, {q.shape[0]}")
    out, lse, _ = ring.forward(
        call.q, call.k, call.v, call.sinks, cu_seqlens, call.key_ranges, group.group_name,
        call.left, call.right, call.scale, call.softcap, call.deterministic,
        *settings.current_overrides(),
    )  # fmt: skip
    if not return_lse:
        return out
    return out, lse.mT.contiguous() if call.lse_token_major else lse


def _honoured(options: dict[str, Any]) -> dict[str, Any]:
    """Another option of `varlen_attention` may be given its default, as in `dropout=0.0`."""
    for name, value in options.items():
        if name not in _DEFAULTS:
            raise TypeError(f"ring_attention got an unexpected keyword argument {name!r}")
        if name not in _HONOURED and (isinstance(value, Tensor) or value != _DEFAULTS[name]):
            raise TypeError(
                f"ring_attention takes no {name}; that is an option of varlen_attention"
            )
    return {name: value for name, value in options.items() if name in _HONOURED}
