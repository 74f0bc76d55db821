"""Makes a backward pass fail where it would silently miss a tensor that was quantized.

A `QuantizedTensor` has no gradient. One that was made from a tensor that requires one remembers
that, outside its fields, and a GEMM ties its result to that tensor by a node that raises.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from dualpath.errors import UnsupportedError
from dualpath.formats import QuantizedTensor
from dualpath.runtime import torch_private


@torch.library.custom_op("dualpath::refuse_gradient", mutates_args=())
def _refuse(gradient: Tensor) -> Tensor:
    """As an op, it raises when a compiled backward pass runs, and not while that is traced.

    Such a pass gives an unused output a gradient of 0, and then nothing is lost.
    """
    if not gradient.any():
        return gradient.clone()
    raise UnsupportedError(
        "a quantized operand has no gradient, and this one was made from a tensor that requires "
        "one. To train in low precision, pass the tensor itself, with the recipe= argument. To "
        "keep it frozen, quantize it under torch.no_grad() or after .detach()."
    )


_refuse.register_fake(torch.empty_like)


class _Cut(torch.autograd.Function):
    """A zero that depends on `source` without keeping its values."""

    generate_vmap_rule = True

    @staticmethod
    def forward(source: Tensor) -> Tensor:
        return torch.zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.like = inputs[0].shape, inputs[0].device, inputs[0].dtype

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        shape, device, dtype = ctx.like
        refused: Tensor = _refuse(gradient)
        return refused.to(device, dtype).expand(shape)


class _Tie(torch.autograd.Function):
    """`out - cut` in place, with no kernel."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, cut: Tensor) -> Tensor:
        ctx.mark_dirty(out)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, torch.ones(())


class _TracedTie(torch.autograd.Function):
    """`out - cut`. The true gradient of `cut` would be a sum, which may cancel to 0."""

    generate_vmap_rule = True

    @staticmethod
    def forward(out: Tensor, cut: Tensor) -> Tensor:
        return out - cut

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.any().to("cpu", torch.float32)


def remember(quantized: QuantizedTensor, source: Tensor) -> None:
    """A parameter is held weakly, since it is often quantized in order to free it."""
    if torch.is_grad_enabled():
        weak = source.is_leaf and not torch.compiler.is_compiling()
        object.__setattr__(
            quantized, "_source", weakref.ref(source) if weak else _Cut.apply(source)
        )


def tied(out: Tensor, operand: QuantizedTensor) -> Tensor:
    cut = operand._source
    if cut is None or not torch.is_grad_enabled():
        return out
    if not isinstance(cut, Tensor):
        source = cut()
        if source is None or not source.requires_grad:
            return out
        cut = _Cut.apply(source)
    result: Tensor
    if torch.compiler.is_compiling() or torch_private.is_watching():
        result = _TracedTie.apply(out, cut)
    else:
        result = _Tie.apply(out, cut)
    return result
