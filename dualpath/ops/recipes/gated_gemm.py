"""An expert layer in BlockFP8, from its tokens to its hidden rows, with Hopper's fusion."""

from typing import Any, NamedTuple

from torch import Tensor

from dualpath import dispatch
from dualpath.cute_kernels.grouped_gemm.sm90 import launch_gate
from dualpath.formats import BlockFP8, QuantizedTensor, encoding_of
from dualpath.ops import kernels
from dualpath.ops.grouped_gemm.api import FORWARD, grouped_gemm
from dualpath.ops.grouped_gemm.arguments import GemmArguments, stacked_shape
from dualpath.ops.quantize import lower, validate
from dualpath.ops.quantize.arguments import GatedArguments
from dualpath.ops.quantize_routed.api import quantize_routed
from dualpath.ops.recipes.weights import Weight, plain_part
from dualpath.runtime import frontend, library, records, torch_private
from dualpath.runtime.schema import Schema
from dualpath.specs.routed import GateCall, StripOutputs

RECIPE, _STRIPS = "blockfp8", BlockFP8()
_GATE = kernels.cute("gated_gemm_sm90", launch_gate, kernels.ON_HOPPER)


class Arguments(NamedTuple):
    """The fields from `kind` on are `gated_activation`'s."""

    x: Tensor
    weight: Tensor | QuantizedTensor  # (E, 2I, H)
    bias: Tensor | None
    offsets: Tensor  # This and the next two are the routing's.
    sizes: Tensor
    tokens: Tensor
    saves: bool
    is_trained: bool
    columnwise: bool = False  # A quantized weight is (E, H, 2I).
    kind: str = "swiglu"
    interleave: int | None = None
    limit: float | None = None
    alpha: float | None = None
    offset: float | None = None
    beta1: float | None = None
    beta2: float | None = None

    @property
    def gate(self) -> dict[str, Any]:
        first = self._fields.index("kind")
        return dict(zip(self._fields[first:], self[first:], strict=True))

    @property
    def features(self) -> int:
        shape = self.weight.shape if isinstance(self.weight, Tensor) else stacked_shape(self.weight)
        return shape[2 if self.columnwise else 1]


def hidden_rows(args: Arguments) -> StripOutputs:
    """A compiler sees one op, which finds the weight's copy and picks its kernels when it runs."""
    is_traced = type(args.offsets) in torch_private.TRACED_TENSORS
    return StripOutputs(*_as_one_op(args)) if is_traced else _with_quantized_weight(args)


def _with_quantized_weight(args: Arguments) -> StripOutputs:
    given = Weight.of(args.weight, RECIPE, args.is_trained)
    weight, plain = given.looked_up(plain_part(args.weight), backward=False)
    operand = weight.operand(plain, weight.by_column)
    return StripOutputs(*_STEPS(args._replace(weight=operand, columnwise=weight.by_column)))


def _recipe_gate(args: Arguments) -> tuple[Any, ...]:
    data, scales, *_ = _routed(args, args.x, tokens=args.tokens)
    rows = QuantizedTensor(_STRIPS, data.shape, data, scales)
    return tuple(_activated(args, rows))


def _activated(args: Arguments, rows: QuantizedTensor) -> StripOutputs:
    gemm = GemmArguments(rows, args.weight, args.offsets, args.x.dtype, args.bias, args.columnwise)

    def apart() -> StripOutputs:
        return _routed(args, grouped_gemm(**gemm._asdict()), companion=args.saves, **args.gate)

    tensors = records.tensors(args).values()
    if torch_private.is_watching() or any(map(frontend.needs_torch, tensors)):
        return apart()
    gate = GatedArguments(args.x, **args.gate)
    gate = gate._replace(**validate.gated_parameters(gate, args.features, "the inner size"))
    call = GateCall(FORWARD.lower(FORWARD.validate(gemm)), lower.gated(gate), args.saves)
    return dispatch.run_fusion(_GATE, call, lambda: StripOutputs(*_allocate(args)), apart)


def _routed(args: Arguments, x: Tensor, **given: Any) -> StripOutputs:
    found = quantize_routed(x, fmt=_STRIPS, group_sizes=args.sizes, **given)
    assert found.rowwise_data is not None and found.rowwise_scales is not None
    saved = found.companion_data, found.companion_scales
    return StripOutputs(found.rowwise_data, found.rowwise_scales, *saved)


def _empty(args: Arguments, columns: int) -> list[Any]:
    rows = args.tokens.shape[0]
    return lower.empty_direction(args.x, encoding_of(_STRIPS), rows, columns, False, None)


def _allocate(args: Arguments) -> list[Any]:
    return _empty(args, args.features // 2) + (_empty(args, args.features) if args.saves else [])


def _run_compiled(args: Arguments) -> list[Tensor]:
    plain = plain_part(args.weight)
    may_keep = args.is_trained and not (plain is None or torch_private.is_in_inductor_pool(plain))
    return [x for x in _with_quantized_weight(args._replace(is_trained=may_keep)) if x is not None]


def _flops(args: Arguments) -> int:
    return 2 * args.tokens.shape[0] * args.x.shape[1] * args.features


_STEPS = frontend.Steps(_recipe_gate, Arguments)
_as_one_op = library.define_opaque(
    "recipe_gated_gemm", Schema(Arguments), _run_compiled, _allocate, _flops, returns="Tensor[]"
)
