"""A block of the streaming GEMM. It waits for no other block, and only on plain barriers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import cutlass
from cutlass import Int32, Int64, cute

from dualpath.cute_kernels.common import mma, ptx
from dualpath.cute_kernels.common.integers import divide, divide_up
from dualpath.cute_kernels.grouped_gemm.sm80.config import THREADS, WARPS
from dualpath.cute_kernels.grouped_gemm.streaming.arguments import StreamArguments
from dualpath.cute_kernels.grouped_gemm.streaming.config import TOKENS, StreamConfig
from dualpath.cute_kernels.grouped_gemm.streaming.mainloop import Warp
from dualpath.cute_kernels.grouped_gemm.streaming.schedule import Groups, Run, Shares, TokenTile
from dualpath.cute_kernels.grouped_gemm.streaming.stages import Loop, Stages, TokenRow, token_rows
from dualpath.cute_kernels.grouped_gemm.streaming.sums import Sums
from dualpath.cute_kernels.grouped_gemm.streaming.weights import Place, Weights
from dualpath.cute_kernels.jit.target import traced


class Grouping(Protocol):
    """Says which rows each group has. All of a block's threads call each method together."""

    def count(self, warp_totals: cute.Tensor) -> tuple[Sequence[Int32], Sequence[Int32]]:
        """Returns `Groups.firsts` and `Groups.rows`."""

    def list_rows(self, tile: TokenTile, rows: cute.Tensor, warp_totals: cute.Tensor) -> None:
        """Writes the tile's rows to shared memory."""

    def token_of(self, row: Int32) -> Int32:
        """Returns the row of `args.tokens` that a row reads."""


def launch(kernel: Any, args: StreamArguments, stream: Any) -> None:
    kernel.launch(
        grid=[args.blocks, 1, 1],
        block=[THREADS, 1, 1],
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=traced().overlaps_launches,
    )


@dataclass(frozen=True)
class Block:
    weights: Weights
    stages: Int32
    record: Int32
    rows: cute.Tensor
    warp_totals: cute.Tensor

    @staticmethod
    def allocate(shared: Any, config: StreamConfig, args: StreamArguments) -> "Block":
        return Block(
            Weights(config, args),
            Int32(shared.allocate(config.pipeline_bytes, 128).toint()),
            Int32(shared.allocate(16, 16).toint()),
            shared.allocate_tensor(Int32, TOKENS),
            shared.allocate_tensor(Int32, WARPS),
        )

    @cute.jit
    def run(self, grouping: cutlass.Constexpr) -> None:
        """It waits for the previous kernel only when it needs tokens, or else at its end."""
        weights, tile_steps = self.weights, self.weights.tile_steps
        firsts, rows = grouping.count(self.warp_totals)
        groups = Groups.of(firsts, rows, self.warp_totals)
        share, span = Shares.of(groups.all_tiles, tile_steps, weights.args.blocks)
        start = cute.arch.block_idx()[0] * share
        end = cutlass.min(start + share, groups.all_tiles * span)
        while start < end:
            index = divide(start, span)
            first = start - index * span
            steps = cutlass.min(end - start, tile_steps - first)
            if steps > 0:
                self._run(
                    grouping, Run(Groups.locate(groups, index, self.record), first, steps, share)
                )
            start = (index + 1) * span
        ptx.griddepcontrol_wait()

    def prefetch_only_tile(self) -> None:
        """Starts on the weights before the rows are known, in case all are one tile of group 0."""
        weights, tile_steps = self.weights, self.weights.tile_steps
        share, _ = Shares.of(Int32(1), tile_steps, weights.args.blocks)
        start = cute.arch.block_idx()[0] * share
        weights.prefetch(Int32(0), start, cutlass.min(share, tile_steps - start))

    def _run(self, grouping: Grouping, run: Run) -> None:
        self.weights.prefetch(run.tile.group, run.start, run.steps)
        grouping.list_rows(run.tile, self.rows, self.warp_totals)
        cute.arch.sync_threads()
        ptx.griddepcontrol_wait()
        self._pick_loop(grouping, run)
        # Stages of zeros may still be loading, and must not overwrite the next run's.
        ptx.cp_async_wait_all()
        cute.arch.sync_threads()

    @cute.jit
    def _pick_loop(self, grouping: cutlass.Constexpr, run: Run) -> None:
        config = self.weights.config
        if cutlass.const_expr(not config.storage.decoded):  # noqa: SIM114
            self._pick_height(grouping, run, config.heights)
        elif self.weights.args.in_words == 0:
            self._pick_height(grouping, run, config.heights)
        else:
            self._stream(self._warp(grouping, run, Loop(TOKENS, in_words=True)))

    @cute.jit
    def _pick_height(
        self, grouping: cutlass.Constexpr, run: Run, heights: cutlass.Constexpr
    ) -> None:
        """Each height has its own loop, which needs no branch, and as many stages as then fit."""
        if cutlass.const_expr(len(heights) == 1):  # noqa: SIM114
            self._stream(self._warp(grouping, run, Loop(heights[0])))
        elif run.tile.rows <= heights[0]:
            self._stream(self._warp(grouping, run, Loop(heights[0])))
        else:
            self._pick_height(grouping, run, heights[1:])

    def _warp(self, grouping: Grouping, run: Run, loop: Loop) -> Warp:
        address, stride = self.weights.args.tokens
        sources = [
            TokenRow(
                address + Int64(grouping.token_of(self._row(run, i))) * stride, i < run.tile.rows
            )
            for i in token_rows(self.weights.config, loop.height)
        ]
        return Warp.create(Stages.create(self.weights, loop, self.stages, run, sources))

    def _row(self, run: Run, token: Int32) -> Int32:
        return self.rows[cutlass.min(token, run.tile.rows - 1)]

    @cute.jit
    def _stream(self, warp: cutlass.Constexpr) -> None:
        """The pipeline runs on from one feature tile to the next.

        Methods are called through their class, or the DSL would carry the object round the loop.
        """
        run, k_steps = warp.stages.run, self.weights.k_steps
        for index in cutlass.range(warp.stages.count - 1, unroll=1):
            Stages.start_load(warp.stages, index)
        Stages.settle(warp.stages, Int32(0))
        done, place = Int32(0), self.weights.place(run.start)
        while done < run.steps:
            steps = cutlass.min(k_steps - place.step, run.steps - done)
            mma.clear(warp.acc)
            for i in cutlass.range(steps, unroll=1):
                Warp.step(warp, done + i, place.step + i)
            self._store(warp, place, k_steps - place.step - steps)
            done += steps
            place = Place(place.feature + self.weights.config.features, Int32(0))

    def _store(self, warp: Warp, place: Place, steps_left: Int32) -> None:
        run, sums = warp.stages.run, Sums(self.weights.config, self.weights.args)
        lane, is_head = ptx.lane_idx_volatile(), place.step == 0
        feature = place.feature + warp.first_feature + (lane >> 2)
        for n_tile in range(warp.stages.height // 8):
            for column in range(2):
                token = 8 * n_tile + 2 * (lane & 3) + column
                row, values = self._row(run, token), warp.of_token(n_tile, column)
                sums.store(token < run.tile.rows, is_head, row, token, feature, values)
        token, tails = cute.arch.thread_idx()[0], divide_up(steps_left, run.share)
        sums.link(
            is_head & (token < run.tile.rows), self._row(run, token), token, place.feature, tails
        )
