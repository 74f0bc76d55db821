"""What the warps of one Hopper block share: descriptors, shared memory and its rings."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels.attention.common.arguments import Arguments, Serving
from dualpath.cute_kernels.attention.common.packing import Packing
from dualpath.cute_kernels.attention.common.scheduler import Unit, UnitRing
from dualpath.cute_kernels.attention.sm90.forward.config import (
    TRANSPOSED_KEYS,
    WARPGROUP_ROWS,
    ForwardConfig,
)
from dualpath.cute_kernels.attention.sm90.forward.lookahead import loaded_ahead
from dualpath.cute_kernels.attention.sm90.tma import Box, Tiles
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.control import either
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.common.panels import PANEL, Descriptor
from dualpath.cute_kernels.common.pipeline import Pipeline

WARP_ROWS = 16
_UNIT_SLOTS = 8


class Descriptors(NamedTuple):
    q: Descriptor
    k: Descriptor
    v: Descriptor
    out: Descriptor
    wide_q: Descriptor | None

    def prefetch(self) -> None:
        for descriptor in filter(None, self):
            cpasync.prefetch_descriptor(descriptor.atom)


def packing_of(config: ForwardConfig) -> Packing:
    return Packing(config.tile_rows, WARPGROUP_ROWS, config.narrow_heads, config.wide_heads)


def _q_box(config: ForwardConfig, heads: int) -> Box:
    return Box(element_type(config.dtype), heads, WARPGROUP_ROWS // heads)


def _boxes(config: ForwardConfig) -> tuple[Box, Box, Box]:
    """Q moves by the warpgroup, K and V by the tile or page, and the output by the warp."""
    dtype, heads = element_type(config.dtype), config.narrow_heads
    return (
        _q_box(config, heads),
        Box(dtype, 1, config.page_rows or config.tile_keys),
        Box(element_type(config.out_dtype), heads, WARP_ROWS // heads),
    )


def describe(config: ForwardConfig, args: Arguments, serving: Serving) -> Descriptors:
    problem, table = args.problem, serving.table
    entries = ptx.select(problem.dense != 0, problem.batch, 1)
    queries = (entries, args.queries.rows, problem.heads_q)
    keys = (entries, args.keys.rows, problem.heads_kv)
    if config.page_rows:
        keys = (cutlass.max(table.pages, 1), Int32(1) << table.page_bits, problem.heads_kv)
    load, store = cpasync.CopyBulkTensorTileG2SOp(), cpasync.CopyBulkTensorTileS2GOp()
    q_box, kv_box, out_box = _boxes(config)
    wide_q = None
    if packing_of(config).has_choice:
        wide_box = _q_box(config, config.wide_heads)
        wide_q = wide_box.describe(load, args.q, (*queries, problem.head_dim))
    return Descriptors(
        q_box.describe(load, args.q, (*queries, problem.head_dim)),
        kv_box.describe(load, args.k, (*keys, problem.head_dim)),
        kv_box.describe(load, args.v, (*keys, problem.head_dim_v)),
        out_box.describe(store, args.out, (*queries, problem.head_dim_v)),
        wide_q,
    )


@dataclass(frozen=True)
class Stream:
    """Key or value tiles. TMA fills the `raw` ones; unless converted, they are the `ready` ones."""

    live_panels: int
    raw: Tiles
    raw_pipeline: Pipeline
    ready: Tiles
    pipeline: Pipeline
    converted: bool

    @staticmethod
    def of(
        shared: Any, config: ForwardConfig, live_panels: int, raw: Tiles, ready: Tiles | None
    ) -> "Stream":
        raw_pipeline = Pipeline.allocate(shared, raw.count)
        if ready is None:
            return Stream(live_panels, raw, raw_pipeline, raw, raw_pipeline, False)
        pipeline = Pipeline.allocate(shared, config.kv_slots)
        return Stream(live_panels, raw, raw_pipeline, ready, pipeline, True)

    def initialize(self, consumer_warps: int, converter_warps: int) -> None:
        self.pipeline.initialize(consumer_warps, converter_warps if self.converted else 1)
        if self.converted:
            self.raw_pipeline.initialize(converter_warps)

    def convert(
        self, tile: Int32, steps: Sequence[Any], load: Callable[[Any], list[Int32]], ahead: int
    ) -> Iterator[tuple[Any, list[Int32]]]:
        """Yields what each step loads from the raw tile, for the caller to write out converted."""
        self.raw_pipeline.consumer_wait(tile)
        loaded, last = loaded_ahead(steps, load, ahead), min(ahead, len(steps))
        for index in range(len(steps) - last):
            step = next(loaded)
            if index == 0:
                self.pipeline.producer_acquire(tile)
            yield step
        rest = list(loaded)
        self.raw_pipeline.consumer_release_after(tile, [words[0] for _, words in rest])
        if last == len(steps):
            self.pipeline.producer_acquire(tile)
        yield from rest
        cute.arch.fence_view_async_shared()
        self.pipeline.producer_commit(tile)


def _converted_tiles(shared: Any, config: ForwardConfig) -> tuple[Tiles | None, Tiles | None]:
    """K and V as the tensor cores need them, where that is not as they arrive."""
    if config.microscaled:
        box = Box(cutlass.BFloat16, 1, config.tile_keys)
        k, v = (
            Tiles.allocate(shared, None, box, panels, config.kv_slots)
            for panels in (2 * config.panels, config.head_dim_v // PANEL)
        )
        return k, v
    if config.fp8:
        # A row per feature, in panels of half the usual width.
        box = Box(element_type(config.dtype), 1, config.head_dim_v // 2)
        panels = -(-config.tile_keys // TRANSPOSED_KEYS)
        return None, Tiles.allocate(shared, None, box, panels, config.kv_slots)
    return None, None


@dataclass(frozen=True)
class Block:
    config: ForwardConfig
    args: Arguments
    serving: Serving
    q: Tiles  # slot s of warpgroup w is tile w * q_slots + s
    wide_descriptor: Descriptor | None
    out: Tiles  # one tile per maths warp
    scratch: Int32  # the address of the FP8 carry, or of the sharers' exchange
    k: Stream
    v: Stream
    q_barriers: cute.Pointer
    units: UnitRing
    claim_barrier: cute.Pointer  # completes once per unit, when the next one should be claimed

    @staticmethod
    def allocate(
        config: ForwardConfig, args: Arguments, serving: Serving, descriptors: Descriptors
    ) -> "Block":
        shared = cutlass.memory.SmemAllocator()
        q_box, kv_box, out_box = _boxes(config)
        tiles = functools.partial(Tiles.allocate, shared)
        q_tiles, stack = config.warpgroups * config.q_slots, config.tile_keys // kv_box.tokens
        ready = _converted_tiles(shared, config)
        k_slots, v_slots = (slots or config.kv_slots for slots in config.raw_slots)
        k = tiles(descriptors.k, kv_box, config.sharers * config.panels, k_slots, stack)
        v = tiles(descriptors.v, kv_box, config.sharers * config.panels_v, v_slots, stack)
        scratch_bytes = config.carry_bytes + config.exchange_bytes
        return Block(
            config,
            args,
            serving,
            # MXFP8 queries are decoded where they land, to twice their size.
            tiles(descriptors.q, q_box, config.panels, q_tiles, 1 + config.microscaled),
            descriptors.wide_q,
            tiles(descriptors.out, out_box, config.staging_panels, 4 * config.warpgroups),
            Int32(shared.allocate(scratch_bytes, 16).toint() if scratch_bytes else 0),
            Stream.of(shared, config, config.live_panels[0], k, ready[0]),
            Stream.of(shared, config, config.live_panels[1], v, ready[1]),
            shared.allocate_array(Int64, 2 * q_tiles * (1 + config.microscaled)),
            UnitRing.allocate(shared, Unit, _UNIT_SLOTS),
            shared.allocate_array(Int64, 1),
        )

    def initialize(self) -> None:
        """For one thread, before a block-wide barrier."""
        config, consumer_warps = self.config, 4 * self.config.warpgroups
        converter_warps = 1 if config.fp8 else 4
        for warpgroup in range(config.warpgroups):
            self.q_pipeline(warpgroup).initialize(4, 2 if config.microscaled else 1)
            if config.microscaled:
                self.raw_q_pipeline(warpgroup).initialize(1)
        self.k.initialize(consumer_warps, converter_warps)
        self.v.initialize(consumer_warps, converter_warps)
        # Two loader warps and any decoders read units too.
        self.units.pipeline.initialize(consumer_warps + 2 + 4 * config.decoders)
        cute.arch.mbarrier_init(self.claim_barrier, 1)
        cute.arch.mbarrier_init_fence()

    def clear_unloaded(self) -> None:
        """For all threads, before a block-wide barrier.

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
        return dataclasses.replace(self.q, descriptor=self.wide_descriptor, shorter_box=box)

    def by_pack(self, unit: Unit, narrow: Callable[[], None], wide: Callable[[], None]) -> None:
        if self.packing.has_choice:
            either(self.packing.is_wide(unit.heads), wide, narrow)
        else:
            narrow()

    @property
    def ready_q(self) -> Tiles:
        if not self.config.microscaled:
            return self.q
        box = dataclasses.replace(self.q.box, dtype=cutlass.BFloat16)
        base = cute.recast_ptr(self.q.base, dtype=box.dtype)
        return Tiles(None, box, 2 * self.q.panels, self.q.count, base)

    def q_pipeline(self, warpgroup: Int32) -> Pipeline:
        return Pipeline(self.q_barriers + 2 * self.config.q_slots * warpgroup, self.config.q_slots)

    def raw_q_pipeline(self, warpgroup: Int32) -> Pipeline:
        """Says when TMA has filled a slot. Only `q_ring` says when one is empty."""
        return self.q_pipeline(warpgroup + self.config.warpgroups * self.config.microscaled)

    def q_tile(self, warpgroup: Int32, item: Int32) -> Int32:
        return warpgroup * self.config.q_slots + self.q_pipeline(warpgroup).stage(item)

    def first_token(self, unit: Unit, warpgroup: Int32) -> Int32:
        tokens = self.packing.per_pack(unit.heads, lambda heads: WARPGROUP_ROWS // heads)
        return 0 if self.config.sharers > 1 else warpgroup * tokens

    def share(self, warpgroup: Int32) -> Int32:
        """Which part of the features the warpgroup has."""
        return warpgroup if self.config.sharers > 1 else 0

    def has_rows(self, unit: Unit, warpgroup: Int32) -> cutlass.Boolean:
        return unit.tokens > self.first_token(unit, warpgroup)

    def has_work(self, unit: Unit, warpgroup: Int32) -> cutlass.Boolean:
        """Only then does the warpgroup get a Q tile."""
        return self.has_rows(unit, warpgroup) & (unit.keys > 0)
