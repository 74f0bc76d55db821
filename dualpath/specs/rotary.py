"""The calls of `rotary` and `append_kv`, and the launch that both become on either kernel path."""

from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.specs.attention import MAX_ROWS

PADDING = -1  # Engines give this slot to the tokens that pad a batch.
# A negative length or first position counts as this, so that no token after it is in range.
NOWHERE = -2 * MAX_ROWS


class RotaryCall(NamedTuple):
    """The fields are the arguments of `dualpath.rotary`, which describes them."""

    x: Tensor
    cos: Tensor
    sin: Tensor
    positions: Tensor
    interleaved: bool = False
    conjugate: bool = False
    out: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.x.device


class RotaryOutputs(NamedTuple):
    out: Tensor


class AppendCall(NamedTuple):
    """The fields are the arguments of `dualpath.append_kv`, which describes them.

    Kernels get a call in which `positions` and `cu_seqlens_q` have their defaults filled in.
    """

    k_cache: Tensor
    v_cache: Tensor
    k: Tensor
    v: Tensor
    slots: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    seqlens: Tensor | None = None
    page_table: Tensor | None = None
    cu_seqlens: Tensor | None = None
    cos: Tensor | None = None
    sin: Tensor | None = None
    positions: Tensor | None = None
    interleaved: bool = False
    q: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    advance_q: bool = True

    @property
    def device(self) -> torch.device:
        return self.k.device

    @property
    def fp8(self) -> bool:
        return self.k_cache.dtype.itemsize == 1


class AppendOutputs(NamedTuple):
    k_cache: Tensor
    v_cache: Tensor
    q: Tensor | None
    seqlens: Tensor | None
