"""What the warps of one Hopper block share: TMA descriptors, shared memory and pipelines."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from dualpath.cute_kernels.attention.common.arguments import Arguments, Serving
from dualpath.cute_kernels.attention.common.packing import Packing
from dualpath.cute_kernels.attention.common.scheduler import WorkTile, WorkTilePipeline
from dualpath.cute_kernels.attention.common.tma import Box, Tiles
from dualpath.cute_kernels.attention.common.tma_operands import Boxes, Descriptors
from dualpath.cute_kernels.attention.sm90.forward.config import (
    TRANSPOSED_KEYS,
    WARPGROUP_ROWS,
    ForwardConfig,
)
from dualpath.cute_kernels.attention.sm90.forward.lookahead import loaded_ahead
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.common.panels import PANEL, Descriptor
from dualpath.cute_kernels.common.pipeline import Pipeline

WARP_ROWS = 16
_WORK_STAGES = 8


def packing_of(config: ForwardConfig) -> Packing:
    return Packing(config.tile_rows, WARPGROUP_ROWS, config.narrow_heads, config.wide_heads)


def _q_box(config: ForwardConfig, heads: int) -> Box:
    return Box(element_type(config.dtype), heads, WARPGROUP_ROWS // heads)


def boxes_of(config: ForwardConfig) -> Boxes:
    """Q is copied per warpgroup, K and V per tile or page, and the output per warp."""
    dtype, heads = element_type(config.dtype), config.narrow_heads
    return Boxes(
        _q_box(config, heads),
        Box(dtype, 1, config.box_keys),
        Box(element_type(config.out_dtype), heads, WARP_ROWS // heads),
        _q_box(config, config.wide_heads) if packing_of(config).has_choice else None,
    )


@dataclass(frozen=True)
class KVStages:
    """The stages of K or of V. TMA fills the `raw` tiles, and wgmma reads the `ready` ones.

    They are the same tiles unless `converted`.
    """

    live_panels: int
    raw: Tiles
    raw_pipeline: Pipeline
    ready: Tiles
    pipeline: Pipeline
    converted: bool

    @staticmethod
    def of(
        shared: Any, config: ForwardConfig, live_panels: int, raw: Tiles, ready: Tiles | None
    ) -> "KVStages":
        raw_pipeline = Pipeline.allocate(shared, raw.count)
        if ready is None:
            return KVStages(live_panels, raw, raw_pipeline, raw, raw_pipeline, False)
        pipeline = Pipeline.allocate(shared, config.kv_stages)
        return KVStages(live_panels, raw, raw_pipeline, ready, pipeline, True)

    def initialize(self, consumer_warps: int, converter_warps: int) -> None:
        self.pipeline.initialize(consumer_warps, converter_warps if self.converted else 1)
        if self.converted:
            self.raw_pipeline.initialize(converter_warps)

    def convert(
        self, count: Int32, steps: Sequence[Any], load: Callable[[Any], list[Int32]], ahead: int
    ) -> Iterator[tuple[Any, list[Int32]]]:
        """Yields what each step loads from the raw tile, for the caller to write out converted."""
        self.raw_pipeline.consumer_wait(count)
        loaded, last = loaded_ahead(steps, load, ahead), min(ahead, len(steps))
        for index in range(len(steps) - last):
            step = next(loaded)
            if index == 0:
                self.pipeline.producer_acquire(count)
            yield step
        rest = list(loaded)
        self.raw_pipeline.consumer_release_after(count, [words[0] for _, words in rest])
        if last == len(steps):
            self.pipeline.producer_acquire(count)
        yield from rest
        cute.arch.fence_view_async_shared()
        self.pipeline.producer_commit(count)


def _converted_tiles(shared: Any, config: ForwardConfig) -> tuple[Tiles | None, Tiles | None]:
    """Allocates K and V as the tensor cores need them, if TMA can't deliver them that way."""
    if config.microscaled:
        box = Box(cutlass.BFloat16, 1, config.tile_keys)
        k, v = (
            Tiles.allocate(shared, None, box, panels, config.kv_stages)
            for panels in (2 * config.panels, config.head_dim_v // PANEL)
        )
        return k, v
    if config.fp8:
        # Transposed V has a row per feature, in panels of half the usual width.
        box = Box(element_type(config.dtype), 1, config.head_dim_v // 2)
        panels = -(-config.tile_keys // TRANSPOSED_KEYS)
        return None, Tiles.allocate(shared, None, box, panels, config.kv_stages)
    return None, None


@dataclass(frozen=True)
class Block:
    config: ForwardConfig
    args: Arguments
    serving: Serving
    q: Tiles  # Stage s of warpgroup w is tile w * q_stages + s.
    wide_descriptor: Descriptor | None
    out: Tiles  # One staging tile per consumer warp.
    scratch: Int32  # The address of the FP8 carry, or of the buffers that exchange scores.
    k: KVStages
    v: KVStages
    q_barriers: cute.Pointer
    work_tiles: WorkTilePipeline
    claim_barrier: cute.Pointer  # Completes once per work tile, when it is time to claim the next.

    @staticmethod
    def allocate(
        config: ForwardConfig, args: Arguments, serving: Serving, descriptors: Descriptors
    ) -> "Block":
        shared = cutlass.memory.SmemAllocator()
        q_box, kv_box, out_box, _ = boxes_of(config)
        tiles = functools.partial(Tiles.allocate, shared)
        q_tiles, stack = config.warpgroups * config.q_stages, config.tile_keys // kv_box.tokens
        ready_k, ready_v = _converted_tiles(shared, config)
        k_stages = config.raw_k_stages or config.kv_stages
        v_stages = config.raw_v_stages or config.kv_stages
        k = tiles(descriptors.k, kv_box, config.feature_splits * config.panels, k_stages, stack)
        v = tiles(descriptors.v, kv_box, config.feature_splits * config.panels_v, v_stages, stack)
        scratch_bytes = config.carry_bytes + config.exchange_bytes
        return Block(
            config,
            args,
            serving,
            # MXFP8 queries are decoded in place, to twice their size.
            tiles(descriptors.q, q_box, config.panels, q_tiles, 1 + config.microscaled),
            descriptors.wide_q,
            tiles(descriptors.out, out_box, config.staging_panels, 4 * config.warpgroups),
            Int32(shared.allocate(scratch_bytes, 16).toint() if scratch_bytes else 0),
            KVStages.of(shared, config, config.live_panels_k, k, ready_k),
            KVStages.of(shared, config, config.live_panels_v, v, ready_v),
            shared.allocate_array(Int64, 2 * q_tiles * (1 + config.microscaled)),
            WorkTilePipeline.allocate(shared, WorkTile, _WORK_STAGES),
            shared.allocate_array(Int64, 1),
        )

    def initialize(self) -> None:
        """One thread calls this, before a block-wide barrier."""
        config, consumer_warps = self.config, 4 * self.config.warpgroups
        converter_warps = config.transposers or 4
        for warpgroup in range(config.warpgroups):
            self.q_pipeline(warpgroup).initialize(4, 2 if config.microscaled else 1)
            if config.microscaled:
                self.raw_q_pipeline(warpgroup).initialize(1)
        self.k.initialize(consumer_warps, converter_warps)
        self.v.initialize(consumer_warps, converter_warps)
        # K's warp, V's warps and any decoders read work tiles too.
        readers = consumer_warps + 1 + (config.transposers or 1) + 4 * config.decoders
        self.work_tiles.pipeline.initialize(readers)
        cute.arch.mbarrier_init(self.claim_barrier, 1)
        cute.arch.mbarrier_init_fence()

    def clear_unloaded(self) -> None:
        """Zeroes what TMA never writes. All threads call this, before a block-wide barrier.

        QK sums over unloaded panels too, and NaN in a dead row would rescale its warp's output.
        """
        spare_panels = self.k.live_panels < self.k.raw.panels
        if spare_panels or WARPGROUP_ROWS % self.config.wide_heads:
            self.q.clear()
        if spare_panels:
            self.k.raw.clear()

    @property
    def packing(self) -> Packing:
        return packing_of(self.config)

    @property
    def wide_q(self) -> Tiles:
        box = _q_box(self.config, self.config.wide_heads)
        return dataclasses.replace(self.q, descriptor=self.wide_descriptor, partial_box=box)

    @property
    def ready_q(self) -> Tiles:
        if not self.config.microscaled:
            return self.q
        box = dataclasses.replace(self.q.box, dtype=cutlass.BFloat16)
        base = cute.recast_ptr(self.q.base, dtype=box.dtype)
        return Tiles(None, box, 2 * self.q.panels, self.q.count, base)

    def q_pipeline(self, warpgroup: Int32) -> Pipeline:
        return Pipeline(
            self.q_barriers + 2 * self.config.q_stages * warpgroup, self.config.q_stages
        )

    def raw_q_pipeline(self, warpgroup: Int32) -> Pipeline:
        """Only its full barriers are used, for TMA. `q_pipeline` says when a stage is empty."""
        return self.q_pipeline(warpgroup + self.config.warpgroups * self.config.microscaled)

    def q_tile(self, warpgroup: Int32, q_count: Int32) -> Int32:
        return warpgroup * self.config.q_stages + self.q_pipeline(warpgroup).stage(q_count)

    def first_token(self, work: WorkTile, warpgroup: Int32) -> Int32:
        tokens = self.packing.per_pack(work.heads, lambda heads: WARPGROUP_ROWS // heads)
        return 0 if self.config.feature_splits > 1 else warpgroup * tokens

    def feature_split(self, warpgroup: Int32) -> Int32:
        """Returns which part of the features the warpgroup has."""
        return warpgroup if self.config.feature_splits > 1 else 0

    def has_rows(self, work: WorkTile, warpgroup: Int32) -> cutlass.Boolean:
        return work.tokens > self.first_token(work, warpgroup)

    def has_work(self, work: WorkTile, warpgroup: Int32) -> cutlass.Boolean:
        """A warpgroup gets a Q tile only if this holds."""
        return self.has_rows(work, warpgroup) & (work.keys > 0)
