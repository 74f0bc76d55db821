"""What the rotary kernel is compiled for. Imports no DSL."""

from typing import NamedTuple

import torch

VECTOR = 8  # Elements in one access. A thread takes two vectors.
WARPS = 4


class RotaryConfig(NamedTuple):
    dtype: torch.dtype
    table_dtype: torch.dtype | None  # None if nothing is rotated.
    interleaved: bool
    cache_dtype: torch.dtype | None  # None if nothing is appended.
