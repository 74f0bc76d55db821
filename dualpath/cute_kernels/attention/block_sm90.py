"""What the warps of one Hopper block share: descriptors, shared memory and its rings."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels import ptx
from dualpath.cute_kernels.attention.arguments import Arguments
from dualpath.cute_kernels.attention.config_sm90 import WARPGROUP_ROWS, ForwardConfig
from dualpath.cute_kernels.attention.scheduler import Unit, UnitRing
from dualpath.cute_kernels.attention.tma import Box, Descriptor, Tiles, element_type
from dualpath.cute_kernels.ring import Ring

WARP_ROWS = 16
_UNIT_SLOTS = 8


class Descriptors(NamedTuple):
    q: Descriptor
    k: Descriptor
    v: Descriptor
    out: Descriptor


def _boxes(config: ForwardConfig) -> tuple[Box, Box, Box]:
    """Q moves by the warpgroup, K and V by the tile, and the output by the warp."""
    dtype, heads = element_type(config.dtype), config.packed_heads
    return (
        Box(dtype, heads, WARPGROUP_ROWS // heads),
        Box(dtype, 1, config.tile_keys),
        Box(dtype, heads, WARP_ROWS // heads),
    )


def describe(config: ForwardConfig, args: Arguments) -> Descriptors:
    problem = args.problem
    entries = ptx.select(problem.dense != 0, problem.batch, 1)
    queries = (entries, args.queries.rows, problem.heads_q)
    keys = (entries, args.keys.rows, problem.heads_kv)
    load, store = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
    q_box, kv_box, out_box = _boxes(config)
    return Descriptors(
        q_box.describe(load, args.q, (*queries, problem.head_dim)),
        kv_box.describe(load, args.k, (*keys, problem.head_dim)),
        kv_box.describe(load, args.v, (*keys, problem.head_dim_v)),
        out_box.describe(store, args.out, (*queries, problem.head_dim_v)),
    )


@dataclass(frozen=True)
class Block:
    config: ForwardConfig
    args: Arguments
    q: Tiles  # slot s of warpgroup w is tile w * q_slots + s
    k: Tiles
    v: Tiles
    out: Tiles  # one tile per maths warp
    q_barriers: cute.Pointer
    k_ring: Ring
    v_ring: Ring
    units: UnitRing
    claim_barrier: cute.Pointer  # completes once per unit, when the next one should be claimed

    @staticmethod
    def allocate(config: ForwardConfig, args: Arguments, descriptors: Descriptors) -> "Block":
        shared = cutlass.memory.SmemAllocator()
        q_box, kv_box, out_box = _boxes(config)
        tiles = functools.partial(Tiles.allocate, shared)
        q_tiles = config.warpgroups * config.q_slots
        return Block(
            config,
            args,
            tiles(descriptors.q, q_box, config.panels, q_tiles),
            tiles(descriptors.k, kv_box, config.panels, config.kv_slots),
            tiles(descriptors.v, kv_box, config.panels_v, config.kv_slots),
            tiles(descriptors.out, out_box, config.staging_panels, 4 * config.warpgroups),
            shared.allocate_array(Int64, 2 * q_tiles),
            Ring.allocate(shared, config.kv_slots),
            Ring.allocate(shared, config.kv_slots),
            UnitRing.allocate(shared, Unit, _UNIT_SLOTS),
            shared.allocate_array(Int64, 1),
        )

    def initialize(self) -> None:
        """For one thread, before a block-wide barrier."""
        maths_warps = 4 * self.config.warpgroups
        for warpgroup in range(self.config.warpgroups):
            self.q_ring(warpgroup).initialize(4)
        self.k_ring.initialize(maths_warps)
        self.v_ring.initialize(maths_warps)
        self.units.ring.initialize(maths_warps + 2)  # the K and V loaders read units too
        cute.arch.mbarrier_init(self.claim_barrier, 1)
        cute.arch.mbarrier_init_fence()

    def q_ring(self, warpgroup: Int32) -> Ring:
        return Ring(self.q_barriers + 2 * self.config.q_slots * warpgroup, self.config.q_slots)

    def q_tile(self, warpgroup: Int32, item: Int32) -> Int32:
        return warpgroup * self.config.q_slots + self.q_ring(warpgroup).slot(item)

    def has_rows(self, unit: Unit, warpgroup: Int32) -> cutlass.Boolean:
        return unit.tokens > warpgroup * self.q.box.tokens

    def has_work(self, unit: Unit, warpgroup: Int32) -> cutlass.Boolean:
        """Only then does the warpgroup get a Q tile."""
        return self.has_rows(unit, warpgroup) & (unit.keys > 0)
