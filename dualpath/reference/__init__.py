"""The ops in plain PyTorch: the oracle for both kernel paths, and what CPU tensors run."""

import torch


def accepts_all(arch: object, call: object) -> list[str]:
    """The support rule of every reference."""
    return []


def widest_dtype(device: torch.device) -> torch.dtype:
    """FP64 is beyond the reach of autocast and of TF32 settings. Apple GPUs don't have it."""
    return torch.float32 if device.type == "mps" else torch.float64
