"""The producers plan each run. Then one warp loads weights, and one each stage's tokens."""

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.control import either, repeat
from dualpath.cute_kernels.common.panels import PANEL, chunk_offset
from dualpath.cute_kernels.grouped_gemm.common import decoding
from dualpath.cute_kernels.grouped_gemm.streaming import schedule
from dualpath.cute_kernels.grouped_gemm.streaming.schedule import Run
from dualpath.cute_kernels.grouped_gemm.streaming.sm90.block import (
    ATOM_BYTES,
    BOX,
    HALF,
    STAGES,
    Block,
)
from dualpath.cute_kernels.grouped_gemm.streaming.team import Grouping, TokenTile

_RUNS, _STEPS = range(2)
_BULK_COPY = (
    "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];"
)


def run(block: Block, grouping: Grouping, warp: Int32) -> None:
    passed = cute.make_rmem_tensor(2, Int32)
    passed.fill(0)

    def load(run: Run) -> None:
        rows, first = block.rows(passed[_RUNS]), passed[_STEPS]
        block.send(passed[_RUNS], run)
        cute.arch.fence_view_async_shared()  # TMA overwrites what the grouping has used.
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


def _copy_tokens(
    block: Block, grouping: Grouping, run: Run, rows: Int32, column: Int32, count: Int32
) -> None:
    """TMA copies them, since L1 is too small here to have many loads in flight."""
    config, args, barrier = block.config, block.weights.args, block.copies.full_barrier(count)
    size = 2 * cutlass.min(args.columns - column, config.tile_k)
    stage = block.tokens.address(block.pipeline.stage(count))

    def copy(token: Int32) -> None:
        source = grouping.token_of(ptx.load_shared(rows + 4 * token, 4)[0])
        address = args.tokens.address + Int64(source) * args.tokens.stride + Int64(2 * column)
        target = stage + token * config.token_row_bytes
        ptx.asm_with_effect(_BULK_COPY, target, address, size, Int32(barrier.toint()))

    block.copies.producer_expect_tx(count, run.tile.rows * size)
    repeat(cute.arch.lane_idx(), run.tile.rows, 32, copy)
    cute.arch.sync_warp()


def _load_tokens(
    block: Block, grouping: Grouping, run: Run, rows: Int32, index: Int32, count: Int32
) -> None:
    """Copies a step of each token, and then rearranges it in place as decoding does the weights.

    A lane reads the values that one word of weights meets in each thread of a quad. Each chunk that
    it writes has one pair for each of those threads.
    """
    config, lane = block.config, ptx.lane_idx_volatile()
    column = block.weights.place(run.start + index).step * config.tile_k
    stage = block.tokens.address(block.pipeline.stage(count))
    word, lower = lane & 3, lane >> 3 | lane & 4

    def reorder(first: Int32) -> None:
        eight, halves = stage + first * config.token_row_bytes, range(0, config.tile_k, HALF)
        left = block.weights.args.columns - column - 8 * word
        left = ptx.select(first + lower < run.tile.rows, left, 0)
        own = eight + lower * config.token_row_bytes + 16 * word
        starts = [range(half, half + HALF, HALF // 4) for half in halves]
        vectors = [[_read_if(at < left, own + 2 * at) for at in each] for each in starts]
        cute.arch.sync_warp()
        for half, each in zip(halves, vectors, strict=True):
            pairs = [decoding.reorder(words, config.storage.weights) for words in each]
            for i in range(4):
                atom = eight + (half // PANEL + i // 2) * ATOM_BYTES
                target = atom + chunk_offset(lower, 4 * (i % 2) + word)
                ptx.store_shared(target, [of_thread[i] for of_thread in pairs])

    block.pipeline.producer_acquire(count)
    _copy_tokens(block, grouping, run, rows, column, count)
    block.copies.consumer_wait(count)
    repeat(0, _height(block, run.tile.rows), 8, reorder)
    cute.arch.fence_view_async_shared()
    block.pipeline.producer_commit(count)


def _read_if(condition: Boolean, address: Int32) -> list[Int32]:
    """Reads 16 bytes of shared memory, or returns zeros."""
    zeros = " ".join(f"mov.b32 ${i}, 0;" for i in range(4))
    load = "setp.ne.b32 p, $4, 0; @p ld.shared.v4.b32 {$0, $1, $2, $3}, [$5];"
    return ptx.asm_load(4, f"{zeros} {{ .reg .pred p; {load} }}", Int32(condition), address)


def _height(block: Block, rows: Int32) -> Int32:
    """Returns the tokens that the MMAs read."""
    *lower, tallest = block.config.heights
    height = Int32(tallest)
    for each in reversed(lower):
        height = ptx.select(rows <= each, Int32(each), height)
    return height
