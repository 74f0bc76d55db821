"""What the warps of one backward block share: descriptors, shared memory and its rings."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels.attention.common.scheduler import UnitRing
from dualpath.cute_kernels.attention.sm90.backward.arguments import BackwardArguments
from dualpath.cute_kernels.attention.sm90.backward.config import (
    STATISTICS,
    SUM_ROW_BYTES,
    TILE_ROWS,
    WRITERS,
    BackwardConfig,
)
from dualpath.cute_kernels.attention.sm90.backward.scheduler import Schedule, Unit
from dualpath.cute_kernels.attention.sm90.backward.scratch import Scratch
from dualpath.cute_kernels.attention.sm90.tma import Box, Tiles
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.common.panels import PANEL, Descriptor
from dualpath.cute_kernels.common.pipeline import Pipeline

_UNIT_SLOTS = 4
_MATHS_WARPS = 8
_STAGED_BYTES = TILE_ROWS * SUM_ROW_BYTES


class Descriptors(NamedTuple):
    q: Descriptor
    k: Descriptor
    v: Descriptor
    dout: Descriptor


def _boxes(config: BackwardConfig) -> tuple[Box, Box]:
    dtype = element_type(config.dtype)
    return Box(dtype, config.packed_heads, config.tile_tokens), Box(dtype, 1, config.tile_keys)


def describe(config: BackwardConfig, args: BackwardArguments) -> Descriptors:
    forward, problem = args.forward, args.forward.problem
    entries = ptx.select(problem.dense != 0, problem.batch, 1)
    queries = (entries, forward.queries.rows, problem.heads_q)
    keys = (entries, forward.keys.rows, problem.heads_kv)
    load, (q_box, kv_box) = cpasync.CopyBulkTensorTileG2SOp(), _boxes(config)
    return Descriptors(
        q_box.describe(load, forward.q, (*queries, problem.head_dim)),
        kv_box.describe(load, forward.k, (*keys, problem.head_dim)),
        kv_box.describe(load, forward.v, (*keys, problem.head_dim_v)),
        q_box.describe(load, args.dout, (*queries, problem.head_dim_v)),
    )


@dataclass(frozen=True)
class Block:
    config: BackwardConfig
    args: BackwardArguments
    schedule: Schedule
    scratch: Scratch
    q: Tiles
    k: Tiles
    v: Tiles
    dout: Tiles
    dscores: cute.Pointer  # per slot, one panel of keys by queries
    staging: cute.Pointer  # per writer, one panel of dQ
    statistics: cute.Pointer  # travels with Q
    kv_pipeline: Pipeline
    q_pipeline: Pipeline
    dout_pipeline: Pipeline
    ds_pipeline: Pipeline
    dq_pipeline: Pipeline
    units: UnitRing
    claim_barrier: cute.Pointer  # completes once per unit, when the next one should be claimed

    @staticmethod
    def allocate(
        config: BackwardConfig, args: BackwardArguments, descriptors: Descriptors
    ) -> "Block":
        shared = cutlass.memory.SmemAllocator()
        q_box, kv_box = _boxes(config)
        dscore_bytes = 2 * config.dscore_slots * config.tile_keys * PANEL
        return Block(
            config,
            args,
            Schedule.of(config, args),
            Scratch(config, args),
            Tiles.allocate(shared, descriptors.q, q_box, config.panels, config.q_slots),
            Tiles.allocate(shared, descriptors.k, kv_box, config.panels, config.kv_slots),
            Tiles.allocate(shared, descriptors.v, kv_box, config.panels_v, config.kv_slots),
            Tiles.allocate(shared, descriptors.dout, q_box, config.panels_v, config.dout_slots),
            cute.recast_ptr(shared.allocate(dscore_bytes, byte_alignment=1024), dtype=q_box.dtype),
            shared.allocate(WRITERS * _STAGED_BYTES, byte_alignment=SUM_ROW_BYTES),
            cute.recast_ptr(shared.allocate(4 * config.q_slots * STATISTICS, 16), dtype=Float32),
            Pipeline.allocate(shared, config.kv_slots),
            Pipeline.allocate(shared, config.q_slots),
            Pipeline.allocate(shared, config.dout_slots),
            Pipeline.allocate(shared, config.dscore_slots),
            Pipeline.allocate(shared, WRITERS),
            UnitRing.allocate(shared, Unit, _UNIT_SLOTS),
            shared.allocate_array(Int64, 1),
        )

    def initialize(self) -> None:
        """For one thread, before a block-wide barrier."""
        config = self.config
        self.kv_pipeline.initialize(_MATHS_WARPS)
        self.q_pipeline.initialize(
            _MATHS_WARPS, producer_warps=2
        )  # once for Q, once for its statistics
        self.dout_pipeline.initialize(_MATHS_WARPS)
        self.ds_pipeline.initialize(
            consumer_warps=4 if config.wide else 4 * config.panels,
            producer_warps=4 if config.wide else 8,
        )
        self.dq_pipeline.initialize(consumer_warps=1, producer_warps=4)
        self.units.pipeline.initialize(_MATHS_WARPS + 1 + WRITERS)
        cute.arch.mbarrier_init(self.claim_barrier, 1)
        cute.arch.mbarrier_init_fence()

    def staged_panel(self, item: Int32) -> Int32:
        """Its address."""
        return Int32(self.staging.toint()) + self.dq_pipeline.stage(item) * _STAGED_BYTES

    def tile_statistics(self, item: Int32) -> cute.Pointer:
        return self.statistics + cute.assume(self.q_pipeline.stage(item) * STATISTICS, STATISTICS)
