"""What a merge kernel is compiled for. Imports no DSL."""

from typing import NamedTuple

import torch

LANES = 8  # Threads that share a row. Their 16 bytes each make one cache line.
BLOCK_ROWS = 32


class MergeConfig(NamedTuple):
    part_dtype: torch.dtype
    merged_dtype: torch.dtype
    max_parts: int
    width: int  # Elements that a thread takes at a time.
    backward: bool
