"""Tile shapes of the Hopper GEMMs that gather rows. Imports no DSL.

A block gathers 128 tokens, or in a weight gradient 128 of their features, for itself. It shares
256 lines of the other operand with its neighbour by multicast. So it reads no more from L2 than
the plain grouped GEMM does.
"""

import functools
from dataclasses import dataclass

import torch

from dualpath.cute_kernels.grouped_gemm.common.config import FEATURES, PANEL_BYTES
from dualpath.cute_kernels.grouped_gemm.sm90.config import GemmConfig
from dualpath.specs.activations import Activation
from dualpath.specs.grouped_gemm import Storage

STRIPS = 2  # A tile of weights is this many runs of `FEATURES` rows.
WIDTHS = (32, 64, 80, 96, 112, 128)  # An MMA covers one of these numbers of tokens.
_TILE_K = 64


@dataclass(frozen=True, kw_only=True)
class GateConfig(GemmConfig):
    """A GEMM of gathered tokens, whose results go through the activation or its gradient."""

    activation: Activation
    backward: bool
    staged_tokens: int  # Shared memory holds this many of a tile's results, and registers the rest.

    @property
    def strips_are_operands(self) -> bool:
        """Whether one strip has gates and the other their linear operands, instead of both."""
        return not self.backward and self.activation.interleave % FEATURES == 0

    @property
    def dot_features(self) -> int:
        """Each part of a routing weight's gradient covers this many hidden features."""
        return FEATURES

    @property
    def staging_bytes(self) -> int:
        """Bytes per consumer warpgroup."""
        return STRIPS * self.staged_tokens * PANEL_BYTES


@dataclass(frozen=True, kw_only=True)
class GradientConfig(GemmConfig):
    """A weight gradient whose right operand is gathered."""

    transposed: bool  # The result has a row for each feature of the right operand.


def takes(interleave: int) -> bool:
    """Whether a thread's vectors and a warpgroup's panels hold whole pairs of operands."""
    return interleave in (1, 8, 16, 32, 64) or interleave % FEATURES == 0


@functools.cache
def gate(
    dtype: torch.dtype, storage: Storage, order: str, activation: Activation, backward: bool
) -> GateConfig:
    config = functools.partial(GateConfig, dtype, storage, order, False, WIDTHS[-1], 16, _TILE_K)
    config = functools.partial(config, activation=activation, backward=backward)
    if storage.decoded:  # Decoding needs the registers, and small weights need no multicast.
        stages = 6 if storage.weight_bits == 4 else 4
        return config(stages, cluster=1, staged_tokens=128)
    return config(stages=4, cluster=2, staged_tokens=64)


@functools.cache
def gradient(dtype: torch.dtype, transposed: bool) -> GradientConfig:
    return GradientConfig(
        dtype, Storage(), "gradient", False, 256, 256, _TILE_K, 4, 2, transposed=transposed
    )
