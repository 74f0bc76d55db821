"""Loads gpt-oss with its experts left in MXFP4, under the checkpoint's own names."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import modeling_utils
from transformers.quantizers import AutoHfQuantizer, HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from dualpath.formats import MXFP4, QuantizedTensor, encoding_of
from dualpath.integrations._transformers import NAME
from dualpath.integrations._transformers.experts import narrowed
from dualpath.ops.moe.api import moe
from dualpath.specs.buffers import buffers, laid_out, round_up
from dualpath.specs.scale_layout import TILE_BLOCKS

_PROJECTIONS = ("gate_up_proj", "down_proj")
_FORMAT = MXFP4()
_ENCODING = encoding_of(_FORMAT)


def install() -> None:
    """transformers picks a quantizer by the checkpoint alone, so this wraps its choice."""
    choose = modeling_utils.get_hf_quantizer

    @functools.wraps(choose)
    def chosen(config: Any, given: Any, device_map: Any, *args: Any, **kwargs: Any) -> Any:
        stored = getattr(config, "quantization_config", None)
        if stored and config.model_type == "gpt_oss" and config._experts_implementation == NAME:
            method = (stored if isinstance(stored, dict) else vars(stored)).get("quant_method")
            if method == "mxfp4":
                merged = AutoHfQuantizer.merge_quantization_configs(stored, given)
                if not merged.dequantize:
                    config.quantization_config = merged
                    return Quantizer(merged), config, device_map
        return choose(config, given, device_map, *args, **kwargs)

    modeling_utils.get_hf_quantizer = chosen


class PackedExperts(nn.Module):
    """What `GptOssExperts` becomes. Its state dict is the checkpoint's."""

    gate_up_proj_bias: Tensor
    down_proj_bias: Tensor

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.num_experts, self.alpha, self.limit = plain.num_experts, plain.alpha, plain.limit
        for name in _PROJECTIONS:
            weights = getattr(plain, name)
            experts, depth, rows = weights.shape
            grid = experts, rows, depth // _ENCODING.block
            for suffix, shape in (("blocks", (*grid, 16)), ("scales", grid)):
                empty = weights.new_empty(shape, dtype=torch.uint8)
                self.register_parameter(f"{name}_{suffix}", nn.Parameter(empty, False))
            self.register_parameter(f"{name}_bias", getattr(plain, f"{name}_bias"))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        out = moe(
            narrowed(hidden_states),
            self._weights("gate_up_proj"),
            self._weights("down_proj"),
            top_k_index,
            top_k_weights,
            up_bias=self.gate_up_proj_bias,
            down_bias=self.down_proj_bias,
            activation="clamped_swiglu",
            interleave=1,
            limit=self.limit,
            alpha=self.alpha,
        )
        return out.to(hidden_states.dtype)

    def _weights(self, name: str) -> QuantizedTensor:
        """Views of the parameters. Only scales that still lack some padding are copied."""
        blocks, scales = getattr(self, f"{name}_blocks"), getattr(self, f"{name}_scales")
        experts, rows, count, _ = blocks.shape
        shape = torch.Size((experts, rows, count * _ENCODING.block))
        data, buffer = buffers(_ENCODING, experts * rows, shape[2], columnwise=False)
        padded = laid_out(scales.flatten(0, 1), buffer)
        return QuantizedTensor(_FORMAT, shape, blocks.reshape(data.shape), padded)

    def finish_loading(self, prefix: str) -> None:
        """Checks what was loaded, and pads the scales once so that no call has to."""
        for name in _PROJECTIONS:
            scales = getattr(self, f"{name}_scales")
            # Sharded and offloaded scales keep the shape that their owner expects.
            if type(scales) is nn.Parameter and not scales.is_meta:
                tensors = dict(self.named_parameters(prefix))
                QuantizedTensor.from_checkpoint(tensors, f"{prefix}.{name}")
                scales.data = _resized(scales.data, round_up(scales.shape[2], TILE_BLOCKS))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in _PROJECTIONS:
            key, count = f"{prefix}{name}_scales", getattr(self, f"{name}_blocks").shape[2]
            destination[key] = _resized(destination[key], count)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, prefix, *_ = args
        for name in _PROJECTIONS:
            key, count = f"{prefix}{name}_scales", getattr(self, f"{name}_blocks").shape[2]
            if key in state and state[key].shape[-1] == count:
                state[key] = _resized(state[key], getattr(self, f"{name}_scales").shape[2])
        super()._load_from_state_dict(*args, **kwargs)


def _resized(scales: Tensor, count: int) -> Tensor:
    """Pads or cuts each row."""
    missing = count - scales.shape[-1]
    return nn.functional.pad(scales, (0, missing)) if missing else scales


class Quantizer(HfQuantizer):
    requires_calibration = True  # It loads MXFP4 checkpoints, and makes none.
    is_compileable = True
    is_trainable = True  # Gradients pass through the experts, to adapters elsewhere.

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

        skipped = self.quantization_config.modules_to_not_convert
        for name, module in list(model.named_modules()):
            if isinstance(module, GptOssExperts) and should_convert_module(name, skipped):
                model.set_submodule(name, PackedExperts(module))
        # Blocks and scales are divided among ranks as their weights would be.
        for plan in (model._tp_plan, model._ep_plan):
            for key in [key for key in plan or () if key.endswith(_PROJECTIONS)]:
                plan[f"{key}_blocks"] = plan[f"{key}_scales"] = plan[key]

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for name, module in model.named_modules():
            if isinstance(module, PackedExperts):
                module.finish_loading(name)
        return model
