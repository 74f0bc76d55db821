"""What the warps of one Blackwell block share: shared memory, tensor memory and pipelines.

Tensor memory has four regions of 128 columns. The first two hold scores, and P then replaces the
start of its scores. The others hold output: a slice for each of two warpgroups, or two slices for
one. MXFP8 keeps its scales in the last.
"""

import dataclasses
import functools
from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from dualpath.cute_kernels.attention.common.arguments import Arguments, Serving
from dualpath.cute_kernels.attention.common.packing import Packing
from dualpath.cute_kernels.attention.common.scheduler import WorkTile, WorkTilePipeline
from dualpath.cute_kernels.attention.common.tma import Box, Tiles
from dualpath.cute_kernels.attention.common.tma_operands import Boxes, Descriptors
from dualpath.cute_kernels.attention.sm100.config import (
    SCORE_BUFFERS,
    WARP_ROWS,
    WARPGROUP_ROWS,
    ForwardConfig,
)
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.common.panels import ROW_BYTES, Descriptor
from dualpath.cute_kernels.common.pipeline import Pipeline
from dualpath.specs.sequence_scales import ATOM_BYTES

REGION_COLUMNS = 128
OUTPUT_COLUMN, SCALE_COLUMN = 2 * REGION_COLUMNS, 3 * REGION_COLUMNS
PROBS_BYTES = WARPGROUP_ROWS * ROW_BYTES
_WORK_STAGES = 8


def packing_of(config: ForwardConfig) -> Packing:
    return Packing(config.tile_rows, WARPGROUP_ROWS, config.narrow_heads, config.wide_heads)


def boxes_of(config: ForwardConfig) -> Boxes:
    """Q is copied per warpgroup, K and V per tile or page, and the output per warp."""
    dtype, narrow, wide = element_type(config.dtype), config.narrow_heads, config.wide_heads
    return Boxes(
        Box(dtype, narrow, WARPGROUP_ROWS // narrow),
        Box(dtype, 1, config.box_keys),
        Box(element_type(config.out_dtype), narrow, WARP_ROWS // narrow),
        Box(dtype, wide, WARPGROUP_ROWS // wide) if packing_of(config).has_choice else None,
    )


@dataclass(frozen=True)
class Stages:
    """The stages of Q, K or V. TMA fills one, and the last MMA that reads it releases it."""

    tiles: Tiles
    pipeline: Pipeline
    first_atom: int  # In MXFP8, each panel of a stage has an atom of scales.

    def address(self, count: Int32) -> Int32:
        return self.tiles.address(self.pipeline.stage(count))

    def atom(self, count: Int32) -> Int32:
        return self.first_atom + self.pipeline.stage(count) * self.tiles.panels


@dataclass(frozen=True)
class Block:
    config: ForwardConfig
    args: Arguments
    serving: Serving
    q: Stages
    k: Stages
    v: Stages
    wide_descriptor: Descriptor | None
    out: Tiles | None  # One staging tile per softmax warp.
    probs: Int32  # In MXFP8, the address of P's buffers, which the atoms of scales follow.
    score_barriers: cute.Pointer
    output_barriers: cute.Pointer
    claim_barrier: cute.Pointer  # Completes once per work tile, when it is time to claim the next.
    work_tiles: WorkTilePipeline
    allocation: Int32  # Where in shared memory the address of tensor memory is.

    @staticmethod
    def allocate(
        config: ForwardConfig, args: Arguments, serving: Serving, descriptors: Descriptors
    ) -> "Block":
        shared = cutlass.memory.SmemAllocator()
        boxes, tiles = boxes_of(config), functools.partial(Tiles.allocate, shared)
        stack = config.tile_keys // boxes.kv.tokens
        operands = (
            tiles(descriptors.q, boxes.q, config.panels, config.q_stages),
            tiles(descriptors.k, boxes.kv, config.k_stage_panels, config.k_stages, stack),
            tiles(descriptors.v, boxes.kv, config.slice_panels, config.v_stages, stack),
        )
        out, probs = None, 0
        if config.staging_panels:
            out = tiles(descriptors.out, boxes.out, config.staging_panels, 4 * config.warpgroups)
        if config.microscaled:
            size = SCORE_BUFFERS * PROBS_BYTES + config.scale_atoms * ATOM_BYTES
            probs = shared.allocate(size, byte_alignment=1024).toint()
        stages, atom = [], 1  # P has the first atom.
        for each in operands:
            stages.append(Stages(each, Pipeline.allocate(shared, each.count), atom))
            atom += each.count * each.panels
        return Block(
            config,
            args,
            serving,
            q=stages[0],
            k=stages[1],
            v=stages[2],
            wide_descriptor=descriptors.wide_q,
            out=out,
            probs=Int32(probs),
            score_barriers=shared.allocate_array(Int64, 2 * SCORE_BUFFERS * config.warpgroups),
            output_barriers=shared.allocate_array(Int64, config.warpgroups),
            claim_barrier=shared.allocate_array(Int64, 1),
            work_tiles=WorkTilePipeline.allocate(shared, WorkTile, _WORK_STAGES),
            allocation=Int32(shared.allocate_array(Int32, 1).toint()),
        )

    def initialize(self) -> None:
        """One thread calls this, before a block-wide barrier."""
        for stages in (self.q, self.k, self.v):
            stages.pipeline.initialize(consumer_warps=1)
        for warpgroup in range(self.config.warpgroups):
            self.scores(warpgroup).initialize(consumer_warps=4)
            cute.arch.mbarrier_init(self.output_barriers + warpgroup, 1)
        # The warps for K, for V and for the MMAs read work tiles too.
        self.work_tiles.pipeline.initialize(4 * self.config.warpgroups + 3)
        cute.arch.mbarrier_init(self.claim_barrier, 1)
        cute.arch.mbarrier_init_fence()

    def tensor_memory(self) -> Int32:
        return cute.arch.make_warp_uniform(ptx.load_shared_volatile(self.allocation))

    def scores(self, warpgroup: Int32) -> Pipeline:
        """A stage is full when a warpgroup's scores are ready, and released when its P is."""
        return Pipeline(self.score_barriers + 2 * SCORE_BUFFERS * warpgroup, SCORE_BUFFERS)

    def atom_address(self, atom: Int32) -> Int32:
        return self.probs + SCORE_BUFFERS * PROBS_BYTES + atom * ATOM_BYTES

    @property
    def packing(self) -> Packing:
        return packing_of(self.config)

    @property
    def wide_q(self) -> Tiles:
        box = boxes_of(self.config).wide_q
        return dataclasses.replace(self.q.tiles, descriptor=self.wide_descriptor, partial_box=box)

    def first_token(self, work: WorkTile, warpgroup: Int32) -> Int32:
        return warpgroup * self.packing.per_pack(work.heads, lambda n: WARPGROUP_ROWS // n)

    def has_rows(self, work: WorkTile, warpgroup: Int32) -> Boolean:
        return work.tokens > self.first_token(work, warpgroup)

    def last_warpgroup(self, work: WorkTile) -> Int32:
        """Returns 1 if two warpgroups have rows, and else 0."""
        if self.config.warpgroups == 1:
            return Int32(0)
        return cute.arch.make_warp_uniform(Int32(self.has_rows(work, 1)))

    def first_panel_v(self, value_slice: Int32) -> Int32:
        """A slice that would end past V's last panel overlaps the one before it instead."""
        config = self.config
        return cutlass.min(value_slice * config.slice_panels, config.panels_v - config.slice_panels)
