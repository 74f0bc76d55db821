"""Attention for few queries a sequence: one kernel for the KV splits, and one that merges them.

Where the GPU allows it, each starts while the one before it runs.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Int32, cute

from dualpath.cute_kernels.attention.common.arguments import Arguments, Serving
from dualpath.cute_kernels.attention.common.pages import prefetch_table
from dualpath.cute_kernels.attention.common.scheduler import TileScheduler, WorkTile
from dualpath.cute_kernels.attention.decode import merge, schedule
from dualpath.cute_kernels.attention.decode.block import Block
from dualpath.cute_kernels.attention.decode.config import DecodeConfig
from dualpath.cute_kernels.attention.decode.schedule import Grids, Span
from dualpath.cute_kernels.attention.sm80.tiles import packing_of
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.jit.entry import entry_point_of
from dualpath.cute_kernels.jit.target import traced


@dataclass(frozen=True)
class DecodeKernel:
    config: DecodeConfig

    @cute.jit
    def __call__(self, args: Arguments, serving: Serving, grids: Grids, stream: CUstream) -> None:
        merging = merge.Merge(self.config)
        if args.problem.batch > schedule.SMALL_BATCH:
            schedule.attention_decode_setup(self.config, args, grids).launch(
                grid=[1, 1, 1],
                block=[schedule.SETUP_THREADS, 1, 1],
                stream=stream,
                use_pdl=traced().overlaps_launches,
            )
        self.attention_decode(args, serving, grids).launch(
            grid=[grids.blocks, 1, 1],
            block=[32 * self.config.warps, 1, 1],
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=traced().overlaps_launches,
        )
        merging.attention_decode_merge(args, grids).launch(
            grid=[merging.blocks(args, grids), 1, 1],
            block=[32 * merge.WARPS, 1, 1],
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=traced().overlaps_launches,
        )

    @cute.kernel
    def attention_decode(self, args: Arguments, serving: Serving, grids: Grids) -> None:
        block = Block.allocate(self.config, args, serving)
        ptx.griddepcontrol_wait()
        ptx.griddepcontrol_launch_dependents()
        if cutlass.const_expr(self.config.paged):  # noqa: SIM102
            if block.index == 0:
                line = cute.arch.block_idx()[0] * 32 + cute.arch.lane_idx()
                prefetch_table(serving.table, args.problem.batch, line)
        split, more = Int32(cute.arch.block_idx()[0]), Boolean(True)
        while more:
            span, splits = schedule.span_of_split(self.config, args, grids, split)
            if split < splits:
                block.run(self._work_tile(args, serving, span, split))
            split += cute.arch.grid_dim()[0]
            more = split < splits
            if more:
                cute.arch.sync_threads()

    def _work_tile(self, args: Arguments, serving: Serving, span: Span, split: Int32) -> WorkTile:
        config, heads = self.config, self.config.wide_heads
        scheduler = TileScheduler(
            args,
            packing_of(config),
            keys_in_cache=0,
            tile_keys=config.tile_keys,
            key_alignment=1,
            descales=serving.scaling if config.kv_dtype != config.dtype else None,
            microscaled=False,
            features=config.features,
            has_q_descale=False,
        )
        packs, index = divide(args.problem.heads_q, heads), split - span.first_split
        work_tile = divide(index, span.splits)
        tile = divide(work_tile, packs)
        token, head = tile * (config.tile_rows // heads), (work_tile - tile * packs) * heads
        whole = scheduler.work_tile(span.sequence, span, heads, token, head)
        return scheduler.share(whole, index - work_tile * span.splits)._replace(split=split)


def entry_point(config: DecodeConfig) -> tuple[Any, ...]:
    return entry_point_of(DecodeKernel(config), Arguments, Serving, Grids)
