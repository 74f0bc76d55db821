"""The classes through which vLLM finds the layers, and learns what they take."""

import copy
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MLAAttentionImpl,
    MultipleOf,
)

from dualpath.integrations._vllm.attention import FP8_CACHES, KINDS, PLAIN_CACHES, Attention
from dualpath.integrations._vllm.latent import LatentAttention
from dualpath.integrations._vllm.refusals import refuse_unless_unset
from dualpath.integrations._vllm.step import LatentStep, Step
from dualpath.specs.attention import MAX_HEAD_DIM
from dualpath.specs.latent_attention import LATENT_SIZE, ROPE_SIZE

# A prompt of up to this many tokens stays absorbed, where it shares the decodes' launch.
_SHORT_PROMPT = 64


class Impl(Attention, AttentionImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.deterministic = bool(envs.VLLM_BATCH_INVARIANT)


class LatentImpl(LatentAttention, MLAAttentionImpl):
    supports_pcp = False

    def fused_output_quant_supported(self, quant_key: object) -> bool:
        return False


class Builder(AttentionMetadataBuilder):
    """Each call plans its own work on the device, so there is nothing to compute here."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_update_block_table = True
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Step:
        batch = common_attn_metadata
        refuse_unless_unset(
            rswa_prefix_lens=batch.rswa_prefix_lens,
            mm_req_doc_ranges=any((batch.mm_req_doc_ranges or {}).values()),
            **{"a causal flag for each request": isinstance(batch.causal, Tensor)},
        )
        requests = batch.query_start_loc.shape[0] - 1
        return Step(
            batch.num_actual_tokens, batch.query_start_loc, batch.seq_lens[:requests],
            batch.block_table_tensor[:requests], batch.slot_mapping, batch.causal,
        )  # fmt: skip

    def update_block_table(self, metadata: Step, blk_table: Tensor, slot_mapping: Tensor) -> Step:
        step = copy.copy(metadata)  # This keeps the attributes that vLLM's wrappers have added.
        step.block_table, step.slot_mapping = blk_table[: step.seq_lens.shape[0]], slot_mapping
        return step

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """Nothing is derived from the buffers that a draft step advances."""


class LatentBuilder(Builder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> LatentStep:
        batch, step = common_attn_metadata, self.build_for_cudagraph_capture(common_attn_metadata)
        if batch.max_query_len <= _SHORT_PROMPT or batch.seq_lens_cpu_upper_bound is None:
            return step
        # vLLM keeps both on the host, and puts the longest queries last. A request whose bound is
        # its query has no context.
        starts, bounds = batch.query_start_loc_cpu.tolist(), batch.seq_lens_cpu_upper_bound.tolist()
        for request in reversed(range(step.num_decodes)):
            queries = starts[request + 1] - starts[request]
            if queries and not _SHORT_PROMPT < queries == bounds[request]:
                break
            if queries:
                step.num_decodes, step.num_decode_tokens = request, starts[request]
        return step

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> LatentStep:
        """The absorbed form is right for any request."""
        step = super().build(0, common_attn_metadata)
        requests, tokens = step.seq_lens.shape[0], step.num_actual_tokens
        return LatentStep(**vars(step), num_decodes=requests, num_decode_tokens=tokens)


class _Common(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks this up among the members of its enum.

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        return [MultipleOf(16)]  # These load with TMA.

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True


class Backend(_Common):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*PLAIN_CACHES, *FP8_CACHES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return 0 < head_size <= MAX_HEAD_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size_v)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in KINDS

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class LatentBackend(_Common):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*PLAIN_CACHES]

    @staticmethod
    def get_impl_cls() -> type[LatentImpl]:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type[LatentBuilder]:
        return LatentBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return 0 < head_size <= LATENT_SIZE + ROPE_SIZE


def __getattr__(name: str) -> type[_Common]:
    """vLLM has one custom name, and a class is either for MLA or not. So the model picks it.

    A further name would not survive pickling to a worker that has yet to load its plugins.
    """
    if name != "ForThisModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    config = get_current_vllm_config_or_none()
    model = None if config is None else config.model_config
    return LatentBackend if model is not None and model.use_mla else Backend
