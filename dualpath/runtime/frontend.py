"""The way from a public function to its outputs.

A plain eager call runs from a plan and skips torch's dispatcher, which alone would cost more host
time than all the rest. A call that something in torch has to see goes through the torch op.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from dualpath import dispatch
from dualpath.runtime import (
    autograd,
    flops,
    library,
    plans,
    records,
    settings,
    torch_private,
    tracing,
)
from dualpath.runtime.registry import AnyOp, Args, Op, Outputs
from dualpath.runtime.schema import Schema
from dualpath.runtime.stand_ins import TracedTensor

Result = TypeVar("Result")

_is_compiling, _is_watching = torch.compiler.is_compiling, torch_private.is_watching
_PLAIN = (*tracing.PLAIN_TENSORS, TracedTensor)
_CAST = (torch.float32, torch.bfloat16, torch.float16)


def call(op: Op[Args, Any, Outputs], args: Args) -> Outputs:
    outputs: Outputs
    if _is_compiling() or _is_watching():
        outputs = _through_torch(op, args)
    elif tracing.active.trace is not None:
        outputs = _inlined(op, args)
    else:
        outputs = plans.run(_eager, op, args)
    return outputs


def on_views(
    op: Op[Args, Any, Outputs], views: Callable[[Args], Args]
) -> Callable[[Args], Outputs]:
    """Returns `call(op, views(args))` as a function of `args`, with `views` inside its plan."""

    def eager(op: AnyOp, args: Any) -> Any:
        return _eager(op, views(args))

    def run(args: Args) -> Any:
        if _is_compiling() or _is_watching():
            return _through_torch(op, views(args))
        return plans.run(eager, op, args)

    return run


class Steps(Generic[Args, Result]):
    """A function that calls several ops, and runs as one plan.

    That plan needn't check what one op passes to the next. The function keeps to the rules of
    `tracing`, and needs no gradients. It may run twice, so it must draw no random numbers.
    """

    def __init__(self, function: Callable[[Args], Result], arguments: type[Args]) -> None:
        self.function, self.name, self.schema = function, function.__name__, Schema(arguments)

    def __call__(self, args: Args) -> Result:
        if _is_compiling() or _is_watching():
            return self.function(args)
        result: Result = plans.run(_take_steps, self, args)
        return result


def _take_steps(steps: Steps[Any, Any], args: Any) -> Any:
    return steps.function(args)


def _inlined(op: AnyOp, args: Any) -> Any:
    """An op that is one of `Steps`, while those are traced."""
    if any(map(needs_torch, records.tensors(args).values())):
        tracing.stop()
    return dispatch.run(op, prepared(op, args))


def _eager(op: AnyOp, args: Any) -> Any:
    """This is what a plan is traced from."""
    if any(map(needs_torch, records.tensors(args).values())):
        tracing.stop()
        negated = {name: x for name, x in op.buffers(args).items() if x.is_neg()}
        if negated:
            # torch resolves a negated buffer only for an op that returns it.
            resolved = args._replace(**{name: x.resolve_neg() for name, x in negated.items()})
            return op.copy_to_buffers(call(op, resolved), negated)
        return _through_torch(op, args)
    args = tracing.resume_from(prepared(op, args), _eager)
    inputs = autograd.inputs_needing_gradients(op, args)
    if not inputs:
        return dispatch.run(op, args)
    overrides = settings.current_overrides()
    return autograd.run_recorded(op, args, inputs, overrides, lambda full: dispatch.run(op, full))


def needs_torch(tensor: Tensor) -> bool:
    """Whether its memory doesn't hold its values as they are."""
    return type(tensor) not in _PLAIN or tensor.is_meta or tensor.is_neg()


def _through_torch(op: AnyOp, args: Any) -> Any:
    if not _is_compiling():
        flops.inform_counters()
    if any(is_distributed(tensor) for tensor in records.tensors(args).values()):
        from dualpath.runtime import sharding

        return sharding.run(op, args, call)
    return library.call(op, prepared(op, args), settings.current_overrides())


def is_distributed(tensor: object) -> bool:
    """Importing DTensor takes long, so this looks only at the tensor."""
    return hasattr(tensor, "device_mesh") and hasattr(tensor, "placements")


def prepared(op: AnyOp, args: Any) -> Any:
    """The arguments after autocast and validation."""
    return op.prepare(op.validate(_autocast(op, args) if torch_private.any_autocast() else args))


def _autocast(op: AnyOp, args: Any) -> Any:
    """Casts FP32 or mixed operands. Those that share a 16-bit type keep it, and so do FP8 ones."""
    operands = {name: getattr(args, name) for name in op.autocast(args)}
    operands = {k: x for k, x in operands.items() if isinstance(x, Tensor) and x.dtype in _CAST}
    dtypes = {x.dtype for x in operands.values()}
    if len(dtypes) < 2 and torch.float32 not in dtypes:
        return args
    device = next(iter(operands.values())).device.type
    dtype = autocast_dtype(device)
    if dtype == torch.float32:
        return args
    return args._replace(**{name: x.to(dtype) for name, x in operands.items()})


@tracing.replayed
def autocast_dtype(device: str) -> torch.dtype:
    """FP32 stands for a device on which autocast is off."""
    enabled = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else torch.float32
