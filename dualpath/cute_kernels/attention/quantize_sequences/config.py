"""What is fixed at compile time. Imports no DSL."""

from dataclasses import dataclass

import torch

from dualpath.specs.encoding import Encoding

WARP_ROWS, WARP_FEATURES = 32, 64


@dataclass(frozen=True)
class Config:
    dtype: torch.dtype
    encoding: Encoding
    along_tokens: bool
    warps_across: int  # This is 1 if the head size leaves a panel's second half empty.

    @property
    def threads(self) -> int:
        return 128 * self.warps_across

    @property
    def blocks_per_sm(self) -> int:
        """The compiler must leave registers for this many blocks."""
        return 1024 // self.threads
