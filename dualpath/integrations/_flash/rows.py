"""Where sequences lie in flash-attn's dense and packed tensors, found with no host read."""

import torch
from torch import Tensor

from dualpath.ops.checks import INTEGERS, check_shape, check_tensor


def check_side(name: str, operand: Tensor, prefix_name: str, prefix: Tensor | None) -> None:
    """An operand is packed if it has a prefix, and dense if it has none."""
    if not isinstance(operand, Tensor):
        raise TypeError(f"{name} is a {type(operand).__name__}; it must be a tensor")
    if operand.ndim != (4 if prefix is None else 3):
        needed = (
            f"without {prefix_name} it must be (batch, tokens, heads, head size)"
            if prefix is None
            else f"with {prefix_name} it must be (tokens, heads, head size)"
        )
        raise ValueError(f"{name} has shape {tuple(operand.shape)}; {needed}")
    if prefix is not None and not isinstance(prefix, Tensor):
        raise TypeError(f"{prefix_name} is a {type(prefix).__name__}; it must be a tensor")


def check_per_sequence(name: str, values: Tensor, x: Tensor, prefix: Tensor | None) -> None:
    check_tensor(name, values, INTEGERS, x.device, "the operands")
    check_shape(name, values, (batch_size(x, prefix),), "one for each sequence")


def batch_size(x: Tensor, prefix: Tensor | None) -> int:
    return x.shape[0] if prefix is None else prefix.shape[0] - 1


def lengths(x: Tensor, prefix: Tensor | None, used: Tensor | None) -> Tensor:
    if used is not None:
        return used
    if prefix is not None:
        return prefix.diff()
    return torch.full(x.shape[:1], x.shape[1], dtype=torch.int32, device=x.device)


def even_prefix(dense: Tensor) -> Tensor:
    batch, rows = dense.shape[:2]
    if rows == 0:
        return torch.zeros(batch + 1, dtype=torch.int64, device=dense.device)
    return torch.arange(0, (batch + 1) * rows, rows, device=dense.device)


def packs_without_copy(dense: Tensor) -> bool:
    batch, rows = dense.shape[:2]
    return batch == 1 or rows == 1 or dense.stride(0) == rows * dense.stride(1)


def places(x: Tensor, prefix: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's sequence and its position there. Both broadcast to the token axes of `x`.

    A packed row that is in no sequence counts as one of the nearest.
    """
    tokens = torch.arange(x.shape[-3], dtype=torch.int32, device=x.device)
    if prefix is None:
        return torch.arange(x.shape[0], device=x.device)[:, None], tokens
    sequence = torch.searchsorted(prefix[1:-1].contiguous(), tokens, right=True)
    return sequence, tokens - prefix[sequence]
