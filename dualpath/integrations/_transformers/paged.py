"""`generate_batch`, which is transformers' continuous batching over a paged cache."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.generation import continuous_batching

from dualpath.integrations._transformers import NAME, PAGED_NAME, fallback, loading
from dualpath.integrations._transformers.keys import Keys, Window, visible
from dualpath.ops.attention.api import varlen_attention
from dualpath.ops.rotary.api import append_kv

# Releases differ in what they call the function that turns page tables off for all but flash-attn.
_TABLE_CHECKS = ("ensure_block_table_is_available", "ensure_decode_fast_path_is_available")


def install() -> None:
    """Has the scheduler prepare batches as it does for flash-attn: with lengths, and no mask."""
    for name in ("continuous_api", "initialization", "cache"):
        if module := getattr(continuous_batching, name, None):
            loading.count_as_flash(module)
            for check in vars(module).keys() & _TABLE_CHECKS:
                setattr(module, check, _keeping_tables(getattr(module, check)))


def _keeping_tables(check: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(check)
    def unless_ours(config: Any, *args: Any, **kwargs: Any) -> None:
        if config._attn_implementation not in (NAME, PAGED_NAME) or not _has_plain_pages(config):
            check(config, *args, **kwargs)

    return unless_ours


def _has_plain_pages(config: Any) -> bool:
    """A sliding window's cache is a ring, and a latent one must be expanded."""
    config = config.get_text_config()
    kinds = getattr(config, "layer_types", None)
    is_full = (
        set(kinds) == {"full_attention"} if kinds else not getattr(config, "sliding_window", 0)
    )
    return is_full and not getattr(config, "kv_lora_rank", None)


def gathered(
    module: Any, key: Tensor, value: Tensor, cu_seqlens: Any, batch: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """The keys, values and prefix of a batch that has no page table."""
    if isinstance(cu_seqlens, dict):
        is_sliding = getattr(module, "sliding_window", None)
        cu_seqlens = cu_seqlens["sliding_attention" if is_sliding else "full_attention"]
    if batch.get("cache") is None:  # In later releases, the layer has updated the cache.
        return key, value, cu_seqlens
    key, value = batch["cache"].update(
        key, value, module.layer_idx, batch["read_index"], batch["write_index"]
    )
    return key.transpose(0, 1)[None], value.transpose(0, 1)[None], cu_seqlens


def decode(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Any,
    cu_seqlens_k: Tensor,
    batch: dict[str, Any],
    options: dict[str, Any],
) -> Tensor:
    """Appends one token of each request to the cache, and attends to the pages where they lie."""
    table, cache = batch["block_table"], batch.get("cache")
    if cache is None:
        k_pages, v_pages = batch["k_cache"], batch["v_cache"]
    else:
        group, layer = cache.layer_index_to_group_indices[module.layer_idx]
        table = table[group]
        k_pages = cache.key_cache[layer].unflatten(0, (-1, cache.block_size))
        v_pages = cache.value_cache[layer].unflatten(0, (-1, cache.block_size))
    # Each request is a batch entry. Rows that only pad the batch have no keys and no pages.
    q, k, v = (x.permute(2, 0, 1, 3) for x in (query, key, value))
    requests = q.shape[0]
    lengths, table = cu_seqlens_k[: requests + 1].diff(), table[:requests]
    if lacking := fallback.obstacle(q, v_pages):
        fallback.report("an attention layer", "sdpa", lacking)
        k, v = (_appended(*pair, table, lengths) for pair in ((k_pages, k), (v_pages, v)))
        return _decode_in_torch(q, k, v, lengths, **options)
    append_kv(k_pages, v_pages, k, v, seqlens=lengths - 1, page_table=table)
    out = varlen_attention(
        q.squeeze(1), k_pages, v_pages, cu_seqlens_q=cu_seqlens_q[: requests + 1],
        seqlens_k=lengths, page_table=table, causal=True, **options,
    )  # fmt: skip
    return out[None]


def _appended(pages: Tensor, new: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    """Writes each request's last token, and copies all its tokens to a row padded with zeros."""
    # A row that only pads the batch has no page, so it repeats the first row's write.
    rows = torch.arange(len(lengths), device=new.device).where(lengths > 0, 0)
    last, page_size = lengths[rows] - 1, pages.shape[1]
    pages[table[rows, last // page_size], last % page_size] = new[rows, 0].to(pages.dtype)
    tokens = pages[table].flatten(1, 2)
    is_filled = torch.arange(tokens.shape[1], device=new.device) < lengths[:, None]
    return tokens.where(is_filled[..., None, None], 0)


def _decode_in_torch(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, window: Window, **options: Any
) -> Tensor:
    """Takes `(requests, S, H, D)` operands, and returns `(1, requests, H, D)`."""
    mask = visible(Keys(True, window, lengths), len(q), 1, k.shape[1], q.device)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = fallback.attend(q, k, v, mask, None, is_causal=False, dropout=0.0, **options)
    return out.transpose(0, 1)
