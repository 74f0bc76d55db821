"""The recipes: the format of each operand of a training step's three GEMMs."""

import dataclasses
from typing import NamedTuple

import torch

from dualpath.formats import MXFP8, NVFP4, BlockFP8, Format


class Directions(NamedTuple):
    """One operand's format, for each set of directions that a step may need."""

    rowwise: Format
    columnwise: Format
    both: Format

    @staticmethod
    def of(both: Format) -> "Directions":
        plain = dataclasses.replace(both, hadamard=False) if isinstance(both, NVFP4) else both
        rowwise = dataclasses.replace(plain, columnwise=False)
        return Directions(rowwise, dataclasses.replace(both, rowwise=False), both)

    def pick(self, rowwise: bool, columnwise: bool) -> Format:
        return self.columnwise if not rowwise else self.both if columnwise else self.rowwise


class Recipe(NamedTuple):
    activations: Directions
    weights: Directions
    gradients: Directions
    dtype: torch.dtype | None = None  # If given, activations and gradients are cast to it first.


_STRIPS = Directions.of(BlockFP8(columnwise=True))
_MXFP8 = Directions.of(MXFP8(columnwise=True, swizzle=True))
_NVFP4 = NVFP4(columnwise=True, swizzle=True)

RECIPES = {
    "blockfp8": Recipe(_STRIPS, Directions.of(BlockFP8((128, 128), columnwise=True)), _STRIPS),
    "mxfp8": Recipe(_MXFP8, _MXFP8, _MXFP8),
    "nvfp4": Recipe(
        activations=Directions.of(dataclasses.replace(_NVFP4, hadamard=True)),
        weights=Directions.of(dataclasses.replace(_NVFP4, block_2d=True)),
        gradients=Directions.of(dataclasses.replace(_NVFP4, hadamard=True, stochastic=True)),
        dtype=torch.bfloat16,  # The Hadamard transform takes no other.
    ),
}


def known_name(recipe: object) -> str:
    """The key in `RECIPES` of a name in any letter case."""
    name = recipe.strip().lower() if isinstance(recipe, str) else None
    if name is None or name not in RECIPES:
        known = ", ".join([repr(each) for each in RECIPES])
        raise ValueError(f"recipe is {recipe!r}; it must be None or one of {known}")
    return name
