"""The passes beneath flash-attn 4's functions, which engines call directly.

Releases order the later parameters differently, so those are keywords here. One that is not listed
is ignored if it only tunes flash-attn's kernels, and otherwise refused unless it is unset.
"""

from typing import Any

import torch
from torch import Tensor

from dualpath.integrations._flash import arguments
from dualpath.integrations._flash.absorbed import attend_4
from dualpath.integrations._flash.attend import differentiate
from dualpath.ops.checks import check_shape

__all__ = ["_flash_attn_bwd", "_flash_attn_fwd"]

_HINTS = frozenset(
    {
        *("tile_mn", "mma_pv_is_rs", "intra_wg_overlap", "num_threads", "num_splits", "pack_gqa"),
        *("scheduler_metadata", "disable_scheduler_metadata", "max_seqlen_q", "max_seqlen_k"),
        *("m_block_size", "n_block_size", "num_stages_Q", "num_stages_dO", "V_in_regs"),
        *("SdP_swapAB", "dKV_swapAB", "dQ_swapAB"),
        *("AtomLayoutMSdP", "AtomLayoutNdKV", "AtomLayoutMdQ"),
    }
)


def _flash_attn_fwd(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    learnable_sink: Tensor | None = None,
    *,
    return_lse: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    scales: object = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    seqlen_k_per_split: int | None = None,
    **others: object,
) -> tuple[Tensor | None, ...]:
    """Returns `out`, the LSE, and None for each of the three results of sparse attention."""
    _refuse_unless_unset(others)
    options: dict[str, Any] = dict(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    trains = arguments.trains(q, k, v, qv, learnable_sink)
    with torch.no_grad():
        out, found = attend_4(
            q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, page_table=page_table,
            scale=softmax_scale, causal=causal, softcap=arguments.cap_4(softcap),
            window=arguments.bounds_4((window_size_left, window_size_right), causal),
            sinks=learnable_sink, out=out, qv=qv, seqlen_k_per_split=seqlen_k_per_split,
            return_lse=return_lse or lse is not None or trains,
            **options | arguments.descales_4(scales),
        )  # fmt: skip
        if lse is not None and found is not None:
            check_shape("lse", lse, tuple(found.shape), "one value for each head and query")
            found = lse.copy_(found)
    return out, found, None, None, None


@torch.no_grad()
def _flash_attn_bwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    dout: Tensor,
    lse: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    softcap: float = 0.0,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    deterministic: bool = False,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    dlse: Tensor | None = None,
    learnable_sink: Tensor | None = None,
    **others: object,
) -> tuple[Tensor | None, ...]:
    """Returns `(dq, dk, dv)`, and then the sink's gradient if there is a sink."""
    _refuse_unless_unset(others)
    gradients = differentiate(
        dout, q, k, v, out, lse, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k,
        into=(dq, dk, dv), dlse=dlse, scale=softmax_scale, causal=causal,
        window=arguments.bounds_4((window_size_left, window_size_right), causal),
        softcap=arguments.cap_4(softcap), sinks=learnable_sink, deterministic=deterministic,
    )  # fmt: skip
    return gradients[:3] if learnable_sink is None else gradients


def _refuse_unless_unset(given: dict[str, object]) -> None:
    asked = {name: x is not None and x is not False for name, x in given.items()}
    arguments.refuse(**{name: asked[name] for name in asked if name not in _HINTS})
