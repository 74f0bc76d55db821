"""What flash-attn's cache function does before it attends, in plain PyTorch with no host read."""

import torch
from torch import Tensor

from dualpath.ops.checks import check_shape, check_tensor


def lengths_before(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: int | Tensor | None,
    table: Tensor | None,
) -> Tensor:
    for name, tensor in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache)):
        check_tensor(name, tensor, (torch.bfloat16, torch.float16), None, "q")
        if tensor.ndim != 4:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must have four axes")
    if not isinstance(cache_seqlens, Tensor):
        capacity = k_cache.shape[1] * (1 if table is None else table.shape[-1])
        length = capacity if cache_seqlens is None else cache_seqlens
        return torch.full(q.shape[:1], length, device=q.device)
    check_tensor("cache_seqlens", cache_seqlens, (torch.int32, torch.int64), q.device, "q")
    check_shape("cache_seqlens", cache_seqlens, (q.shape[0],), "one length per batch entry")
    return cache_seqlens


def positions_after(lengths: Tensor, count: int) -> Tensor:
    return lengths[:, None] + torch.arange(count, device=lengths.device)


def rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotates the first `2 * cos.shape[1]` features."""
    if cos.ndim != 2 or sin.shape != cos.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"rotary_cos and rotary_sin have shapes {tuple(cos.shape)} and {tuple(sin.shape)}; "
            f"both must be (positions, at most {x.shape[-1] // 2})"
        )
    width, axis = 2 * cos.shape[1], -1 if interleaved else -2
    cos, sin = (table[_unwrapped(positions)][:, :, None].float() for table in (cos, sin))
    a, b = x[..., :width].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)
    return torch.cat([turned.to(x.dtype), x[..., width:]], -1)


def append(
    caches: tuple[Tensor, Tensor],
    new: tuple[Tensor, Tensor],
    positions: Tensor,
    table: Tensor | None,
) -> None:
    """A position outside the cache fails torch's index check, and overwrites nothing else."""
    for name, cache, values in zip("kv", caches, new, strict=True):
        check_tensor(name, values, (cache.dtype,), cache.device, f"{name}_cache")
        check_shape(name, values, (*positions.shape, *cache.shape[2:]), "new tokens for its cache")
    positions, page_size = _unwrapped(positions), caches[0].shape[1]
    if table is None:
        place = torch.arange(len(positions), device=positions.device)[:, None], positions
    else:
        place = _unwrapped(table.gather(1, positions // page_size)), positions % page_size
    for cache, values in zip(caches, new, strict=True):
        cache.index_put_(place, values)


def _unwrapped(index: Tensor) -> Tensor:
    """torch would count a negative index from the end."""
    return index.long().masked_fill(index < 0, 1 << 62)
