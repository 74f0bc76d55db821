"""Tile sizes of the Triton grouped GEMM. Only Hopper's were timed."""

from typing import NamedTuple

from dualpath.runtime.architectures import CPU, HOPPER, Family
from dualpath.specs.grouped_gemm import Storage


class Tiles(NamedTuple):
    """A tile is M x N x K = `rows` x `features` x `depth`."""

    rows: int
    features: int
    depth: int
    warps: int
    stages: int


def choose(family: Family, storage: Storage, narrow: bool, aligned: bool) -> Tiles:
    if family is CPU:  # The interpreter pays per operation, not per element.
        return Tiles(64, 128, 128, 4, 1)
    if not aligned:  # Every element then has an address of its own in registers.
        return Tiles(32, 64, 128 if storage.fp8_mma else 64, 4, 2)
    stages = 4 if family is HOPPER else 3 if family.shared_bytes > 96 * 1024 else 2
    if storage.fp8_mma:
        return Tiles(64, 128, 128, 4, stages) if narrow else Tiles(128, 128, 128, 8, stages)
    if storage.decoded:
        return Tiles(16, 64, 128, 4, min(stages, 3)) if narrow else Tiles(128, 128, 64, 8, stages)
    if narrow:
        return Tiles(16, 64, 128, 4, stages)
    return Tiles(128, 256, 64, 8, 4) if family is HOPPER else Tiles(128, 128, 32, 4, stages)


def gradient_slice(interleave: int) -> int:
    """How many features a gated activation's gradient takes at once. An access is 64 wide."""
    return 32 if interleave == 1 else 64


def for_gated_gradient(tiles: Tiles) -> Tiles:
    """A warp has registers for 16 rows of that epilogue's slice."""
    return tiles._replace(warps=max(tiles.warps, tiles.rows // 16))


def choose_quantized(family: Family, storage: Storage, aligned: bool, scaled_mma: bool) -> Tiles:
    """For the kernels of `quantized.py`."""
    if family is CPU or storage.fp8_mma or not aligned:
        return choose(family, storage, False, aligned)
    stages = 3 if family.shared_bytes > 96 * 1024 else 2
    if not scaled_mma:
        return Tiles(128, 128, 64, 8, stages)
    depth = 128 * storage.weights.per_byte
    if family.mma == "tcgen05":
        return Tiles(128, 256, depth, 8, stages)
    return Tiles(128, 128, depth, 8, stages)
