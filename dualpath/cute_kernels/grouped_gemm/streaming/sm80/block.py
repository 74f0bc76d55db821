"""A block of the streaming GEMM. It waits for no other block, and only on plain barriers."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from dualpath.cute_kernels.common import mma, ptx
from dualpath.cute_kernels.common.control import when
from dualpath.cute_kernels.common.integers import divide_up
from dualpath.cute_kernels.grouped_gemm.sm80.config import THREADS
from dualpath.cute_kernels.grouped_gemm.streaming import schedule
from dualpath.cute_kernels.grouped_gemm.streaming.arguments import StreamArguments
from dualpath.cute_kernels.grouped_gemm.streaming.config import TOKENS, StreamConfig
from dualpath.cute_kernels.grouped_gemm.streaming.schedule import Run
from dualpath.cute_kernels.grouped_gemm.streaming.sm80.mainloop import Warp
from dualpath.cute_kernels.grouped_gemm.streaming.sm80.stages import (
    Loop,
    Stages,
    TokenRow,
    token_rows,
)
from dualpath.cute_kernels.grouped_gemm.streaming.sums import Sums
from dualpath.cute_kernels.grouped_gemm.streaming.team import Grouping, Team
from dualpath.cute_kernels.grouped_gemm.streaming.weights import Place, Weights


@dataclass(frozen=True)
class Block:
    weights: Weights
    stages: Int32
    rows: Int32
    team: Team

    @staticmethod
    def shape() -> dict[str, Any]:
        return {"block": [THREADS, 1, 1]}

    @staticmethod
    def describe(args: StreamArguments) -> tuple[()]:
        return ()

    @staticmethod
    def allocate(shared: Any, config: StreamConfig, args: StreamArguments, _: Any) -> "Block":
        return Block(
            Weights(config, args),
            Int32(shared.allocate(config.pipeline_bytes, 128).toint()),
            Int32(shared.allocate(4 * TOKENS, 16).toint()),
            Team.allocate(shared, THREADS),
        )

    @property
    def spare(self) -> Int32:
        return self.stages

    def run(self, grouping: Grouping, is_only_tile: Boolean) -> None:
        when(is_only_tile, lambda: self._prefetch(schedule.run_of_only_tile(self.weights)))
        schedule.for_each_run(self.team, grouping, self.weights, lambda x: self._run(grouping, x))
        schedule.wait_for_tokens()

    def _prefetch(self, run: Run) -> None:
        self.weights.prefetch(run.tile.group, run.start, run.steps, cute.arch.thread_idx()[0])

    def _run(self, grouping: Grouping, run: Run) -> None:
        self._prefetch(run)
        grouping.list_rows(self.team, run.tile, self.rows)
        self.team.sync()
        schedule.wait_for_tokens()
        self._pick_loop(grouping, run)
        # Stages of zeros may still be loading, and must not overwrite the next run's.
        ptx.cp_async_wait_all()
        self.team.sync()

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
        return ptx.load_shared(self.rows + 4 * cutlass.min(token, run.tile.rows - 1), 4)[0]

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
                row, values = self._row(run, token), [[x] for x in warp.of_token(n_tile, column)]
                sums.store(token < run.tile.rows, is_head, row, token, feature, values)
        token, tails = cute.arch.thread_idx()[0], divide_up(steps_left, run.share)
        sums.link(
            is_head & (token < run.tile.rows), self._row(run, token), token, place.feature, tails
        )
