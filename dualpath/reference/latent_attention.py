"""Latent attention, as attention with one KV head whose keys have the values' features in them."""

import torch

from dualpath.reference import attention
from dualpath.runtime.architectures import Architecture
from dualpath.specs.attention import AttentionOutputs
from dualpath.specs.latent_attention import LatentCall, LatentOutputs


@torch.no_grad()
def run(arch: Architecture, call: LatentCall, outputs: LatentOutputs) -> None:
    attention.run(arch, call.as_attention(), AttentionOutputs(outputs.out, outputs.lse))
