"""One attention layer of a vLLM model: a launch to write the cache, and one to attend."""

from typing import Any

import torch
from torch import Tensor

from dualpath.integrations._vllm.refusals import refuse_other_values, refuse_unless_unset
from dualpath.integrations._vllm.step import Step
from dualpath.ops.attention.api import varlen_attention
from dualpath.ops.rotary.api import append_kv

PLAIN_CACHES = ("auto", "float16", "bfloat16")
# vLLM allocates these as bytes.
FP8_CACHES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_UNCACHED = ("encoder", "encoder_only")
KINDS = ("decoder", "encoder_decoder", *_UNCACHED)


class Attention:
    """The names and order of the arguments are vLLM's."""

    deterministic = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: object,
    ) -> None:
        refuse_unless_unset(**others)
        refuse_other_values("kv_cache_dtype", kv_cache_dtype, (*PLAIN_CACHES, *FP8_CACHES))
        refuse_other_values("attn_type", attn_type, KINDS)
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale = head_size, float(scale)
        self.kv_cache_dtype, self.softcap = kv_cache_dtype, logits_soft_cap or None
        self.has_cache = attn_type not in _UNCACHED
        # vLLM's window counts the query's own token.
        self.reach = None if sliding_window is None else sliding_window - 1
        self.sinks = sinks  # The model loads their values later, in place.
        self.alibi_slopes = (
            None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        )

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self.has_cache or kv_cache.numel() == 0:  # vLLM profiles before it has a cache.
            return
        key, value, slots = unpadded(key, value, slot_mapping)
        k_cache, v_cache = self._split(kv_cache)
        append_kv(k_cache, v_cache, key, value, slots, **self._descales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            refuse_unless_unset(output_scale=output_scale, output_block_scale=output_block_scale)
        step = attn_metadata
        if step is None:  # This is a profiling run.
            return output.zero_()
        keys: dict[str, Any] = {}
        if self.has_cache:
            key, value = self._split(kv_cache)
            keys = self._descales(layer, step.seq_lens.shape[0])
            keys.update(seqlens_k=step.seq_lens, page_table=step.block_table)
        causal = step.causal and self.has_cache
        # Padding rows are in no sequence, so they cost nothing and need no slicing.
        varlen_attention(
            query, key, value, cu_seqlens_q=step.query_start_loc, scale=self.scale, causal=causal,
            window=(self.reach, None if causal else self.reach), softcap=self.softcap,
            alibi_slopes=self.alibi_slopes, sinks=self.sinks, deterministic=self.deterministic,
            out=output, **keys,
        )  # fmt: skip
        return output

    def _split(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """vLLM's cache is `(blocks, heads, block size, K then V)`, in any order in memory."""
        if self.kv_cache_dtype in FP8_CACHES:
            kv_cache = kv_cache.view(FP8_CACHES[self.kv_cache_dtype])
        pages = kv_cache.transpose(1, 2)
        return pages[..., : self.head_size], pages[..., self.head_size :]

    def _descales(self, layer: Any, batch: int | None = None) -> dict[str, Any]:
        """A layer has one scale or one for each KV head, which attention takes for each request."""
        if self.kv_cache_dtype not in FP8_CACHES:
            return {}
        descales = {"k_descale": layer._k_scale, "v_descale": layer._v_scale}
        return {
            name: x if batch is None or x.numel() == 1 else x.expand(batch, -1)
            for name, x in descales.items()
        }


def unpadded(key: Tensor, value: Tensor, slots: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Outside a full CUDA graph, vLLM may pad the tokens and not their slots."""
    count = min(key.shape[0], slots.shape[0])
    if key.shape[0] == slots.shape[0]:
        return key, value, slots
    return key[:count], value[:count], slots[:count]
