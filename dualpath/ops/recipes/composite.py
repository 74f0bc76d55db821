"""A differentiable function that is made of registered ops, and saves what it chooses.

`torch.compile` sees it as one torch op, which it then takes apart into those ops.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from dualpath.runtime import library, settings, torch_private
from dualpath.runtime.schema import Schema

Args = TypeVar("Args")
Gradients = Mapping[str, Tensor | None]


class Forward(NamedTuple):
    """`backward(dout, *saved)` gives gradients by field. It must hold no activation itself."""

    out: Tensor
    saved: tuple[Tensor | None, ...] = ()
    backward: Callable[..., Gradients] | None = None


class Composite(Generic[Args]):
    """`forward` takes valid arguments, a recipe, and those of `inputs` that need a gradient."""

    def __init__(
        self,
        name: str,
        arguments: type[Args],
        inputs: tuple[str, ...],
        forward: Callable[[Args, str, Collection[str]], Forward],
    ) -> None:
        self.name, self.inputs, self.forward = name, inputs, forward
        record: Any = NamedTuple
        self.schema = Schema(record(name, [("recipe", str), ("layer", arguments)]))
        self.node: Any = type(name.title().replace("_", ""), (_Node,), {})
        library.define_composite(name, self.schema, lambda call: self._run(call.layer, call.recipe))

    def __call__(self, args: Args, recipe: str) -> Tensor:
        if not torch.compiler.is_compiling():
            return self._run(args, recipe)
        function = getattr(torch.ops.dualpath, self.name).default
        out: Tensor = function(*self.schema.flatten((recipe, args)), *settings.current_overrides())
        return out

    def _run(self, args: Args, recipe: str) -> Tensor:
        needed = {}
        for name in self.inputs if torch.is_grad_enabled() else ():
            tensor = getattr(args, name)
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                needed[name] = tensor
        if torch_private.is_transforming():
            raise NotImplementedError("a recipe doesn't work under torch.func; use torch.autograd")
        if not needed:
            return self.forward(args, recipe, ()).out
        out: Tensor = self.node.apply((self.forward, args, recipe, tuple(needed)), *needed.values())
        return out


class _Node(torch_private.SingleLevelFunction):
    @staticmethod
    def forward(
        ctx: Any, state: tuple[Callable[..., Forward], Any, str, Any], *_: Tensor
    ) -> Tensor:
        forward, args, recipe, ctx.needed = state
        out, saved, ctx.differentiate = forward(args, recipe, ctx.needed)
        ctx.overrides = settings.current_overrides()
        ctx.save_for_backward(*saved)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "a recipe has no second derivative, so its backward pass refuses create_graph=True"
            )
        with settings.overridden(*ctx.overrides):
            gradients = ctx.differentiate(dout, *ctx.saved_tensors)
        return None, *[gradients[name] for name in ctx.needed]
