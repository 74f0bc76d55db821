"""What Hopper's latent attention kernel is compiled for. Imports no DSL."""

from typing import NamedTuple

import torch

from dualpath.specs.latent_attention import STEP_KEYS

TILE_KEYS = STEP_KEYS
BOX_ROWS = (TILE_KEYS, 16)
NO_BOXES = 0


class LatentConfig(NamedTuple):
    dtype: torch.dtype
    box_rows: int  # Keys in one TMA copy, or `NO_BOXES` if each is gathered without TMA.
