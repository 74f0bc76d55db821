"""Attention forward on `mma.sync`, for sm_8x and sm_12x: persistent, with no specialised warps."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from dualpath.cute_kernels.attention.common.arguments import Arguments, Serving
from dualpath.cute_kernels.attention.common.metadata import Metadata, SetupKernel
from dualpath.cute_kernels.attention.common.padding import clear_padding
from dualpath.cute_kernels.attention.common.scheduler import TileScheduler, WorkTile
from dualpath.cute_kernels.attention.common.score_mod import ScoreMod
from dualpath.cute_kernels.attention.common.split_kv import COUNTERS
from dualpath.cute_kernels.attention.sm80.config import MMA_ROWS, SPLIT_M_TILES, ForwardConfig
from dualpath.cute_kernels.attention.sm80.mainloop import Warp
from dualpath.cute_kernels.attention.sm80.rows import MTile
from dualpath.cute_kernels.attention.sm80.tiles import KVTile, QFragments, packing_of
from dualpath.cute_kernels.attention.sm80.work_tiles import WorkTileBuffer
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.jit.entry import entry_point_of
from dualpath.cute_kernels.jit.target import traced
from dualpath.specs.attention_metadata import L2_BYTES_IN_USE

# After a work tile of up to this many keys, the next is claimed while the operands load.
_SHORT_KEYS = 512
_LOOP_FIELDS = "tokens", "keys", "diagonal"


@dataclass(frozen=True)
class ForwardKernel:
    config: ForwardConfig

    @cute.jit
    def __call__(self, args: Arguments, serving: Serving, stream: CUstream) -> None:
        config = self.config
        SetupKernel(
            packing_of(config),
            SPLIT_M_TILES * MMA_ROWS,
            COUNTERS * SPLIT_M_TILES,
            paged=config.paged,
            dropout=config.features.dropout,
        ).launch(args, stream, serving)
        self.attention_forward_mma(args, serving).launch(
            grid=[args.blocks, 1, 1],
            block=[32 * config.warps, 1, 1],
            min_blocks_per_mp=config.blocks_per_sm,
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=traced().overlaps_launches,
        )

    @cute.kernel
    def attention_forward_mma(self, args: Arguments, serving: Serving) -> None:
        config, shared = self.config, cutlass.memory.SmemAllocator()
        index = cute.arch.thread_idx()[0] >> 5
        warp = self._warp(shared, args, serving, index)
        work_tiles = WorkTileBuffer.allocate(shared, WorkTile, _LOOP_FIELDS)
        scheduler = self._scheduler(args, serving)
        if cute.arch.thread_idx()[0] == 0:
            work_tiles.begin()
        ptx.griddepcontrol_wait()
        cute.arch.sync_threads()

        count = Int32(0)
        work = work_tiles.read(count)
        while work.tokens != 0:
            if work.keys > 0:
                warp.keys.start_load(work, Int32(0))
            warp.queries.load(args, work, warp.first_row)
            # The last warp is the likeliest to have no rows.
            if index == config.warps - 1:
                work_tiles.write_next(count, work.keys, _SHORT_KEYS, args, scheduler.describe)
            warp.mainloop(work)
            warp.finish(work_tiles.read(count))
            count += 1
            work = work_tiles.read(count)
        if index == 0:
            clear_padding(args, Metadata.of(args), config.out_dtype.itemsize)

    def _warp(self, shared: Any, args: Arguments, serving: Serving, index: Int32) -> Warp:
        config, first_m_tile = self.config, index * self.config.m_tiles
        keys, values = (
            KVTile.allocate(shared, config, args, serving.table, x) for x in (False, True)
        )
        score_mod = ScoreMod.create(args, config)
        m_tiles = [
            MTile.create(config, args, serving, first_m_tile + i, score_mod.keep_scale)
            for i in range(config.m_tiles)
        ]
        queries = QFragments.allocate(shared, config)
        return Warp(
            config, args, first_m_tile * MMA_ROWS, queries, keys, values, score_mod, tuple(m_tiles)
        )

    def _scheduler(self, args: Arguments, serving: Serving) -> TileScheduler:
        config = self.config
        return TileScheduler(
            args,
            packing_of(config),
            L2_BYTES_IN_USE // (config.dtype.itemsize * (config.head_dim + config.head_dim_v)),
            config.tile_keys,
            1,
            serving.scaling if config.fp8 else None,
            False,
            config.features,
        )


def entry_point(config: ForwardConfig) -> tuple[Any, ...]:
    return entry_point_of(ForwardKernel(config), Arguments, Serving)
