"""The warp-MMA GEMMs that gather rows. They have the plain GEMM's tall tiles. Imports no DSL."""

import functools
from dataclasses import dataclass

import torch

from dualpath.cute_kernels.grouped_gemm.sm80 import config as plain
from dualpath.specs.activations import Activation
from dualpath.specs.grouped_gemm import Storage

STRIP = 128  # A tile of weights is two runs of this many rows.
UNIT = 16  # A warp's features come in runs of this many, which one `ldmatrix` reads.
_, TALL = plain.HEIGHTS


@dataclass(frozen=True, kw_only=True)
class GateConfig(plain.GemmConfig):
    """A GEMM of gathered tokens, whose results go through the activation or its gradient."""

    activation: Activation
    backward: bool

    @property
    def operands_apart(self) -> int:
        """In the forward pass, a warp's units come in pairs that are this many lines apart."""
        return min(max(self.activation.interleave or STRIP, UNIT), STRIP)

    @property
    def strips_are_operands(self) -> bool:
        """Whether one strip has gates and the other their linear operands, instead of both."""
        return not self.backward and self.operands_apart == STRIP

    @property
    def dot_features(self) -> int:
        """Each part of a routing weight's gradient covers this many hidden features."""
        return self.warp_features


@dataclass(frozen=True, kw_only=True)
class GradientConfig(plain.GemmConfig):
    """A weight gradient whose right operand is gathered."""

    transposed: bool  # The result has a row for each feature of the right operand.


def takes(interleave: int) -> bool:
    """Whether a tile holds whole pairs of operands."""
    return interleave % STRIP == 0 or STRIP % interleave == 0


@functools.cache
def gate(
    dtype: torch.dtype, storage: Storage, order: str, activation: Activation, backward: bool
) -> GateConfig:
    tiles = plain.choose(dtype, storage, order, False, TALL)
    return GateConfig(**vars(tiles), activation=activation, backward=backward)


@functools.cache
def gradient(dtype: torch.dtype, transposed: bool) -> GradientConfig:
    tiles = plain.choose(dtype, Storage(), "gradient", False, TALL)
    return GradientConfig(**vars(tiles), transposed=transposed)
