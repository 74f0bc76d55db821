"""One MLA layer of a vLLM model. vLLM's layer absorbs the queries and projects the results."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dualpath.integrations._vllm.attention import PLAIN_CACHES, unpadded
from dualpath.integrations._vllm.refusals import refuse_other_values, refuse_unless_unset
from dualpath.integrations._vllm.step import LatentStep
from dualpath.ops.attention.api import varlen_attention
from dualpath.ops.latent_attention.api import latent_attention
from dualpath.ops.rotary.api import append_kv
from dualpath.specs.latent_attention import LATENT_SIZE, ROPE_SIZE


class LatentAttention:
    """The names of the arguments are vLLM's."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        *,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        kv_b_proj: Callable[[Tensor], tuple[Tensor, Any]],
        num_kv_heads: int = 1,
        q_lora_rank: int | None = None,
        qk_head_dim: int | None = None,
        kv_cache_dtype: str = "auto",
        attn_type: str = "decoder",
        **others: object,
    ) -> None:
        refuse_unless_unset(
            **others,
            **{
                f"kv_lora_rank={kv_lora_rank}": not 0 < kv_lora_rank <= LATENT_SIZE,
                f"qk_rope_head_dim={qk_rope_head_dim}": not 0 < qk_rope_head_dim <= ROPE_SIZE,
            },
        )
        refuse_other_values("kv_cache_dtype", kv_cache_dtype, PLAIN_CACHES)
        refuse_other_values("attn_type", attn_type, ("decoder",))
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, float(scale), kv_cache_dtype
        self.entry_sizes = [kv_lora_rank, qk_rope_head_dim]
        self.expanded_sizes = [qk_nope_head_dim, v_head_dim]
        self.kv_b_proj = kv_b_proj

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() == 0:  # vLLM profiles before it has a cache.
            return
        latent_cache, rope_cache = kv_cache[:, :, None].split(self.entry_sizes, -1)
        new = unpadded(k_pe, kv_c_normed[:, None], slot_mapping.flatten())
        append_kv(rope_cache, latent_cache, *new)

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: LatentStep,
        layer: object,
    ) -> tuple[Tensor, None]:
        step, count = attn_metadata, attn_metadata.num_decodes
        q_latent, q_rope = q.split(self.entry_sizes, -1) if isinstance(q, Tensor) else q
        latent, k_rope = kv_c_and_k_pe_cache.split(self.entry_sizes, -1)
        out = latent_attention(
            q_latent, q_rope, latent, k_rope, scale=self.scale, causal=step.causal,
            cu_seqlens_q=step.query_start_loc[: count + 1], seqlens_k=step.seq_lens[:count],
            page_table=step.block_table[:count],
        )  # fmt: skip
        return out, None

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: LatentStep,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        """New prompts hold all their own keys, so they run unabsorbed and read no cache."""
        refuse_unless_unset(output_scale=output_scale)
        step, heads = attn_metadata, self.num_heads
        expanded = self.kv_b_proj(kv_c_normed)[0].unflatten(-1, (heads, -1))
        k, v = expanded.split(self.expanded_sizes, -1)
        varlen_attention(
            q, torch.cat([k, k_pe.expand(-1, heads, -1)], -1), v, scale=self.scale,
            cu_seqlens_q=step.query_start_loc[step.num_decodes :], causal=step.causal,
            out=output.view(v.shape),
        )  # fmt: skip
