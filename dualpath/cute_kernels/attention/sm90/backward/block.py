"""What the warps of one backward block share: TMA descriptors, shared memory and pipelines."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels.attention.common.backward.arguments import BackwardArguments
from dualpath.cute_kernels.attention.common.backward.config import DQ_ACCUM_ROW_BYTES
from dualpath.cute_kernels.attention.common.backward.scheduler import Step, TileScheduler, WorkTile
from dualpath.cute_kernels.attention.common.backward.scratch import Scratch
from dualpath.cute_kernels.attention.common.scheduler import WorkTilePipeline
from dualpath.cute_kernels.attention.common.tma import Box, Place, Tiles
from dualpath.cute_kernels.attention.sm90.backward.config import (
    DQ_WRITERS,
    STATISTICS,
    TILE_ROWS,
    BackwardConfig,
)
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.common.panels import PANEL, Descriptor
from dualpath.cute_kernels.common.pipeline import Pipeline

_WORK_STAGES = 4
_STAGED_BYTES = TILE_ROWS * DQ_ACCUM_ROW_BYTES
STAGE_IN_FP32 = -1  # In place of a count of `staged_rows`, this asks for the term unrounded.


class NamedBarrier(enum.IntEnum):
    WRITERS = 1
    FIRST_CONSUMER = 2


class Descriptors(NamedTuple):
    q: Descriptor
    k: Descriptor
    v: Descriptor
    dout: Descriptor
    dq: Descriptor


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
        q_box.describe(cpasync.CopyBulkTensorTileS2GOp(), args.dq, (*queries, problem.head_dim)),
    )


@dataclass(frozen=True)
class Block:
    config: BackwardConfig
    args: BackwardArguments
    scheduler: TileScheduler
    scratch: Scratch
    q: Tiles
    k: Tiles
    v: Tiles
    dout: Tiles
    dq: Descriptor
    ds: cute.Pointer  # Each stage is one panel of keys by queries.
    staging: cute.Pointer  # Each dQ writer has one panel.
    statistics: cute.Pointer  # The LSE and delta, which share Q's pipeline.
    kv_pipeline: Pipeline
    q_pipeline: Pipeline
    dout_pipeline: Pipeline
    ds_pipeline: Pipeline
    dq_pipeline: Pipeline  # A writer offers its buffer, and a consumer releases it with a panel.
    work_tiles: WorkTilePipeline
    row_counts: cute.Pointer
    claim_barrier: cute.Pointer  # Completes once per work tile, when it is time to claim the next.

    @staticmethod
    def allocate(
        config: BackwardConfig, args: BackwardArguments, descriptors: Descriptors
    ) -> "Block":
        shared = cutlass.memory.SmemAllocator()
        q_box, kv_box = _boxes(config)
        ds_bytes = 2 * config.ds_stages * config.tile_keys * PANEL
        return Block(
            config,
            args,
            TileScheduler.of(config, args),
            Scratch(config, args),
            Tiles.allocate(shared, descriptors.q, q_box, config.panels, config.q_stages),
            Tiles.allocate(shared, descriptors.k, kv_box, config.panels, config.kv_stages),
            Tiles.allocate(shared, descriptors.v, kv_box, config.panels_v, config.kv_stages),
            Tiles.allocate(shared, descriptors.dout, q_box, config.panels_v, config.dout_stages),
            descriptors.dq,
            cute.recast_ptr(shared.allocate(ds_bytes, byte_alignment=1024), dtype=q_box.dtype),
            shared.allocate(DQ_WRITERS * _STAGED_BYTES, byte_alignment=1024),
            cute.recast_ptr(shared.allocate(4 * config.q_stages * STATISTICS, 16), dtype=Float32),
            Pipeline.allocate(shared, config.kv_stages),
            Pipeline.allocate(shared, config.q_stages),
            Pipeline.allocate(shared, config.dout_stages),
            Pipeline.allocate(shared, config.ds_stages),
            Pipeline.allocate(shared, DQ_WRITERS),
            WorkTilePipeline.allocate(shared, WorkTile, _WORK_STAGES),
            shared.allocate_array(Int32, DQ_WRITERS),
            shared.allocate_array(Int64, 1),
        )

    def initialize(self) -> None:
        """One thread calls this, before a block-wide barrier."""
        config, consumers = self.config, 4 * self.config.warpgroups
        self.kv_pipeline.initialize(consumers)
        # The producer arrives once for Q and once for its statistics.
        self.q_pipeline.initialize(consumers, producer_warps=2)
        self.dout_pipeline.initialize(consumers)
        self.ds_pipeline.initialize(
            consumer_warps=4 if config.wide or config.panels == 1 else 8,
            producer_warps=4 if config.wide else consumers,
        )
        self.dq_pipeline.initialize(consumer_warps=4)
        self.work_tiles.pipeline.initialize(consumers + 1 + DQ_WRITERS)
        cute.arch.mbarrier_init(self.claim_barrier, 1)
        cute.arch.mbarrier_init_fence()

    def staged_panel(self, count: Int32) -> Int32:
        """Returns the address of a dQ panel's staging buffer."""
        return Int32(self.staging.toint()) + self.dq_pipeline.stage(count) * _STAGED_BYTES

    def rounded_panel(self, count: Int32) -> cute.Pointer:
        """In 16 bits, the panel takes the first half of that buffer."""
        offset = cute.assume(self.dq_pipeline.stage(count) * _STAGED_BYTES, _STAGED_BYTES)
        return cute.recast_ptr(self.staging + offset, dtype=self.q.box.dtype)

    def staged_rows(self, count: Int32) -> Int32:
        """Returns the address of the number of the accumulator's rows that the buffer holds."""
        return Int32(self.row_counts.toint()) + 4 * self.dq_pipeline.stage(count)

    def query_place(self, work: WorkTile, step: Step) -> Place:
        token, pack = self.scheduler.token(step), self.scheduler.pack(work, step)
        head = pack * self.config.packed_heads
        return Place(work.entry, work.q_row + token, work.q_length - token, head)

    def tile_statistics(self, count: Int32) -> cute.Pointer:
        return self.statistics + cute.assume(self.q_pipeline.stage(count) * STATISTICS, STATISTICS)
