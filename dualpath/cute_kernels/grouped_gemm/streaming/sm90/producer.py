"""The producers plan each run. Then one warp loads weights, and one each stage's tokens."""

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.control import either, repeat
from dualpath.cute_kernels.common.panels import PANEL, chunk_offset
from dualpath.cute_kernels.grouped_gemm.common import decoding
from dualpath.cute_kernels.grouped_gemm.streaming import schedule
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
        schedule.wait_for_tokens()
        either(
            warp == STAGES,
            lambda: repeat(0, run.steps, 1, lambda i: _load_weights(block, run, i, first + i)),
            lambda: repeat(
                Int32(Uint32(warp + (STAGES - 1) * first) % STAGES),
                run.steps,
                STAGES,
                lambda i: _load_tokens(block, grouping, run, rows, i, first + i),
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


def _load_tokens(
    block: Block, grouping: Grouping, run: Run, rows: Int32, index: Int32, count: Int32
) -> None:
    """A lane copies the values that one word of weights meets in each thread of a quad.

    It then pairs them as decoding does, and leaves one pair of each thread in each of its chunks.
    """
    config, args, lane = block.config, block.weights.args, cute.arch.lane_idx()
    word, lower = lane & 1 | lane >> 4 << 1, lane >> 1 & 7
    first_column = block.weights.place(run.start + index).step * config.tile_k + 8 * word
    halves = range(0, config.tile_k, HALF)
    height = _height(block, run.tile.rows)

    def chunks(token: Int32, half: int) -> list[Int32]:
        stage = block.tokens.address(block.pipeline.stage(count))
        panel = stage + (half // PANEL + (word >> 1)) * TOKEN_PANEL_BYTES
        return [panel + chunk_offset(token + lower, 4 * (word & 1) + i) for i in range(4)]

    def copy(token: Int32) -> None:
        own = cutlass.min(token + lower, run.tile.rows - 1)
        source = grouping.token_of(ptx.load_shared(rows + 4 * own, 4)[0])
        address = args.tokens.address + Int64(source) * args.tokens.stride + Int64(2 * first_column)
        left = ptx.select(token + lower < run.tile.rows, args.columns - first_column, 0)
        for half in halves:
            for thread, target in enumerate(chunks(token, half)):
                column = half + thread * HALF // 4
                ptx.cp_async_if(column < left, target, address + 2 * column)

    def reorder(token: Int32) -> None:
        for addresses in (chunks(token, half) for half in halves):
            vectors = [ptx.load_shared(address, 16) for address in addresses]
            pairs = [decoding.reorder(words, config.storage.weights) for words in vectors]
            for i, address in enumerate(addresses):
                ptx.store_shared(address, [own[i] for own in pairs])

    block.pipeline.producer_acquire(count)
    repeat(0, height, 8, copy)
    ptx.cp_async_wait_all()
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
