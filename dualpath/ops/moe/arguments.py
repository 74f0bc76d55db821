"""The expert layer's records, and the calls that kernels get for them."""

from typing import NamedTuple

from torch import Tensor

from dualpath.formats import QuantizedTensor
from dualpath.ops.grouped_gemm import arguments as gemm
from dualpath.ops.quantize.arguments import GatedArguments, GatedParameters
from dualpath.ops.quantize.lower import gated
from dualpath.specs.moe import MoeBackwardCall, MoeCall, Projection, Wanted

Weights = Tensor | QuantizedTensor


class MoeArguments(NamedTuple):
    """The fields but the last are the arguments of `dualpath.moe`, which describes them."""

    x: Tensor
    up: Tensor | QuantizedTensor
    down: Tensor | QuantizedTensor
    expert_ids: Tensor
    expert_weights: Tensor
    activation: str = "swiglu"
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    out: Tensor | None = None
    interleave: int | None = None
    limit: float | None = None
    alpha: float | None = None
    offset: float | None = None
    beta1: float | None = None
    beta2: float | None = None
    keeps_preactivation: bool = False  # Autograd sets it.

    @property
    def gated(self) -> GatedArguments:
        """The activation, as the op of that name takes it."""
        parameters = {name: getattr(self, name) for name in GatedParameters.__annotations__}
        return GatedArguments(self.x, self.activation, **parameters)


class MoeBackwardArguments(NamedTuple):
    dout: Tensor
    preactivation: Tensor
    forward: MoeArguments
    dx: bool = True  # These are the fields of `Wanted`.
    dup: bool = True
    ddown: bool = True
    dbiases: bool = True


def lower(args: MoeArguments) -> MoeCall:
    return MoeCall(
        x=args.x,
        up=_projection(args, args.up, args.up_bias),
        down=_projection(args, args.down, args.down_bias),
        expert_ids=args.expert_ids,
        expert_weights=args.expert_weights,
        activation=gated(args.gated),
        out=args.out,
        keeps_preactivation=args.keeps_preactivation,
    )


def lower_backward(args: MoeBackwardArguments) -> MoeBackwardCall:
    wanted = Wanted(args.dx, args.dup, args.ddown, args.dbiases)
    return MoeBackwardCall(args.dout, args.preactivation.contiguous(), lower(args.forward), wanted)


def _projection(args: MoeArguments, weights: Weights, bias: Tensor | None) -> Projection:
    """Lowering a GEMM only passes its rows and offsets on, so any tensors can stand in."""
    b = weights.mT if isinstance(weights, Tensor) else weights
    call = gemm.lower(gemm.GemmArguments(args.x, b, args.expert_ids, bias=bias))
    return Projection._make(getattr(call, name) for name in Projection._fields)
