"""What the decode kernels fix at compile time. Imports no DSL."""

from dataclasses import dataclass

from dualpath.cute_kernels.grouped_gemm.streaming.config import StreamConfig
from dualpath.specs.activations import Activation

MOST_CHOICE_BITS = 3  # Up to 8 of a token's choices are read side by side, by a warp's lanes.


@dataclass(frozen=True)
class DecodeConfig:
    up: StreamConfig
    down: StreamConfig
    activation: Activation
