"""What is fixed at compile time in the quantization kernels. Imports no DSL."""

import dataclasses
import functools
from dataclasses import dataclass

import torch

from dualpath.specs.activations import Activation
from dualpath.specs.encoding import Encoding


@dataclass(frozen=True)
class FusedConfig:
    dtype: torch.dtype
    activation: Activation
    backward: bool
    encoding: Encoding | None
    fake: bool
    dbias: bool
    vectorized: bool  # Uses 16-byte loads. Otherwise it loads single elements, with any strides.
    # A thread holds `thread_rows` x `width` results, and `across` threads span the tile.
    width: int
    thread_rows: int
    across: int
    tile_rows: int
    blocks_per_sm: int  # The compiler must leave registers for this many blocks.
    prefetch_rows: int  # How many of its rows in the next wave's tile a thread prefetches into L2.
    grouped: bool = False
    may_pair: bool = True  # Without it, a thread computes only one of a pair's two gradients.
    streams: bool = False  # Its stores must not push inputs, which are read again, out of L2.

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
        """Says whether a thread computes both gradients of a gated backward, as two tiles."""
        in_runs = self.activation.gated and self.activation.interleave != 1
        return self.may_pair and self.vectorized and self.backward and in_runs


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
    across, paired = 128 // width, config(0, 0, 0, 0, 0).paired
    tall = encoding and encoding.tall_block
    # 16-bit inputs do best with 1024 threads a multiprocessor, at 64 registers each.
    if width == 8:
        if tall:
            blocks_per_sm, prefetch = (1, 4) if paired else (2, 0)
            return config(
                4, across, tile_rows=128, blocks_per_sm=blocks_per_sm, prefetch_rows=prefetch
            )
        rows = 2 if paired else 4
        return config(rows, across, tile_rows=32, blocks_per_sm=2 * rows, prefetch_rows=0)
    # FP64 arithmetic needs more registers, and takes so long that too few loads are in flight.
    if tall:
        # Only half a wave of paired tiles fits L2.
        rows, prefetch = (4, 2) if paired else (8, 8 * vectorized)
        return config(rows, across, tile_rows=128, blocks_per_sm=1, prefetch_rows=prefetch)
    blocks_per_sm = 2 if paired else 4
    return config(
        4, across, tile_rows=32, blocks_per_sm=blocks_per_sm, prefetch_rows=4 * vectorized
    )


@dataclass(frozen=True)
class NVFP4Config:
    dtype: torch.dtype
    encoding: Encoding  # Without a direction, only the amax is found.
    fake: bool
    grouped: bool
    # Uses 16-byte loads on rows of whole blocks. Otherwise any strides and width work.
    vectorized: bool
    whole_columns: bool  # A line of the transposed data is a whole number of blocks.
    blocks_per_sm: int


NVFP4_TILE = (64, 128)  # Both passes use this tile. Each of four warps loads 16 rows.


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
    # These are the most blocks that leave each thread enough registers not to spill.
    needs_registers = dtype == torch.float32 or not vectorized or (fake and encoding.columnwise)
    blocks_per_sm = 6 if needs_registers else 7 if encoding.hadamard else 8
    return NVFP4Config(*options, blocks_per_sm)


@dataclass(frozen=True)
class ActivatedNVFP4Config:
    source: FusedConfig  # It is that of computing the plain result.
    blocks: NVFP4Config

    @property
    def tiles(self) -> int:
        return 2 if self.source.paired else 1

    @property
    def tile_bytes(self) -> int:
        return NVFP4_TILE[0] * NVFP4_TILE[1] * self.blocks.dtype.itemsize


@functools.cache
def choose_activated_nvfp4(
    source: FusedConfig, blocks: NVFP4Config, whole_runs: bool
) -> ActivatedNVFP4Config:
    """With `whole_runs`, no tile mixes the two gradients of a gated backward."""
    source = dataclasses.replace(source, may_pair=whole_runs, prefetch_rows=0)
    wide, operands = source.dtype == torch.float32, 1 + source.activation.gated + source.backward
    thread_rows = 4 if operands < 3 and source.vectorized and not wide else 2
    # With more blocks, the common activations would spill.
    blocks_per_sm = 4 if wide or source.paired else 5 if thread_rows == 4 else 6
    return ActivatedNVFP4Config(
        dataclasses.replace(source, thread_rows=thread_rows),
        dataclasses.replace(blocks, blocks_per_sm=blocks_per_sm),
    )


@dataclass(frozen=True)
class DequantizeConfig:
    dtype: torch.dtype
    encoding: Encoding
    columnwise: bool
    vectorized: bool
    grouped: bool
    # A thread takes `thread_rows` x 4 elements. A warp spreads over `down` such heights.
    thread_rows: int
    down: int
    tile: tuple[int, int]

    @property
    def transposed(self) -> bool:
        return self.columnwise and self.encoding.transposes


@functools.cache
def choose_dequantize(
    dtype: torch.dtype, encoding: Encoding, columnwise: bool, vectorized: bool, grouped: bool
) -> DequantizeConfig:
    config = functools.partial(DequantizeConfig, dtype, encoding, columnwise, vectorized, grouped)
    by_rows = config(thread_rows=4, down=1, tile=(32, 128))
    return config(thread_rows=8, down=4, tile=(128, 64)) if by_rows.transposed else by_rows


@dataclass(frozen=True)
class RoutedConfig:
    tile: FusedConfig  # It is that of quantizing the rounded rows.
    mode: str
    activation: Activation
    weighted: bool
    strips: bool = False  # `StripWriter` quantizes the tile.
    paired: bool = False  # A thread computes both gradients of its pairs, as two tiles.
    companion: bool = False
    tiles: int = 1  # A block takes this many side by side, so that it finds its rows only once.
    rereads: bool = False  # The companion loads the inputs again, from the caches.

    @property
    def has_dots(self) -> bool:
        return self.mode == "hidden" or (self.companion and self.paired)

    @property
    def copies(self) -> bool:
        """Whether it reads rows of the result. Those of a "copied" companion need no tokens."""
        return self.mode in ("gathered", "copied")


_GATHERED_TILES = 2


@functools.cache
def choose_routed(
    dtype: torch.dtype,
    mode: str,
    activation: Activation,
    weighted: bool,
    encoding: Encoding | None,
    whole_runs: bool = False,
    companion: bool = False,
) -> RoutedConfig:
    """With `whole_runs`, no tile has both gates and linear operands."""
    tile = choose(dtype, Activation(), False, encoding, False, False, True, encoding is not None)
    if encoding is None or encoding.scale != "fp32":
        if mode == "hidden" and encoding is None:  # The dot products need a few more registers.
            tile = dataclasses.replace(tile, blocks_per_sm=7)
        return RoutedConfig(tile, mode, activation, weighted)
    blocks_per_sm = 2 if mode != "gathered" or weighted else 3 if encoding.columnwise else 4
    tile = dataclasses.replace(tile, thread_rows=8, tile_rows=128, blocks_per_sm=blocks_per_sm)
    tile = dataclasses.replace(tile, streams=mode == "gathered")
    paired = whole_runs and mode == "gradient"
    tiles = _GATHERED_TILES if mode == "gathered" else 1
    rereads = companion and not whole_runs
    return RoutedConfig(tile, mode, activation, weighted, True, paired, companion, tiles, rereads)


@dataclass(frozen=True)
class RoutedNVFP4Config:
    rows: RoutedConfig  # It is that of making plain rows.
    blocks: NVFP4Config


@functools.cache
def choose_routed_nvfp4(rows: RoutedConfig, encoding: Encoding) -> RoutedNVFP4Config:
    blocks = choose_nvfp4(rows.tile.dtype, encoding, False, True, True, encoding.columnwise)
    # With more rows at once, the assembler spills whatever registers it is given.
    rows = dataclasses.replace(rows, tile=dataclasses.replace(rows.tile, thread_rows=2))
    return RoutedNVFP4Config(rows, dataclasses.replace(blocks, blocks_per_sm=6))
