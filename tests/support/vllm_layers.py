"""Builds and runs vLLM's own layers on CPU tensors. Importing this may skip."""

import contextlib
import sys
import types
from unittest import mock

import pytest
import torch

from dualpath.integrations.vllm import register
from tests.support import HAS_GPU
from tests.support import vllm_steps as steps

if HAS_GPU:
    pytest.skip("vLLM's layers are tested on CPU tensors", allow_module_level=True)
pytest.importorskip("vllm", reason="vLLM is not installed; scripts/test-vllm installs it")

# isort: split
from vllm.config import CacheConfig, DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1 import kv_cache_interface as caches
from vllm.v1.attention import selector
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend
from vllm.v1.attention.backends.registry import AttentionBackendEnum

# vLLM's CUDA platform validates the chosen backend. It imports an extension that it doesn't need
# for that, and which can't load without a driver.
sys.modules["vllm._C_stable_libtorch"] = types.ModuleType("vllm._C_stable_libtorch")
from vllm.platforms.cuda import CudaPlatformBase  # noqa: E402

del sys.modules["vllm._C_stable_libtorch"]
NAME = "model.layers.1.attn"


class Hopper(CudaPlatformBase):
    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(9, 0)


@contextlib.contextmanager
def engine(cache_dtype="auto", mla=False, **model):
    """vLLM's configuration after `--attention-backend CUSTOM`, with a stand-in for a model's."""
    register()
    config = VllmConfig(
        device_config=DeviceConfig("cpu"),
        cache_config=CacheConfig(block_size=steps.BLOCK_SIZE, cache_dtype=cache_dtype),
        attention_config={"backend": "CUSTOM"},
    )
    assert config.attention_config.backend is AttentionBackendEnum.CUSTOM
    defaults = dict(is_mm_prefix_lm=False, rswa_window=None, hf_text_config=None, is_moe=False)
    config.model_config = types.SimpleNamespace(dtype=steps.DTYPE, use_mla=mla, **defaults | model)
    config.kernel_config.enable_jit_warmup = False
    selector._cached_get_attn_backend.cache_clear()
    with (
        set_current_vllm_config(config),
        mock.patch.object(current_platform, "get_attn_backend_cls", Hopper.get_attn_backend_cls),
        # An MLA layer always makes one of these, and the backend must never call it.
        mock.patch.object(current_platform, "get_mla_prefill_backend_cls", lambda _: Unused),
        torch.inference_mode(),
    ):
        torch.set_default_dtype(steps.DTYPE)
        try:
            yield config
        finally:
            torch.set_default_dtype(torch.float32)


class Unused(CPUSDPAMLAPrefillBackend):
    run_prefill_new_tokens = run_prefill_context_chunk = None


def bind_cache(config, layer, layout="LBNHC"):
    """Allocates the cache as vLLM's workers do, and returns the layer's metadata builder."""
    wanted = layer.get_kv_cache_config(config)
    spec = wanted and layer.attn_backend.customize_spec(wanted.spec)
    if spec:
        layout, size = caches.KVCacheLayout[layout], spec.page_size_bytes * steps.BLOCKS
        strides = caches.compute_layout_strides(spec, steps.BLOCKS, steps.LAYERS, layout)
        memory = torch.full((steps.LAYERS * size,), -1, dtype=torch.int8)
        described = caches.KVCacheTensor(len(memory), ["other", NAME], *strides[:2])
        views = caches.create_kv_cache_views(memory, spec, steps.BLOCKS, layout, described)
        layer.bind_kv_cache(views[1])
    return layer.attn_backend.get_builder_cls()(spec, [NAME], config, torch.device("cpu"))


def common(buffers, **others):
    return CommonAttentionMetadata(
        query_start_loc=buffers.starts, query_start_loc_cpu=buffers.starts.clone(),
        seq_lens=buffers.lengths, seq_lens_cpu_upper_bound=buffers.lengths.clone(),
        num_reqs=steps.REQUESTS, num_actual_tokens=steps.TOKENS,
        max_query_len=max(buffers.queries, default=1),
        max_seq_len=int(buffers.lengths.max()), block_table_tensor=buffers.table,
        slot_mapping=buffers.slots, **others,
    )  # fmt: skip


def forward(config, layer, step, *operands, **options):
    slots = {} if step is None else {NAME: step.slot_mapping}
    with set_forward_context(step and {NAME: step}, config, slot_mapping=slots):
        return layer(*operands, **options)
