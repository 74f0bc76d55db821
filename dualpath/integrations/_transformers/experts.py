"""The function that transformers' experts modules call for `experts_implementation="dualpath"`."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import grouped_mm_experts_forward

from dualpath import checkpoints
from dualpath.formats import QuantizedTensor
from dualpath.integrations._transformers import fallback, gates
from dualpath.ops.checks import HALVES
from dualpath.ops.grouped_gemm.api import grouped_gemm
from dualpath.ops.moe.api import moe

Weights = Tensor | QuantizedTensor


def forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    up, down = (getattr(module, name) for name in _projections(module))
    x = hidden_states
    if up.dtype not in HALVES and not _autocasts(up) and _recipe(module) is None:
        reason = f"its weights are {up.dtype}; it needs BF16, FP16 or autocast"
        fallback.report(type(module).__name__, "grouped_mm", reason)
        return grouped_mm_experts_forward(module, x, top_k_index, top_k_weights)
    if module.is_transposed:
        up, down = up.mT, down.mT
    x = x if _autocasts(x) else x.to(up.dtype)
    return _layer(module, x, up, down, top_k_index, top_k_weights).to(hidden_states.dtype)


def fp8_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """For the module that transformers loads block FP8 checkpoints into."""
    if reason := _fp8_obstacle(module):
        fallback.report(type(module).__name__, "eager", reason)
        eager = inspect.unwrap(type(module).forward)
        return eager(module, hidden_states, top_k_index, top_k_weights)
    up, down = (
        checkpoints.read(
            {
                f"{name}.weight": getattr(module, name),
                f"{name}.weight_scale_inv": getattr(module, f"{name}_scale_inv"),
            },
            name,
        )
        for name in _projections(module)
    )
    out = _layer(module, narrowed(hidden_states), up, down, top_k_index, top_k_weights)
    return out.to(hidden_states.dtype)


def narrowed(x: Tensor) -> Tensor:
    """Quantized weights are decoded to 16 bits, so an FP32 model computes those layers in BF16."""
    return x if x.dtype in HALVES or _autocasts(x) else x.bfloat16()


def _layer(
    module: Any, x: Tensor, up: Weights, down: Weights, ids: Tensor, weights: Tensor
) -> Tensor:
    """`up` and `down` have a row for each output."""
    up_bias, down_bias = (
        getattr(module, f"{name}_bias") if module.has_bias else None
        for name in _projections(module)
    )
    normalises = getattr(module, "has_post_expert_norm", False)
    gate = gates.keywords(module) if module.has_gate and not normalises else None
    recipe = _recipe(module)
    if gate is not None:
        biases: dict[str, Any] = {"up_bias": up_bias, "down_bias": down_bias}
        return moe(x, up, down, ids, weights, recipe=recipe, **biases, **gate)

    # The module's own activation and norm run between and after two grouped GEMMs.
    experts, (tokens, top_k) = up.shape[0], ids.shape
    local = (ids >= 0) & (ids < experts)
    sorted_ids, order = ids.where(local, experts).flatten().sort(stable=True)
    every = torch.arange(experts, dtype=ids.dtype, device=ids.device)
    offsets = torch.searchsorted(sorted_ids, every, right=True, out_int32=True)
    inner = _project(x[order // top_k], up, offsets, up_bias, recipe)
    inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
    rows = _project(inner, down, offsets, down_bias, recipe)
    if normalises:
        rows = module._apply_post_expert_norm(rows, sorted_ids.clamp(max=experts - 1))
    rows = torch.empty_like(rows).index_copy_(0, order, rows)
    return (rows.view(tokens, top_k, down.shape[1]) * weights.where(local, 0)[..., None]).sum(1)


def _project(
    rows: Tensor, weights: Weights, offsets: Tensor, bias: Tensor | None, recipe: str | None
) -> Tensor:
    b = weights.mT if isinstance(weights, Tensor) else weights
    return grouped_gemm(rows, b, offsets, bias=bias, recipe=recipe)


def _recipe(module: Any) -> str | None:
    """`nn.convert` sets it."""
    return getattr(module, "dualpath_recipe", None)


def _projections(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _autocasts(tensor: Tensor) -> bool:
    return torch.is_autocast_enabled(tensor.device.type) and tensor.dtype != torch.float64


def _fp8_obstacle(module: Any) -> str | None:
    block = (1, 32) if module.down_proj.dtype == torch.int8 else tuple(module.block_size or ())
    if block == (1, 32):
        is_e8m0 = module.down_proj_scale_inv.dtype.itemsize == 1
        return None if is_e8m0 else "its blocks of 32 have scales that are not E8M0"
    if block not in ((128, 128), (1, 128)):
        return f"its scales are for {block or 'whole matrices'}; it needs blocks of 128 or 32"
    if module.has_gate and module.down_proj.shape[2] % block[0]:
        return "a block of its scales spans both the gate and the up projection"
    return None
