"""The calls that a mixture-of-experts layer's kernels take.

A *choice* is one entry of `expert_ids`, at index `token * top_k + k`. Every path gives each choice
of a real expert one *row*, by a stable sort on the expert. The other choices add nothing, whatever
their weights hold, and the rows left over for them come last.

Sums are in FP32. With `round` to the tokens' dtype, a row of weight w has

    preactivation = round(x @ up.T + up_bias)
    hidden = round(activation(preactivation))
    out += w * (hidden @ down.T + down_bias)

    dhidden = round(dout @ down)
    dw = dhidden . hidden + dout . down_bias
    dpreactivation = round(activation's gradient at preactivation, for w * dhidden)
    dx += dpreactivation @ up
    dup += dpreactivation.T @ x             dup_bias += dpreactivation
    ddown += dout.T @ round(w * hidden)     ddown_bias += w * dout

A path may also round a row's term of `out` (before w) and of `dx`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.specs.activations import Activation
from dualpath.specs.grouped_gemm import GemmCall, Storage

# With up to this many rows for an average expert, the weights' bytes set the time.
DECODE_ROWS = 32


class Projection(NamedTuple):
    """One matrix for each expert. The fields are those of a `GemmCall`."""

    weights: Tensor  # (E, N, K), or K / 2 wide for 4-bit elements
    storage: Storage
    weight_scales: Tensor | None = None
    amax: Tensor | None = None
    group_sizes: Tensor | None = None
    bias: Tensor | None = None

    def on(self, a: Tensor, offsets: Tensor) -> GemmCall:
        """The grouped GEMM of rows `a` with these matrices."""
        return GemmCall(a=a, offsets=offsets, dtype=a.dtype, **self._asdict())

    @property
    def by_column(self) -> bool:
        """Whether the weights are plain, and contiguous along N instead of K."""
        return self.on(self.weights, self.weights).by_column


class MoeCall(NamedTuple):
    x: Tensor  # (T, H)
    up: Projection  # N is 2I, in the order that `activation.interleave` gives.
    down: Projection
    expert_ids: Tensor  # (T, K), int32 or int64
    expert_weights: Tensor  # (T, K), FP32, BF16 or FP16
    activation: Activation
    out: Tensor | None = None
    keeps_preactivation: bool = False

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def experts(self) -> int:
        return self.up.weights.shape[0]

    @property
    def inner(self) -> int:
        return self.up.weights.shape[1] // 2

    @property
    def top_k(self) -> int:
        return self.expert_ids.shape[1]

    @property
    def rows(self) -> int:
        return self.x.shape[0] * self.top_k

    @property
    def is_decode(self) -> bool:
        return self.rows <= DECODE_ROWS * self.experts


class MoeOutputs(NamedTuple):
    out: Tensor  # It has any strides if it is the caller's, and is contiguous otherwise.
    preactivation: Tensor | None  # It is a contiguous (rows, 2I), with zeros in the rows left over.


class Wanted(NamedTuple):
    """The gradients that take a pass of their own. That of the routing weights takes none."""

    dx: bool = True
    dup: bool = True
    ddown: bool = True
    dbiases: bool = True


class MoeBackwardCall(NamedTuple):
    dout: Tensor
    preactivation: Tensor  # It is contiguous.
    forward: MoeCall  # Its weights are plain.
    wanted: Wanted

    @property
    def device(self) -> torch.device:
        return self.dout.device


class MoeGradients(NamedTuple):
    """Each has its input's dtype. All are contiguous, but for `.mT` of weights `by_column`."""

    dx: Tensor | None
    dup: Tensor | None
    ddown: Tensor | None
    dexpert_weights: Tensor
    dup_bias: Tensor | None
    ddown_bias: Tensor | None


def has_work(call: MoeCall, outputs: MoeOutputs | MoeGradients) -> bool:
    """False if there is no token, choice or expert. The outputs are then zeroed here."""
    if call.rows > 0 and call.experts > 0:
        return True
    for output in outputs:
        if output is not None:
            output.zero_()
    return False


class Routing(NamedTuple):
    """The sorted choices. All but `weights` are int32, and every element is written."""

    offsets: Tensor  # (E,). An expert's rows end here.
    rows: Tensor  # (T, K). This is each choice's row.
    tokens: Tensor  # (T * K,). This is each row's token, also in the rows left over.
    weights: Tensor  # (T * K,), FP32. It is 0 in the rows left over.


class RouteCall(NamedTuple):
    expert_ids: Tensor
    expert_weights: Tensor
    experts: int

    @property
    def device(self) -> torch.device:
        return self.expert_ids.device

    def allocate(self) -> Routing:
        ids = self.expert_ids
        return Routing(
            offsets=ids.new_empty((self.experts,), dtype=torch.int32),
            rows=ids.new_empty(ids.shape, dtype=torch.int32),
            tokens=ids.new_empty((ids.numel(),), dtype=torch.int32),
            weights=ids.new_empty((ids.numel(),), dtype=torch.float32),
        )

    def has_work(self, outputs: Routing) -> bool:
        """False if there is no choice or no expert. The outputs are then zeroed here."""
        if self.expert_ids.numel() and self.experts:
            return True
        for output in outputs:
            output.zero_()
        return False


class CombineCall(NamedTuple):
    """`out[token] += row_weights[row] * terms[row]` for each of the token's rows, in FP32.

    A row that is negative, or at or past the last offset, adds nothing. Kernels get dense tensors.
    """

    terms: Tensor  # (T * K, H)
    rows: Tensor  # (T, K)
    offsets: Tensor
    row_weights: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.terms.device

    def has_work(self, out: Tensor) -> bool:
        """False if there is nothing to add up. `out` is then zeroed here."""
        if self.terms.numel() and self.offsets.numel():
            return True
        out.zero_()
        return False
