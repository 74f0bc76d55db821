"""Lets a call that has no backward pass take inputs that require grad, as flash-attn does."""

from typing import Any

import torch
from torch import Tensor

from dualpath.errors import UnsupportedError


@torch.library.custom_op("dualpath::refuse_attention_backward", mutates_args=())
def _refuse(gradient: Tensor) -> Tensor:
    """As an op, it raises when a compiled backward pass runs, and not while that is traced."""
    raise UnsupportedError(
        "paged and FP8 attention have no backward pass, nor has qv on latent_attention"
    )


_refuse.register_fake(torch.empty_like)


class _Zero(torch.autograd.Function):
    """A zero that depends on `source` without keeping its values."""

    @staticmethod
    def forward(ctx: Any, source: Tensor) -> Tensor:
        ctx.like = source.shape, source.dtype
        return torch.zeros((), device=source.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        shape, dtype = ctx.like
        refused: Tensor = _refuse(gradient)
        return refused.to(dtype).expand(shape)


def tie(results: tuple[Tensor | None, ...], sources: list[Tensor]) -> None:
    """Makes a backward pass from any result to any source raise."""
    zero = torch.stack([_Zero.apply(source) for source in sources]).sum()
    for result in results:
        if result is not None:
            result.sub_(zero)
