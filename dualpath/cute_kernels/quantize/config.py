"""What is fixed at compile time in the quantization kernels. Imports no DSL."""

import functools
from dataclasses import dataclass

import torch

from dualpath.formats import Encoding
from dualpath.specs.activations import Activation


@dataclass(frozen=True)
class FusedConfig:
    dtype: torch.dtype
    activation: Activation
    backward: bool
    encoding: Encoding | None
    fake: bool
    dbias: bool
    vectorized: bool  # 16-byte loads; otherwise one element at a time, with any strides
    # A thread holds `thread_rows` x `width` results, and `across` threads span the tile.
    width: int
    thread_rows: int
    across: int
    tile_rows: int
    resident: int  # blocks that the compiler must leave registers for
    prefetch: bool  # once its results are computed, a block fetches the next wave's tile into L2
    grouped: bool = False

    @property
    def tile_columns(self) -> int:
        return self.across * self.width

    @property
    def down(self) -> int:
        return self.tile_rows // self.thread_rows

    @property
    def threads(self) -> int:
        return self.across * self.down

    @property
    def paired(self) -> bool:
        """A thread computes both gradients of a gated backward, and holds two tiles."""
        activation = self.activation
        return self.vectorized and self.backward and activation.gated and activation.interleave != 1


@functools.cache
def choose(
    dtype: torch.dtype,
    activation: Activation,
    backward: bool,
    encoding: Encoding | None,
    fake: bool,
    dbias: bool,
    vectorized: bool,
    grouped: bool = False,
) -> FusedConfig:
    width = 16 // dtype.itemsize if vectorized else 4
    config = functools.partial(
        FusedConfig,
        dtype,
        activation,
        backward,
        encoding,
        fake,
        dbias,
        vectorized,
        width,
        grouped=grouped,
    )
    across, paired = 128 // width, config(0, 0, 0, 0, False).paired
    tall = encoding and not encoding.microscaled and (encoding.square or encoding.columnwise)
    # 16-bit inputs do best with 1024 threads a multiprocessor, at 64 registers each.
    if width == 8:
        if tall:
            return config(4, across, tile_rows=128, resident=1 if paired else 2, prefetch=paired)
        rows = 2 if paired else 4
        return config(rows, across, tile_rows=32, resident=2 * rows, prefetch=False)
    # FP64 arithmetic needs more registers, and takes so long that too few loads are in flight.
    if tall:
        # A wave of paired tiles is too large for L2.
        rows = 4 if paired else 8
        return config(rows, across, tile_rows=128, resident=1, prefetch=vectorized and not paired)
    return config(4, across, tile_rows=32, resident=2 if paired else 4, prefetch=vectorized)


@dataclass(frozen=True)
class NVFP4Config:
    dtype: torch.dtype
    encoding: Encoding  # without a direction, only the amax is found
    fake: bool
    grouped: bool
    vectorized: bool  # 16-byte loads, and rows of whole blocks; otherwise any strides and width
    whole_columns: bool  # a line of the transposed data is a whole number of blocks
    resident: int


NVFP4_TILE = (64, 128)  # in both passes. Each of four warps loads 16 rows.


@functools.cache
def choose_nvfp4(
    dtype: torch.dtype,
    encoding: Encoding,
    fake: bool,
    grouped: bool,
    vectorized: bool,
    whole_columns: bool,
) -> NVFP4Config:
    options = (dtype, encoding, fake, grouped, vectorized, whole_columns)
    # The most that leave each thread enough registers not to spill.
    roomy = dtype == torch.float32 or not vectorized or (fake and encoding.columnwise)
    resident = 6 if roomy else 7 if encoding.hadamard else 8
    return NVFP4Config(*options, resident)


@dataclass(frozen=True)
class DequantizeConfig:
    dtype: torch.dtype
    encoding: Encoding
    columnwise: bool
    vectorized: bool
    grouped: bool


DEQUANTIZE_TILE = (32, 128)
