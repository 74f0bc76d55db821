"""Attention's arguments, which are also the call that all three paths take."""

from typing import Annotated, NamedTuple, TypedDict

import torch
from torch import Tensor

from dualpath.runtime.tracing import maximum, same
from dualpath.specs import attention_metadata
from dualpath.specs.fields import Hint, Runtime

LSE_LAYOUTS = ("head_major", "token_major")
MAX_HEAD_DIM = 512
# Kernels keep positions in 32 bits, and add a row, a length difference and a window bound.
MAX_ROWS = 1 << 29
UNBOUNDED = MAX_ROWS
# A cap this large changes no logit below 10^15, and FP32 would overflow in applying a larger one.
_NO_CAP = 2.0**64
_SMALLEST_CAP = 2.0**-64  # Any cap this small makes all logits equal, and FP32 can divide by it.


class Features(NamedTuple):
    """Options that kernels are compiled for, so that a call without them pays nothing."""

    key_ranges: bool = False
    alibi: bool = False
    dropout: bool = False


PLAIN = Features()


class AttentionCall(NamedTuple):
    """The fields are the arguments of `dualpath.varlen_attention`, which describes them.

    Tensors are packed `(T, H, D)` or dense `(B, S, H, D)`. Kernels get a call in which the keys
    have lengths of their own, MXFP8 scales are bytes and key ranges are int32. The properties
    resolve the other defaults.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqlens_q: Tensor | None = None
    seqlens_k: Tensor | None = None
    rebase: bool = True
    max_seqlen_q: Annotated[int | Tensor | None, Hint] = None
    max_seqlen_k: Annotated[int | Tensor | None, Hint] = None
    causal: bool = False
    align: str = "bottom_right"
    window: tuple[int | None, int | None] = (None, None)
    scale: Annotated[float | None, Runtime] = None
    softcap: Annotated[float | None, Runtime] = None
    sinks: Tensor | None = None
    return_lse: bool = False
    lse_layout: str = "head_major"
    out: Tensor | None = None
    deterministic: bool = False
    page_table: Tensor | None = None
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    out_dtype: torch.dtype | None = None
    out_scale: Tensor | None = None
    return_amax: bool = False
    dropout: float = 0.0
    rng_state: Tensor | None = None
    alibi_slopes: Tensor | None = None
    key_ranges: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def dense(self) -> bool:
        return self.q.ndim == 4

    @property
    def batch(self) -> int:
        if self.cu_seqlens_q is not None:
            return self.cu_seqlens_q.shape[0] - 1
        if self.dense:
            return self.q.shape[0]
        entries = self.seqlens_k if self.seqlens_q is None else self.seqlens_q
        return (self.q if entries is None else entries).shape[0]

    @property
    def has_equal_queries(self) -> bool:
        """A paged call may give no lengths for its queries, which are then shared out evenly."""
        return self.cu_seqlens_q is None and self.seqlens_q is None and not self.dense

    @property
    def default_queries(self) -> int:
        """A sequence's queries without `seqlens_q`, before its slot limits them."""
        rows = self.q.shape[-3]
        return rows // maximum(self.batch, 1) if self.has_equal_queries else rows

    def with_query_lengths(self) -> "AttentionCall":
        if not self.has_equal_queries:
            return self
        lengths = self.q.new_empty((self.batch,), dtype=torch.int32).fill_(self.default_queries)
        return self._replace(seqlens_q=lengths)

    @property
    def bottom_right(self) -> bool:
        return self.align == "bottom_right"

    @property
    def left(self) -> int:
        """How many keys a query sees left of its diagonal. Only one side can be negative."""
        return _bound(self.window[0])

    @property
    def right(self) -> int:
        right = _bound(self.window[1])
        return 0 if self.causal and right >= 0 else right

    @property
    def features(self) -> Features:
        given = self.key_ranges is not None, self.alibi_slopes is not None
        return Features(*given, dropout=self.dropout > 0)

    @property
    def page_size(self) -> int:
        """It is 0 without pages. Kernels are compiled for its factors of two."""
        return 0 if self.page_table is None else int(self.k.shape[1])

    @property
    def softmax_scale(self) -> float:
        return self.q.shape[-1] ** -0.5 if self.scale is None else self.scale

    @property
    def cap(self) -> float:
        """The softcap, or 0 for none."""
        if not self.softcap or self.softcap >= _NO_CAP:
            return 0.0
        return _SMALLEST_CAP if self.softcap < _SMALLEST_CAP else self.softcap

    @property
    def lse_token_major(self) -> bool:
        return self.lse_layout == "token_major"

    @property
    def group(self) -> int:
        """The number of query heads that share a KV head. Kernels are compiled for it."""
        return int(self.q.shape[-2]) // int(self.k.shape[-2])

    @property
    def head_dims(self) -> tuple[int, int]:
        """The head sizes of Q and K, and of V. Kernels are compiled for them."""
        return int(self.q.shape[-1]), int(self.v.shape[-1])

    @property
    def fp8(self) -> bool:
        return self.q.dtype.itemsize == 1

    @property
    def fp8_cache(self) -> bool:
        """Whether the keys and values are FP8, under 16-bit queries."""
        return self.k.dtype.itemsize == 1 and not self.fp8

    @property
    def microscaled(self) -> bool:
        """Whether the operands are MXFP8."""
        return self.q_descale is not None and self.q_descale.dtype != torch.float32

    @property
    def may_split(self) -> bool:
        """False only if the shapes alone show that no sequence is split along its keys.

        In self-attention, a sequence whose queries fit one tile has too few keys for that.
        """
        rows = self.key_rows
        if same(self.cu_seqlens_k, self.cu_seqlens_q) and same(self.seqlens_k, self.seqlens_q):  # noqa: SIM102
            if self.q.shape[-3] == rows:
                return False
        return rows >= 2 * attention_metadata.SHORTEST_SPLIT

    @property
    def key_rows(self) -> int:
        """The number that the keys' lengths are clamped to."""
        table, (*pages, rows, _, _) = self.page_table, self.k.shape
        return rows if table is None else table.shape[1] * rows if pages[0] else 0

    @property
    def result_dtype(self) -> torch.dtype:
        if self.out_dtype is not None:
            return self.out_dtype
        if not self.fp8:
            return self.q.dtype
        return self.out.dtype if isinstance(self.out, Tensor) else torch.bfloat16

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.q.shape[:-1], self.v.shape[-1]

    @property
    def lse_shape(self) -> tuple[int, ...]:
        *batch, rows, heads, _ = self.q.shape
        return (*batch, rows, heads) if self.lse_token_major else (*batch, heads, rows)


class _SharedOptions(TypedDict, total=False):
    """The record's optional fields, for type checkers alone. A test keeps the two in step."""

    seqlens_q: Tensor | None
    seqlens_k: Tensor | None
    causal: bool
    align: str
    window: tuple[int | None, int | None]
    scale: float | None
    softcap: float | None
    sinks: Tensor | None
    lse_layout: str
    deterministic: bool
    dropout: float
    rng_state: Tensor | None
    alibi_slopes: Tensor | None
    key_ranges: Tensor | None


class DenseOptions(_SharedOptions, total=False):
    out: Tensor | None
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    out_dtype: torch.dtype | None
    out_scale: Tensor | None


class BackwardOptions(_SharedOptions, total=False):
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    rebase: bool
    max_seqlen_q: int | Tensor | None
    max_seqlen_k: int | Tensor | None


class PackedOptions(DenseOptions, BackwardOptions, total=False):
    page_table: Tensor | None


PACKED_ONLY = tuple(
    x for x in PackedOptions.__annotations__ if x not in DenseOptions.__annotations__
)


def _bound(keys: int | None) -> int:
    return UNBOUNDED if keys is None else keys


class AttentionOutputs(NamedTuple):
    out: Tensor
    lse: Tensor | None
    amax: Tensor | None = None


def total_rows(tensor: Tensor) -> int:
    shape = tensor.shape
    return shape[0] * shape[1] if len(shape) == 4 else shape[0]


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """The batch, token, head and feature strides. A packed tensor counts as a batch of one."""
    strides = tensor.stride()
    return strides if len(strides) == 4 else (0, *strides)


def lse_strides(lse: Tensor | None, token_major: bool) -> tuple[int, int, int]:
    """The batch, token and head strides of an LSE in either layout."""
    if lse is None:
        return 0, 0, 0
    batch, outer, inner = (0, *lse.stride())[-3:]
    return (batch, outer, inner) if token_major else (batch, inner, outer)


def range_strides(key_ranges: Tensor) -> tuple[int, ...]:
    """The strides of the batch, the token, and the step from a start to its end."""
    return (0, *key_ranges.stride())[-3:]


def slope_strides(alibi_slopes: Tensor) -> tuple[int, ...]:
    """The sequence and head strides."""
    return (0, *alibi_slopes.stride())[-2:]


def page_divisor(page_size: int) -> tuple[int, int]:
    """A factor and a shift, with which `key // page_size` is `4 * key * factor >> 32 + shift`."""
    shift = (page_size - 1).bit_length()
    return (1 << 30 + shift) // page_size + 1, shift
