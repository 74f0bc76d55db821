"""The producer warpgroup plans each run, and loads its weights and tokens.

A consumer warpgroup is as slow as its warp on the busiest scheduler. So the four producer warps,
one on each, divide every step's tokens.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, Int64, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.control import repeat, when
from dualpath.cute_kernels.common.panels import PANEL, chunk_offset
from dualpath.cute_kernels.grouped_gemm.common import decoding
from dualpath.cute_kernels.grouped_gemm.streaming import schedule
from dualpath.cute_kernels.grouped_gemm.streaming.schedule import Run
from dualpath.cute_kernels.grouped_gemm.streaming.sm90.block import (
    ATOM_BYTES,
    BOX,
    HALF,
    PRODUCER_WARPS,
    Block,
)
from dualpath.cute_kernels.grouped_gemm.streaming.team import Grouping, TokenTile
from dualpath.cute_kernels.grouped_gemm.streaming.weights import Place

_RUNS, _STEPS = range(2)
_EVICT_NORMAL, _EVICT_FIRST = 0x1000 << 48, 0x12F0 << 48  # These are L2's cache policies.
_APART = 8 * PRODUCER_WARPS  # A warp has eight tokens in each this many.


def run(block: Block, grouping: Grouping, warp: Int32) -> None:
    passed = cute.make_rmem_tensor(2, Int32)
    passed.fill(0)

    def load(run: Run) -> None:
        rows = block.rows(passed[_RUNS])
        block.send(passed[_RUNS], run)
        cute.arch.fence_view_async_shared()  # TMA overwrites what the grouping has used.
        grouping.list_rows(block.team, run.tile, rows)
        block.team.sync()
        loader = _Loader.create(block, grouping, warp, run, rows)
        schedule.wait_for_tokens()
        _Loader.stream(loader, passed[_STEPS])
        passed[_RUNS] += 1
        passed[_STEPS] += run.steps

    schedule.for_each_run(block.team, grouping, block.weights, load)
    block.send(passed[_RUNS], Run(TokenTile(*[Int32(0)] * 3), *[Int32(0)] * 3))
    schedule.wait_for_tokens()


@dataclass(frozen=True)
class _Loader:
    block: Block
    warp: Int32
    run: Run
    token: Int32  # This lane copies it, if the tile has it.
    source: Int64
    copies: Int32  # The warp copies this many tokens.

    @staticmethod
    def create(block: Block, grouping: Grouping, warp: Int32, run: Run, rows: Int32) -> "_Loader":
        lane, (address, stride) = cute.arch.lane_idx(), block.weights.args.tokens
        token = 8 * warp + (lane & 7) + _APART * (lane >> 3)
        (row,) = ptx.load_shared(rows + 4 * cutlass.min(token, run.tile.rows - 1), 4)
        source = address + Int64(grouping.token_of(row)) * stride
        copies = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(token < run.tile.rows)))
        return _Loader(block, warp, run, token, source, copies)

    @cute.jit
    def stream(self, first: Int32) -> None:
        """A step is finished after the next has been started, so its tokens have time to land."""
        end = first + self.run.steps
        place, earlier = self.block.weights.place(self.run.start), Int32(0)
        for count in cutlass.range(first, end + 1, unroll=1):
            if count < end:
                _Loader._start(self, place, count)
            if count > first:
                _Loader._finish(self, earlier, count - 1)
            place, earlier = self.block.weights.after(place), place.step

    def _start(self, place: Place, count: Int32) -> None:
        """TMA copies the tokens too, since L1 is too small here to have many loads in flight."""
        block, config, pipeline = self.block, self.block.config, self.block.pipeline
        stage, column = pipeline.stage(count), place.step * config.tile_k
        size = 2 * cutlass.min(block.weights.args.columns - column, config.tile_k)

        def load_weights() -> None:
            pipeline.producer_expect_tx(count, BOX.bytes)
            corner = place.step * BOX.row_bytes, place.feature, self.run.tile.group
            target, barrier = block.codes.address(stage), pipeline.full_barrier(count)
            BOX.load(block.boxes, corner, target, barrier, cache_policy=_policy_of_weights(block))

        def load_token() -> None:
            target = block.tokens.address(stage) + self.token * config.token_row_bytes
            barrier = Int32(block.copies.full_barrier(count).toint())
            ptx.cp_async_bulk_load(target, self.source + Int64(2 * column), size, barrier)

        pipeline.producer_acquire(count)
        when(self.warp == PRODUCER_WARPS - 1, load_weights)
        block.copies.producer_expect_tx(count, self.copies * size)
        when(self.token < self.run.tile.rows, load_token)
        cute.arch.sync_warp()

    def _finish(self, step: Int32, count: Int32) -> None:
        block, (*lower, tallest) = self.block, self.block.config.heights
        height = Int32(tallest)  # The MMAs read this many tokens.
        for each in reversed(lower):
            height = ptx.select(self.run.tile.rows <= each, Int32(each), height)
        block.copies.consumer_wait(count)
        repeat(8 * self.warp, height, _APART, lambda first: self._reorder(first, step, count))
        cute.arch.fence_view_async_shared()
        block.pipeline.producer_commit(count)

    def _reorder(self, first: Int32, step: Int32, count: Int32) -> None:
        """Rearranges eight tokens in place, as decoding does the weights.

        A lane reads the values that one word of weights meets in each thread of a quad. Each chunk
        that it writes has one pair for each of those threads.
        """
        block, config, lane = self.block, self.block.config, ptx.lane_idx_volatile()
        word, lower, halves = lane & 3, lane >> 3 | lane & 4, range(0, config.tile_k, HALF)
        eight = block.tokens.address(block.pipeline.stage(count)) + first * config.token_row_bytes
        left = block.weights.args.columns - step * config.tile_k - 8 * word
        left = ptx.select(first + lower < self.run.tile.rows, left, 0)
        own = eight + lower * config.token_row_bytes + 16 * word
        starts = [range(half, half + HALF, HALF // 4) for half in halves]
        vectors = [
            [ptx.load_shared_if(at < left, own + 2 * at, 16) for at in each] for each in starts
        ]
        cute.arch.sync_warp()
        for half, each in zip(halves, vectors, strict=True):
            pairs = [decoding.reorder(words, config.storage.weights) for words in each]
            for i in range(4):
                atom = eight + (half // PANEL + i // 2) * ATOM_BYTES
                target = atom + chunk_offset(lower, 4 * (i % 2) + word)
                ptx.store_shared(target, [of_thread[i] for of_thread in pairs])


def _policy_of_weights(block: Block) -> Int64:
    """They are read once, and would push the partial sums out of L2.

    But where rows don't start on a line of L2, the next step needs the rest of each line.
    """
    address, row_stride, _ = block.weights.args.weights
    on_lines = (address | row_stride) & BOX.row_bytes - 1 == 0
    return ptx.select(on_lines, Int64(_EVICT_FIRST), Int64(_EVICT_NORMAL))
