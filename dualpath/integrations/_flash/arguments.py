"""Reads flash-attn's conventions for windows, caps, descales and stacked operands."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dualpath.errors import UnsupportedError
from dualpath.formats import FP8_DTYPES
from dualpath.ops.attention.validate_serving import DESCALES

Window = Sequence[int | Tensor | None] | Tensor
Bounds = tuple[int | None, int | None]
# The output alone, or followed by what a flag asked for.
Results = Tensor | tuple[Tensor | None, ...]


def refuse(**requested: bool) -> None:
    """Raises if any of these arguments asks for something."""
    if any(requested.values()):
        names = [name for name, asked in requested.items() if asked]
        raise UnsupportedError(
            f"dualpath does not implement flash-attn's {', '.join(names)}; leave "
            f"{'it' if len(names) == 1 else 'them'} at the default"
        )


def bounds(window_size: Window) -> Bounds:
    """Versions 2 and 3 write an open side as a negative number."""
    left, right = _pair(window_size)
    return _open_if_negative(left), _open_if_negative(right)


def bounds_4(window_size: Window, causal: bool) -> Bounds:
    """In version 4, a negative side left out the diagonal up to b36, and is open in b43.

    It is open here if it is -1 beside a number, or if the window would otherwise hold no key.
    """
    left, right = _pair(window_size)
    if causal:
        right = 0
    if left is not None and right is not None and (left == -1 or right == -1 or left + right < 0):
        return _open_if_negative(left), _open_if_negative(right)
    return left, right


def _open_if_negative(side: int | None) -> int | None:
    return None if side is None or side < 0 else side


def _pair(window_size: Window) -> Bounds:
    sides = window_size.tolist() if isinstance(window_size, Tensor) else window_size
    if not isinstance(sides, (tuple, list)) or len(sides) != 2:
        raise TypeError(f"window_size is {window_size!r}; it must be a pair (left, right)")
    return _side(sides[0]), _side(sides[1])


def _side(side: int | Tensor | None) -> int | None:
    return operator.index(side) if isinstance(side, Tensor) else side


def cap(softcap: float | None) -> float | None:
    """In versions 2 and 3, only a positive number is a cap."""
    return softcap if softcap and softcap > 0 else None


def cap_4(softcap: float | None) -> float | None:
    """Version 4 applies a negative cap, and `c * tanh(x / c)` is even in c."""
    return abs(softcap) if softcap else None


def descales_3(q: Tensor, k: Tensor, *descales: Tensor | None) -> dict[str, Any]:
    """Version 3 reads them only beside FP8 operands, and engines pass them with any dtype."""
    given = zip(DESCALES, (q, k, k), descales, strict=True)
    return {name: x for name, of, x in given if isinstance(of, Tensor) and of.dtype in FP8_DTYPES}


def missing_descales(q: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    """In flash-attn, a descale that FP8 operands lack is 1."""
    needed = DESCALES if q.dtype in FP8_DTYPES else DESCALES[1:]
    missing = [name for name in needed if options.get(name) is None]
    return dict.fromkeys(missing, torch.ones((), device=q.device)) if missing else {}


def descales_4(scales: object) -> dict[str, Any]:
    """The fields are compared, so that the real package's `TensorwiseScales` is taken too."""
    if scales is None:
        return {}
    if not isinstance(scales, tuple) or getattr(scales, "_fields", None) != ("q", "k", "v"):
        raise UnsupportedError(
            f"scales is a {type(scales).__name__}; of flash-attn's scales, dualpath implements "
            "only TensorwiseScales"
        )
    return dict(zip(DESCALES, scales, strict=True))


def trains(*inputs: Tensor | None) -> bool:
    """Version 4 returns the LSE unasked in this case."""
    return any(isinstance(x, Tensor) and x.requires_grad for x in inputs)


def unstack(name: str, stacked: Tensor, axes: tuple[str, ...], count: int) -> tuple[Tensor, ...]:
    """Views of the operands in a tensor of shape `(*axes, count, heads, head size)`."""
    if stacked.ndim != len(axes) + 3 or stacked.shape[-3] != count:
        raise ValueError(
            f"{name} has shape {tuple(stacked.shape)}; it must be "
            f"({', '.join(axes)}, {count}, heads, head size)"
        )
    return stacked.unbind(-3)


def kv_heads(qkv: Tensor, q_heads: int | None) -> int:
    """The number of KV heads in a tensor of shape `(B, S, Hq + 2 * Hkv, D)`."""
    heads = qkv.shape[2]
    if q_heads is None or not 0 < q_heads < heads or (heads - q_heads) % 2:
        raise ValueError(
            f"num_heads_q is {q_heads}; it must leave k and v an equal share of qkv's {heads} heads"
        )
    return (heads - q_heads) // 2
