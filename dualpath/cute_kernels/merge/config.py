"""What a merge kernel is compiled for. Imports no DSL."""

from typing import NamedTuple

import torch

LANES = 8  # threads that share a row; their 16 bytes each make one cache line
BLOCK_ROWS = 32


class MergeConfig(NamedTuple):
    part_dtype: torch.dtype
    merged_dtype: torch.dtype
    slots: int
    width: int  # elements that a thread takes at a time
    backward: bool
