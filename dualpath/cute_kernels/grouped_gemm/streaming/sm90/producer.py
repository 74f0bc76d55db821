"""The producers plan each run. Then one warp loads weights, and one each stage's tokens."""

import functools
from typing import Any

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.control import either, repeat
from dualpath.cute_kernels.common.panels import PANEL, ROW_BYTES, chunk_offset
from dualpath.cute_kernels.grouped_gemm.common import decoding
from dualpath.cute_kernels.grouped_gemm.streaming import schedule
from dualpath.cute_kernels.grouped_gemm.streaming.config import TOKENS
from dualpath.cute_kernels.grouped_gemm.streaming.schedule import Run
from dualpath.cute_kernels.grouped_gemm.streaming.sm90.block import (
    BOX,
    HALF,
    STAGES,
    TOKEN_PANEL_BYTES,
    Block,
)
from dualpath.cute_kernels.grouped_gemm.streaming.team import Grouping, TokenTile

_RUNS, _STEPS = range(2)


def run(block: Block, grouping: Grouping, warp: Int32) -> None:
    passed = cute.make_rmem_tensor(2, Int32)
    passed.fill(0)

    def load(run: Run) -> None:
        rows, first = block.rows(passed[_RUNS]), passed[_STEPS]
        block.send(passed[_RUNS], run)
        grouping.list_rows(block.team, run.tile, rows)
        block.team.sync()
        sources = _sources(grouping, run, rows)
        schedule.wait_for_tokens()
        either(
            warp == STAGES,
            lambda: repeat(0, run.steps, 1, lambda i: _load_weights(block, run, i, first + i)),
            lambda: repeat(
                Int32(Uint32(warp + (STAGES - 1) * first) % STAGES),
                run.steps,
                STAGES,
                lambda i: _load_tokens(block, run, sources, i, first + i),
            ),
        )
        passed[_RUNS] += 1
        passed[_STEPS] += run.steps

    schedule.for_each_run(block.team, grouping, block.weights, load)
    block.send(passed[_RUNS], Run(TokenTile(*[Int32(0)] * 3), *[Int32(0)] * 3))
    schedule.wait_for_tokens()


def _load_weights(block: Block, run: Run, index: Int32, count: Int32) -> None:
    pipeline, place = block.pipeline, block.weights.place(run.start + index)
    pipeline.producer_acquire(count)
    pipeline.producer_expect_tx(count, BOX.bytes)
    corner = place.step * BOX.row_bytes, place.feature, run.tile.group
    target = block.codes.address(pipeline.stage(count))
    BOX.load(block.boxes, corner, target, pipeline.full_barrier(count))


def _sources(grouping: Grouping, run: Run, rows: Int32) -> list[Int32]:
    """Returns the rows of `args.tokens` for this lane's tokens of the tile, or -1."""
    found = []
    for token in (first + cute.arch.lane_idx() for first in range(0, TOKENS, 32)):
        (row,) = ptx.load_shared(rows + 4 * cutlass.min(token, run.tile.rows - 1), 4)
        found.append(ptx.select(token < run.tile.rows, grouping.token_of(row), -1))
    return found


def _load_tokens(block: Block, run: Run, sources: list[Int32], index: Int32, count: Int32) -> None:
    """Copies a step of each token, and then rearranges it in place as decoding does the weights.

    L1 tracks few requests at a time, so each copy takes whole lines.
    """
    config, args, lane = block.config, block.weights.args, ptx.lane_idx_volatile()
    stage = block.tokens.address(block.pipeline.stage(count))
    column = block.weights.place(run.start + index).step * config.tile_k + 8 * lane
    start, stride = args.tokens.address + Int64(2 * column), Int32(args.tokens.stride)
    least = ptx.select(column < args.columns, Int32(0), 2**31 - 1)

    def chunk(token: Int32, lower: Any, half: Any, word: Int32, slot: Any) -> Int32:
        """The values that one word of weights meets in the threads of a quad fill four slots."""
        panel = stage + (half * (HALF // PANEL) + (word >> 1)) * TOKEN_PANEL_BYTES
        return panel + token * ROW_BYTES + chunk_offset(lower, 4 * (word & 1) + slot)

    def copy(token: Int32) -> None:
        own, word = ptx.select(token < 32, *sources), lane & 3
        for lower in range(8):
            source = cute.arch.shuffle_sync(own, (token & 31) + lower)
            target = chunk(token, lower, lane >> 4, word, lane >> 2 & 3 ^ word & 2)
            address = ptx.asm(Int64, "mad.wide.s32 $0, $1, $2, $3;", source, stride, start)
            ptx.cp_async_if(source >= least, target, address)

    def reorder(token: Int32) -> None:
        word, lower = lane & 1 | lane >> 4 << 1, lane >> 1 & 7
        for half in range(config.tile_k // HALF):
            place = functools.partial(chunk, token, lower, half, word)
            vectors = [ptx.load_shared(place(thread ^ word & 2), 16) for thread in range(4)]
            pairs = [decoding.reorder(words, config.storage.weights) for words in vectors]
            for i in range(4):
                ptx.store_shared(place(i), [own[i] for own in pairs])

    block.pipeline.producer_acquire(count)
    repeat(0, _height(block, run.tile.rows), 8, copy)
    ptx.cp_async_wait_all()
    cute.arch.sync_warp()
    repeat(0, run.tile.rows, 8, reorder)
    cute.arch.fence_view_async_shared()
    block.pipeline.producer_commit(count)


def _height(block: Block, rows: Int32) -> Int32:
    """Returns the tokens that the MMAs read."""
    *lower, tallest = block.config.heights
    height = Int32(tallest)
    for each in reversed(lower):
        height = ptx.select(rows <= each, Int32(each), height)
    return height
