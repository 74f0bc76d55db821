"""Registers each op with torch, for the calls that a compiler, a mode or a subclass has to see."""

import functools
from collections.abc import Callable, Sequence
from string import ascii_lowercase
from typing import Any, TypeVar

import torch
from torch import Tensor

from dualpath import dispatch
from dualpath.runtime import autograd, flops, plans, records, settings, torch_private, tracing
from dualpath.runtime.registry import OPS, AnyOp
from dualpath.runtime.schema import Schema

Declared = TypeVar("Declared", bound=AnyOp)
Result = TypeVar("Result")

LIBRARY = torch.library.Library("dualpath", "DEF")

# As arguments, the overrides are traced and guarded, and so hold inside compiled code.
_OVERRIDES = "str? path=None", "bool? cross_check=None"


def register(op: Declared) -> Declared:
    """Defines `torch.ops.dualpath.<name>`, and `<name>_out` if the op can write to a buffer."""
    OPS[op.name] = op
    _define(op, op.name, op.updates)
    if op.writes:
        _define(op, f"{op.name}_out", op.written)
    return op


def call(op: AnyOp, args: Any, overrides: settings.Overrides) -> Any:
    """Runs valid arguments through the torch op."""
    buffer = op.buffer(args)
    function = getattr(torch.ops.dualpath, op.name if buffer is None else f"{op.name}_out")
    outputs = op.outputs(*_as_tuple(function.default(*op.schema.flatten(args), *overrides)))
    return outputs._replace(**op.buffers(args))


def define_composite(name: str, schema: Schema, function: Callable[[Any], Tensor]) -> None:
    """Defines a torch op that compilers trace through, to the ops that `function` calls."""
    _define_function(name, schema, function, "CompositeImplicitAutograd")


def define_opaque(
    name: str,
    schema: Schema,
    function: Callable[[Any], Result],
    allocate: Callable[[Any], Result],
    count_flops: Callable[[Any], int],
    returns: str = "Tensor",
) -> Callable[[Any], Result]:
    """Defines a torch op, without a gradient, that calls `function` whenever compiled code runs."""
    _define_function(name, schema, function, "CompositeExplicitAutograd", returns)
    defined: Any = getattr(torch.ops.dualpath, name).default
    torch.library.register_fake(defined, lambda *x: allocate(schema.unflatten(x)), lib=LIBRARY)
    flops.declare(defined, lambda values: count_flops(schema.unflatten(values)))

    def call(args: Any) -> Result:
        out: Result = defined(*schema.flatten(args), *settings.current_overrides())
        return out

    return call


def _define_function(
    name: str,
    schema: Schema,
    function: Callable[[Any], Any],
    dispatch_key: str,
    returns: str = "Tensor",
) -> None:
    def run(*values: Any) -> Any:
        with settings.overridden(*_overrides(schema, values)):
            return function(schema.unflatten(values))

    listed = ", ".join([*map(str, schema.parameters), *_OVERRIDES])
    LIBRARY.define(f"{name}({listed}) -> {returns}", tags=[torch.Tag.pt2_compliant_tag])
    LIBRARY.impl(name, run, dispatch_key)


def _define(op: AnyOp, name: str, written: Sequence[str]) -> None:
    mutable = {x: f"Tensor({alias}!)" for x, alias in zip(written, ascii_lowercase, strict=False)}
    parameters = [x._replace(type=mutable.get(x.name, x.type)) for x in op.schema.parameters]
    listed = ", ".join([*map(str, parameters), *_OVERRIDES])
    # AOTInductor needs an output that may be absent to say so, and functionalizing forbids that.
    kinds = op.outputs.__annotations__.items()
    results = ", ".join(f"Tensor{'?' * (x is not Tensor and not written)} {n}" for n, x in kinds)
    LIBRARY.define(f"{name}({listed}) -> ({results})", tags=[torch.Tag.pt2_compliant_tag])
    function = getattr(torch.ops.dualpath, name).default
    LIBRARY.impl(name, functools.partial(_real, op), "CompositeExplicitAutograd")
    LIBRARY.impl(name, functools.partial(_autograd, op, function), "Autograd", with_keyset=True)
    torch.library.register_fake(function, functools.partial(_fake, op), lib=LIBRARY)
    torch.library.register_vmap(function, functools.partial(_batched, op, function), lib=LIBRARY)
    if (count := op.flops) is not None:
        flops.declare(function, lambda values: count(op.lower(op.schema.unflatten(values))))


def _real(op: AnyOp, *values: Any) -> Any:
    args = op.schema.unflatten(values)
    with settings.overridden(*_overrides(op.schema, values)):
        return _results(op, args, plans.run(_validate_and_run, op, args))


def _validate_and_run(op: AnyOp, args: Any) -> Any:
    return dispatch.run(op, tracing.resume_from(op.prepare(op.validate(args)), _validate_and_run))


def _fake(op: AnyOp, *values: Any) -> Any:
    args = op.schema.unflatten(values)
    if any(isinstance(x.storage_offset(), torch.SymInt) for x in op.buffers(args).values()):
        torch_private.lower_storage_offsets()
    return _results(op, args, op.allocate(op.lower(args)))


def _autograd(op: AnyOp, function: Any, keys: Any, *values: Any) -> Any:
    """`torch.func` calls this once for each of its levels, as it does for torch's own ops."""
    flops.inform_counters()
    args, overrides = op.schema.unflatten(values), _overrides(op.schema, values)
    for path, tensor in records.tensors(args).items():
        if torch_private.has_tangent(tensor):
            raise NotImplementedError(
                f"{path} has a tangent, but dualpath.{op.name} has no forward-mode derivative; "
                "use reverse mode, such as torch.func.vjp"
            )

    def run(wanted: Any) -> Any:
        with torch_private.below_autograd(function, keys) as below:
            return op.outputs(*_as_tuple(below(*op.schema.flatten(wanted), *overrides)))

    inputs = autograd.inputs_needing_gradients(op, args)
    if not inputs:
        return _results(op, args, run(args))
    # A traced program may be run with gradients that it was not traced with.
    op.validate(args)
    with torch_private.single_level_autograd():
        return _results(op, args, autograd.run_recorded(op, args, inputs, overrides, run))


def _batched(op: AnyOp, function: Any, info: Any, axes: Sequence[Any], *values: Any) -> Any:
    """`vmap` runs the op once for each entry of its batch."""
    names = (parameter.name for parameter in op.schema.parameters)
    for name, value, axis in zip(names, values, axes, strict=False):
        if name in op.written and value is not None and axis is None:
            raise ValueError(f"{name} is not batched, so vmap's entries would overwrite each other")

    def entry(value: Any, axis: Any, index: int) -> Any:
        if isinstance(axis, (list, tuple)):
            return [entry(*pair, index) for pair in zip(value, axis, strict=True)]
        if axis is None:
            return value
        if info.batch_size == 0:  # One entry of zeros gives the outputs' shapes.
            return value.new_zeros(value.shape[:axis] + value.shape[axis + 1 :])
        return value.select(axis, index)

    indices = range(max(info.batch_size, 1))
    runs = [_as_tuple(function(*entry(values, axes, index))) for index in indices]
    outputs = [
        None if x[0] is None else torch.stack(x)[: info.batch_size] for x in zip(*runs, strict=True)
    ]
    return _from_tuple(outputs), _from_tuple([None if x is None else 0 for x in outputs])


def _overrides(schema: Schema, values: Sequence[Any]) -> settings.Overrides:
    path, cross_check, *_ = *values[len(schema.parameters) :], None, None
    return path, cross_check


def _results(op: AnyOp, args: Any, outputs: Any) -> Any:
    """A torch op may not return a buffer that it was given."""
    return _from_tuple(outputs._replace(**dict.fromkeys(op.buffers(args))))


def _as_tuple(results: Any) -> Any:
    return (results,) if results is None or isinstance(results, Tensor) else results


def _from_tuple(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
