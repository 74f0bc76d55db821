"""Records an op's call for autograd, as its `Gradient` declares."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from dualpath.runtime import records, settings, torch_private, tracing
from dualpath.runtime.registry import AnyOp


class _Saved:
    """Marks the place of a saved tensor in a record."""

    def __init__(self, index: int) -> None:
        self.index = index


class _Recording(NamedTuple):
    """What a node keeps beside its saved tensors. It holds no tensor."""

    op: AnyOp
    args: Any
    outputs: Any
    inputs: tuple[str, ...]
    overrides: settings.Overrides


def inputs_needing_gradients(op: AnyOp, args: Any) -> dict[str, Tensor]:
    gradient = op.gradient
    if gradient is None or not torch.is_grad_enabled() or not gradient.applies(args):
        return {}
    return {
        path: tensor
        for path, tensor in records.tensors(args).items()
        if records.without_index(path) in gradient.inputs and tensor.requires_grad
    }


def run_recorded(
    op: AnyOp,
    args: Any,
    inputs: dict[str, Tensor],
    overrides: settings.Overrides,
    run: Callable[[Any], Any],
) -> Any:
    """The outputs of `run(args)`, as a function of `inputs` for autograd."""
    assert op.gradient is not None
    wanted, saved = op.gradient.saved_outputs, list[Tensor]()
    extra = {name: flag for name, flag in wanted.items() if flag and not getattr(args, flag)}
    outputs = run(args._replace(**dict.fromkeys(extra.values(), True)))

    def save(path: str, tensor: Tensor) -> _Saved:
        saved.append(tensor)
        return _Saved(len(saved) - 1)

    unsaved = op.gradient.unsaved if op.gradient.saves_inputs else records.tensors(args)
    recording = _Recording(
        op,
        records.replace(args, Tensor, lambda path, x: None if path in unsaved else save(path, x)),
        records.replace(outputs, Tensor, lambda name, x: save(name, x) if name in wanted else None),
        tuple(inputs),
        overrides,
    )
    _attach(op)((recording, tuple(saved), outputs), *inputs.values())
    return outputs._replace(**dict.fromkeys(extra))


def no_second_derivative(name: str) -> Callable[..., NoReturn]:
    def backward(*_: object) -> NoReturn:
        raise NotImplementedError(f"dualpath's {name} has no second derivative")

    return backward


class _Node(torch_private.SingleLevelFunction):
    """The kernels have already run. Applying this only makes it their outputs' `grad_fn`."""

    @staticmethod
    def forward(ctx: Any, state: tuple[_Recording, tuple[Tensor, ...], Any], *_: Tensor) -> Any:
        ctx.recording, saved, outputs = state
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        (op, args, outputs, inputs, overrides), saved = ctx.recording, ctx.saved_tensors
        if all(gradient is None for gradient in upstream):
            return (None,) * (1 + len(inputs))
        args, outputs = records.replace((args, outputs), _Saved, lambda _, x: saved[x.index])
        with settings.overridden(*overrides):
            gradients = op.gradient.backward(args, outputs, op.outputs(*upstream), inputs)
        return None, *(gradients[path] for path in inputs)


@functools.cache
def _attach(op: AnyOp) -> Callable[..., None]:
    """Each op has a subclass of its own, whose name shows in `grad_fn` and in profiles."""
    node: Any = type(op.name.title().replace("_", ""), (_Node,), {})
    apply = node.apply

    def attach(*arguments: Any) -> None:
        apply(*arguments)

    return tracing.replayed(attach)
