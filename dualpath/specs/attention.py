"""The validated attention call that all three implementations take."""

from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.specs import attention_metadata

LSE_LAYOUTS = ("head_major", "token_major")
SMALLEST_PAGE = 16
MAX_HEAD_DIM = 512
# Kernels keep positions in 32 bits, and add a row, a length difference and a window bound.
MAX_ROWS = 1 << 29
UNBOUNDED = MAX_ROWS


class Serving(NamedTuple):
    """What a paged or FP8 call adds. Such a call has no gradients."""

    page_table: Tensor | None  # with it, K and V are (pages, page size, H, D)
    q_descale: Tensor | None  # FP32: one value, or (B, Hkv). uint8: MXFP8 scales
    k_descale: Tensor | None
    v_descale: Tensor | None
    out_scale: Tensor | None
    out_dtype: torch.dtype
    return_amax: bool


class AttentionCall(NamedTuple):
    """Tensors are packed `(T, H, D)` or dense `(B, S, H, D)`. Defaults are already resolved."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seqlens_q: Tensor | None
    seqlens_k: Tensor | None
    sinks: Tensor | None
    batch: int
    rebase: bool
    bottom_right: bool
    left: int
    right: int
    scale: float
    softcap: float  # 0: none
    return_lse: bool
    lse_token_major: bool
    deterministic: bool  # a sequence's result must not depend on the rest of the batch
    out: Tensor | None  # the caller's buffer, whose rows outside every sequence stay as they are
    serving: Serving | None

    @property
    def dense(self) -> bool:
        return self.q.ndim == 4

    @property
    def page_table(self) -> Tensor | None:
        return self.serving.page_table if self.serving else None

    @property
    def microscaled(self) -> bool:
        """Whether the operands are MXFP8."""
        descale = self.serving.q_descale if self.serving else None
        return descale is not None and descale.dtype == torch.uint8

    @property
    def may_split(self) -> bool:
        """False only if shapes alone show that no sequence is split, so no slots are needed.

        In self-attention, a sequence whose queries fit one tile has too few keys.
        """
        rows = self.key_rows
        return rows >= 2 * attention_metadata.SHORTEST_SPLIT and not (
            self.cu_seqlens_k is self.cu_seqlens_q
            and self.seqlens_k is self.seqlens_q
            and self.q.shape[-3] == rows
        )

    @property
    def key_rows(self) -> int:
        """What the keys' lengths are clamped to."""
        table, (*pages, rows, _, _) = self.page_table, self.k.shape
        return rows if table is None else table.shape[1] * rows if pages[0] else 0

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.q.shape[:-1], self.v.shape[-1]

    @property
    def lse_shape(self) -> tuple[int, ...]:
        *batch, rows, heads, _ = self.q.shape
        return (*batch, rows, heads) if self.lse_token_major else (*batch, heads, rows)


class AttentionOutputs(NamedTuple):
    out: Tensor
    lse: Tensor | None
    amax: Tensor | None = None


def total_rows(tensor: Tensor) -> int:
    shape = tensor.shape
    return shape[0] * shape[1] if len(shape) == 4 else shape[0]


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """(batch, token, head, feature) strides. Packed tensors count as a batch of one."""
    strides = tensor.stride()
    return strides if len(strides) == 4 else (0, *strides)


def lse_strides(lse: Tensor | None, token_major: bool) -> tuple[int, int, int]:
    """(batch, token, head) strides of either layout."""
    if lse is None:
        return 0, 0, 0
    batch, outer, inner = (0, *lse.stride())[-3:]
    return (batch, outer, inner) if token_major else (batch, inner, outer)
