"""Other libraries' packed attention, behind dualpath's argument names."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Arguments = dict[str, Any]

_LENGTHS = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")


@dataclass(frozen=True)
class Peer:
    module: str
    bind: Callable[[Any, Arguments], Callable[[], torch.Tensor]]
    has_sinks: bool  # A peer without sinks is timed and checked without them.


def _flash_attn_4(module: Any, given: Arguments) -> Callable[[], torch.Tensor]:
    options = {name: given[name] for name in ("q", "k", "v", *_LENGTHS, "causal")}
    options |= {"window_size": given["window"], "learnable_sink": given["sinks"]}
    return lambda: module.flash_attn_varlen_func(**options)[0]


def _flash_attn_3(module: Any, given: Arguments) -> Callable[[], torch.Tensor]:
    options = {name: given[name] for name in ("q", "k", "v", *_LENGTHS, "causal")}
    options["window_size"] = tuple(-1 if side is None else side for side in given["window"])
    return lambda: module.flash_attn_varlen_func(**options)


def _torch(module: Any, given: Arguments) -> Callable[[], torch.Tensor]:
    """The op under `torch.nn.attention.varlen.varlen_attn`, whose own signature keeps changing."""
    positional = [given[name] for name in ("q", "k", "v", *_LENGTHS)]
    left, right = given["window"]
    return lambda: module.ops.aten._flash_attention_forward(
        *positional, 0.0, given["causal"], False, window_size_left=left, window_size_right=right
    )[0]


PEERS = {
    "flash-attn-4": Peer("flash_attn.cute", _flash_attn_4, has_sinks=True),
    "flash-attn-3": Peer("flash_attn_interface", _flash_attn_3, has_sinks=False),
    "torch": Peer("torch", _torch, has_sinks=False),
}


def import_peers() -> tuple[dict[str, Any], dict[str, str]]:
    """(the modules that import, why the others don't)."""
    modules, missing = {}, {}
    for name, peer in PEERS.items():
        try:
            modules[name] = importlib.import_module(peer.module)
        except Exception as error:
            missing[name] = f"{type(error).__name__}: {error}"
    return modules, missing
