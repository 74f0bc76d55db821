"""Recognises transformers' gated MLPs, and routes their activation through dualpath.

Pickled models name this module and its two classes, so it can't move into `_transformers`.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.models.phi3.modeling_phi3 import Phi3MLP

from dualpath.integrations._transformers.gates import KINDS
from dualpath.ops.quantize.api import gated_activation


class TwoProjectionMLP(nn.Module):
    """What a module written like `LlamaMLP` becomes."""

    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module
    kind: str

    def forward(self, x: Tensor) -> Any:
        # Joining the weights instead would bypass adapters, hooks and quantized layers.
        return self.down_proj(_gate(self.gate_proj(x), self.up_proj(x), self.kind))


def _gate(gate: Any, up: Any, kind: str) -> Tensor:
    """Under tensor parallelism each rank joins its own shards, which needs no communication."""
    placements = getattr(gate, "placements", None)
    if placements is None:
        return gated_activation(torch.cat([gate, up], -1), kind)
    from torch.distributed.tensor import DTensor, Replicate

    mesh, placements = gate.device_mesh, [Replicate() if x.is_partial() else x for x in placements]
    shards = [x.redistribute(mesh, placements).to_local() for x in (gate, up)]
    local = gated_activation(torch.cat(shards, -1), kind)
    return DTensor.from_local(local, mesh, placements, shape=gate.shape, stride=gate.stride())


class OneProjectionMLP(nn.Module):
    """What a module written like `Phi3MLP` becomes."""

    gate_up_proj: nn.Module
    down_proj: nn.Module
    kind: str

    def forward(self, hidden_states: Tensor) -> Any:
        return self.down_proj(gated_activation(self.gate_up_proj(hidden_states), self.kind))


def swap(module: Any) -> bool:
    """Whether `module` uses dualpath's activation afterwards."""
    own_gate = vars(module).get("_apply_gate")
    if isinstance(module, (TwoProjectionMLP, OneProjectionMLP)):
        return True
    if isinstance(own_gate, functools.partial) and own_gate.func is gated_activation:
        return True
    if _same_code(module, GptOssExperts, "_apply_gate"):
        module._apply_gate = functools.partial(
            gated_activation, kind="clamped_swiglu", interleave=1, limit=module.limit,
            alpha=module.alpha,
        )  # fmt: skip
        return True
    kind = KINDS.get(type(getattr(module, "act_fn", getattr(module, "activation_fn", None))))
    if kind is None:
        return False
    if _same_code(module, MixtralExperts, "_apply_gate"):
        if module.config._experts_implementation in (None, "eager"):
            return False  # That loop never calls `_apply_gate`.
        module._apply_gate = functools.partial(gated_activation, kind=kind)
        return True
    for original, ours in ((LlamaMLP, TwoProjectionMLP), (Phi3MLP, OneProjectionMLP)):
        if _same_code(module, original, "forward"):
            # Unlike a patched `forward`, a class survives copying, pickling and replication.
            module.__class__, module.kind = ours, kind
            return True
    return False


def _same_code(module: nn.Module, original: type, method: str) -> bool:
    """Models copy their MLP instead of inheriting it, and some add a clamp, a scale or dropout.

    So neither a class nor attribute names tell what a module computes. Its bytecode does.
    """
    found = inspect.unwrap(getattr(type(module), method, _same_code))
    if method in vars(module) or not inspect.isfunction(found):
        return False
    code, known = found.__code__, inspect.unwrap(getattr(original, method)).__code__
    return all(
        getattr(code, part) == getattr(known, part) for part in ("co_code", "co_names", "co_consts")
    )
