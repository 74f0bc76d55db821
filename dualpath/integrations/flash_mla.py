"""FlashMLA's dense decoding interface, on `dualpath.latent_attention`.

Replace `from flash_mla import ...` with `from dualpath.integrations.flash_mla import ...`.
"""

import torch
from torch import Tensor

from dualpath.errors import UnsupportedError
from dualpath.ops.checks import HALVES, INTEGERS, check_tensor
from dualpath.ops.latent_attention.api import latent_attention

__all__ = ["flash_mla_with_kvcache", "get_mla_metadata"]


def get_mla_metadata(
    cache_seqlens: Tensor | None = None, *args: object, **kwargs: object
) -> tuple[Tensor | None, Tensor | None]:
    """Returns placeholders, since each call of `flash_mla_with_kvcache` plans on the device.

    Given lengths, they are tensors, which callers of FlashMLA's first interface copy into the
    buffers of a captured graph. Nothing reads their values.
    """
    if cache_seqlens is None:
        return None, None
    shapes = (1, 8), (cache_seqlens.shape[0] + 1,)
    metadata, num_splits = (cache_seqlens.new_zeros(shape, dtype=torch.int32) for shape in shapes)
    return metadata, num_splits


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: object = None,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends `(B, Sq, H, D)` queries to a `(pages, page size, 1, D)` cache of any page size.

    The first `head_dim_v` features of the cache are the values too. Returns the output, and the
    LSE as `(B, H, Sq)`.
    """
    sparse = {
        "is_fp8_kvcache": is_fp8_kvcache or None,
        "indices": indices,
        "attn_sink": attn_sink,
        "extra_k_cache": extra_k_cache,
        "extra_indices_in_kvcache": extra_indices_in_kvcache,
        "topk_length": topk_length,
        "extra_topk_length": extra_topk_length,
    }
    if given := [name for name, value in sparse.items() if value is not None]:
        raise UnsupportedError(
            f"dualpath does not implement FlashMLA's sparse decoding; leave out {', '.join(given)}"
        )
    _check(q, k_cache, block_table, cache_seqlens, head_dim_v)
    (batch, tokens, _, size), rows = q.shape, q.detach().flatten(0, 1)
    cache = k_cache.detach()[:, :, 0]
    out, lse = latent_attention(
        rows[..., :head_dim_v],
        rows[..., head_dim_v:],
        cache[..., :head_dim_v],
        cache[..., head_dim_v:],
        scale=size**-0.5 if softmax_scale is None else softmax_scale,
        seqlens_k=cache_seqlens,
        page_table=block_table,
        causal=causal,
        return_lse=True,
    )
    return out.unflatten(0, (batch, tokens)), lse.unflatten(1, (batch, tokens)).transpose(0, 1)


def _check(q: Tensor, k_cache: Tensor, table: Tensor, lengths: Tensor, head_dim_v: int) -> None:
    check_tensor("q", q, HALVES, None, "q")
    check_tensor("k_cache", k_cache, (q.dtype,), q.device, "q")
    if q.ndim != 4:
        raise ValueError(f"q has shape {tuple(q.shape)}; it must be (batch, tokens, heads, size)")
    if k_cache.ndim != 4 or k_cache.shape[2:] != (1, q.shape[3]):
        raise ValueError(
            f"k_cache has shape {tuple(k_cache.shape)}; it must be (pages, page size, 1, "
            f"{q.shape[3]}): one head of q's size"
        )
    if not 0 < head_dim_v < q.shape[3]:
        raise ValueError(f"head_dim_v is {head_dim_v}; it must be from 1 to {q.shape[3] - 1}")
    for name, x, axes in (("block_table", table, 2), ("cache_seqlens", lengths, 1)):
        check_tensor(name, x, INTEGERS, q.device, "q")
        if x.ndim != axes or x.shape[0] != q.shape[0]:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; it must have one "
                f"{'row' if axes == 2 else 'length'} for each of q's {q.shape[0]} sequences"
            )
