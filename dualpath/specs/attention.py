"""The validated attention call that all three implementations take."""

from typing import NamedTuple

from torch import Tensor

MAX_HEAD_DIM = 256
# Kernels keep positions in 32 bits, and add a row, a length difference and a window bound.
MAX_ROWS = 1 << 29
UNBOUNDED = MAX_ROWS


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
    out: Tensor | None  # the caller's buffer, whose rows outside every sequence stay as they are

    @property
    def dense(self) -> bool:
        return self.q.ndim == 4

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
