"""A consumer warpgroup, which runs 64 keys against a stream of query tiles.

Scores are transposed: rows are keys and columns are queries. dQ needs every warpgroup's dS. It is
computed one step late, when the others' dS has long arrived, so they drift apart and one's softmax
overlaps another's MMAs.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from dualpath.cute_kernels.attention.common import mask
from dualpath.cute_kernels.attention.common.backward.epilogue import store_key_gradients
from dualpath.cute_kernels.attention.common.backward.scheduler import Step, WorkTile
from dualpath.cute_kernels.attention.common.score_mod import ScoreMod
from dualpath.cute_kernels.attention.common.score_tile import TransposedScoreTile
from dualpath.cute_kernels.attention.common.tma import Tiles
from dualpath.cute_kernels.attention.sm90.backward.block import STAGE_IN_FP32, Block
from dualpath.cute_kernels.attention.sm90.backward.config import (
    STATISTICS,
    TILE_ROWS,
    WARPGROUP_KEYS,
)
from dualpath.cute_kernels.attention.sm90.backward.staging import StagedPanel
from dualpath.cute_kernels.common import ptx, wgmma
from dualpath.cute_kernels.common.control import either, when
from dualpath.cute_kernels.common.panels import PANEL

_SQUARE = 64 * PANEL  # An operand is picked by the 64 x 64 square at which it starts.
_EARLY_DELTAS = 48  # With those of all rows, ptxas spills.
_TWO_ONES = 0x3F803F80


class KeyGradient(NamedTuple):
    """The GEMM for dK or dV: `acc += A @ rows`, where A is dS or P in registers."""

    mma: cute.TiledMma
    rows: cute.Tensor
    acc: cute.Tensor

    @staticmethod
    def over(tiles: Tiles, columns: int) -> "KeyGradient":
        # The DSL tiles only whole panels. A narrower MMA takes the same descriptors.
        whole, mma = (
            wgmma.tiled_mma(tiles.box.dtype, width, "registers", "columns")
            for width in (PANEL * tiles.panels, columns)
        )
        rows = wgmma.fragment_b(whole, _squares(tiles, TILE_ROWS, tiles.panels, transposed=True))
        return KeyGradient(mma, rows, wgmma.accumulator(mma))


def _squares(tiles: Tiles, rows: int, panels: int, transposed: bool = False) -> cute.Tensor:
    choices = (tiles.count * tiles.panels * tiles.box.elements // _SQUARE, _SQUARE)
    return wgmma.matrices(tiles.base, rows, (panels, tiles.box.elements), choices, transposed)


def _cap_at_one(operand: cute.Tensor) -> None:
    """Where only the rounded P is used, one instruction caps two BF16 values."""
    words = cute.recast_tensor(operand, Int32)
    for i in range(cute.size(words)):
        words[i] = ptx.asm(Int32, "min.NaN.bf16x2 $0, $1, $2;", words[i], Int32(_TWO_ONES))


def _widened(operand: cute.Tensor) -> list[Float32]:
    words = cute.recast_tensor(operand, Int32)
    pairs = (ptx.unpack_pair(words[i], operand.element_type) for i in range(cute.size(words)))
    return [value for pair in pairs for value in pair]


@dataclass(frozen=True)
class Consumer:
    block: Block
    warp: Int32  # The index among the consumer warps.
    first_key: Int32  # The warp's first key within the work tile.
    dk: KeyGradient | None
    dv: KeyGradient | None
    score_mod: ScoreMod

    @staticmethod
    def create(block: Block, warp: Int32, with_dk: bool, with_dv: bool) -> "Consumer":
        first_key = 16 * (warp & 3 if block.config.wide else warp)
        dk = KeyGradient.over(block.q, block.config.columns) if with_dk else None
        dv = KeyGradient.over(block.dout, block.config.columns_v) if with_dv else None
        score_mod = ScoreMod.create(block.args.forward, block.config)
        if block.config.tight or block.config.loads_early:
            # ptxas would otherwise load the scale again in every step.
            score_mod = replace(
                score_mod, scale_log2=cute.arch.shuffle_sync(score_mod.scale_log2, 0)
            )
        return Consumer(block, warp, first_key, dk, dv, score_mod)

    @cute.jit
    def run(self) -> None:
        block = self.block
        # These are the pipeline counts of work tiles, KV tiles and steps.
        work_count, kv_count, count = Int32(0), Int32(0), Int32(0)
        work = block.work_tiles.receive(work_count)
        while work.keys > 0:
            self._clear()
            if work.steps > 0:
                block.kv_pipeline.consumer_wait(kv_count)
                self._run_steps(work, kv_count, count)
                block.kv_pipeline.consumer_release(kv_count)
                kv_count += 1
                count += work.steps
            reread, (dk, dv) = block.work_tiles.read(work_count), self._accumulators()
            store_key_gradients(block.config, block.args, reread, self.first_key, dk, dv)
            block.work_tiles.release(work_count)
            work_count += 1
            work = block.work_tiles.receive(work_count)

    @cute.jit
    def _run_steps(self, work: WorkTile, kv_count: Int32, first: Int32) -> None:
        step, end = Step(work.last_tile, Int32(0)), first + work.steps
        for count in cutlass.range(first, end, unroll=1):
            if cutlass.const_expr(self.dv is None):
                self._step(work, step, kv_count, count, with_dq=False)
            elif (count > first) & self._owns_dq(count - 1):
                self._step(work, step, kv_count, count, with_dq=True)
            else:
                self._step(work, step, kv_count, count, with_dq=False)
            step = self.block.scheduler.following(step)
        if cutlass.const_expr(self.dv is not None):  # noqa: SIM102 - only one test is constant
            if self._owns_dq(end - 1):
                self._write_extra_dq(work, kv_count, end - 1)
                self._finish_dq(
                    self._start_dq(kv_count, end - 1), work, kv_count, end - 1, pending=0
                )

    def _step(
        self, work: WorkTile, step: Step, kv_count: Int32, count: Int32, with_dq: bool
    ) -> None:
        """Issues S, dP, dV, the previous step's dQ, and dK, in that order.

        The argument of each `wait_group` is the number of GEMMs that may still be running. A load
        from shared memory waits for the GEMMs that were issued before it, so it best goes first.
        """
        block, dk, dv, score_mod = self.block, self.dk, self.dv, self.score_mod
        block.q_pipeline.consumer_wait(count)
        config, q_stage = block.config, block.q_pipeline.stage(count)
        lses = self._statistic(count, 0, TILE_ROWS) if config.loads_early else None
        scores = self._issue_scores(block.k, block.q, kv_count, q_stage, config.columns)
        if not config.tight:
            dp = self._issue_dp(kv_count, count)
        tile = block.scheduler.score_tile(work, step, self.first_key)
        warpgroup.wait_group(1 if dk and not config.tight else 0)
        probs = self._softmax(scores, tile, count, lses)
        late = TILE_ROWS + (_EARLY_DELTAS if config.loads_early and dk else 0)
        deltas = self._statistic(count, TILE_ROWS, late)
        if config.tight:
            if with_dq:
                self._write_extra_dq(work, kv_count, count - 1)
            dp = self._issue_dp(kv_count, count)
        if dv:
            self._issue_gradient(dv, probs, block.dout, block.dout_pipeline.stage(count))
        if dk:
            # While dV runs, reading P would take a second copy of its registers.
            warpgroup.wait_group(1 if dv and not config.tight else 0)
            if config.tight:
                scores = _widened(probs)
            score_mod.gradient(scores, dp, deltas + self._statistic(count, late, STATISTICS))
            ds = self._share_ds(dp, count)
        if with_dq:
            dq = self._start_dq(kv_count, count - 1)
        if dk:
            self._issue_gradient(dk, ds, block.q, q_stage)
            cute.arch.fence_view_async_shared()
            block.ds_pipeline.producer_commit(count)
        else:
            cute.arch.sync_warp()
            block.q_pipeline.consumer_release(count)
        warpgroup.wait_group(int(with_dq) + (1 if dk else 0))
        block.dout_pipeline.consumer_release(count)
        if with_dq:
            self._finish_dq(dq, work, kv_count, count - 1, pending=1 if dk else 0)
        if dk:
            warpgroup.wait_group(0)
            block.q_pipeline.consumer_release(count)

    def _issue_dp(self, kv_count: Int32, count: Int32) -> cute.Tensor | None:
        block, stage = self.block, self.block.dout_pipeline.stage(count)
        block.dout_pipeline.consumer_wait(count)
        if not self.dk:
            return None
        return self._issue_scores(block.v, block.dout, kv_count, stage, block.config.columns_v)

    def _issue_scores(
        self, keys: Tiles, rows: Tiles, kv_count: Int32, stage: Int32, columns: int
    ) -> cute.Tensor:
        """Issues S from K and Q, or dP from V and dO."""
        mma = wgmma.tiled_mma(keys.box.dtype, TILE_ROWS)
        a = wgmma.fragment_a(mma, _squares(keys, WARPGROUP_KEYS, keys.panels))
        b = wgmma.fragment_b(mma, _squares(rows, TILE_ROWS, rows.panels))
        square = self._key_square(keys, kv_count, 0) + (self.first_key >> 6)
        a, b = a[None, None, None, square], b[None, None, None, stage * rows.panels]
        result = wgmma.accumulator(mma)
        wgmma.gemm(mma, result, a, b, columns, accumulate=False)
        return result

    def _key_square(self, tiles: Tiles, kv_count: Int32, panel: Int32) -> Int32:
        panels_before = self.block.kv_pipeline.stage(kv_count) * tiles.panels + panel
        return panels_before * (tiles.box.elements // _SQUARE)

    def _issue_gradient(self, into: KeyGradient, a: cute.Tensor, rows: Tiles, stage: Int32) -> None:
        b = into.rows[None, None, None, stage * rows.panels]
        wgmma.gemm(into.mma, into.acc, a, b, TILE_ROWS, accumulate=True)

    def _converted(self, values: cute.Tensor) -> cute.Tensor:
        dtype = self.block.q.box.dtype
        shape = wgmma.tiled_mma(dtype, PANEL, "registers").partition_shape_A((64, TILE_ROWS))
        operand = cute.make_rmem_tensor(shape, dtype)
        wgmma.acc_to_operand(values, operand)
        return operand

    def _statistic(self, count: Int32, first: int, end: int) -> list[Float32]:
        """Returns the LSE or the delta of each of this thread's scores, from those statistics."""
        own = Int32(self.block.tile_statistics(count).toint()) + 16 * (cute.arch.lane_idx() % 4)
        starts = range(first, end, 16)
        values = [x for start in starts for x in ptx.load_shared_floats(own + 4 * start, 4)]
        return [values[i // 4 * 2 + i % 2] for i in range(2 * len(values))]

    def _softmax(
        self,
        scores: cute.Tensor,
        tile: TransposedScoreTile,
        count: Int32,
        lses: list[Float32] | None,
    ) -> cute.Tensor:
        """Returns P as an A operand, and leaves `scores` ready for `score_mod.gradient`."""
        args, score_mod = self.block.args.forward, self.score_mod
        score_mod.apply(scores, tile)
        when(mask.is_needed(args, tile), lambda: mask.apply(args, scores, tile))
        lses, tight = lses or self._statistic(count, 0, TILE_ROWS), self.block.config.tight
        probs = self._converted(score_mod.recompute_probs(scores, tile, lses, capped=not tight))
        if tight:
            _cap_at_one(probs)
        return probs

    def _share_ds(self, values: cute.Tensor, count: Int32) -> cute.Tensor:
        """Returns dS as an A operand, and writes it to shared memory for dQ."""
        block, pipeline = self.block, self.block.ds_pipeline
        ds = self._converted(values)
        words = cute.recast_tensor(ds, Int32)
        row = pipeline.stage(count) * block.config.tile_keys + self.first_key
        pipeline.producer_acquire(count)
        wgmma.stmatrix_panel(block.ds + row * PANEL, [words[i] for i in range(cute.size(words))])
        return ds

    def _owns_dq(self, count: Int32) -> cutlass.Boolean:
        """If dQ is a single panel, the warpgroups take turns."""
        config = self.block.config
        if config.wide or config.panels > 1:
            return cutlass.Boolean(True)
        return Int32(cutlass.Uint32(count) % config.warpgroups) == (self.warp >> 2)

    def _dq_panels(self, count: Int32) -> list[Int32]:
        config = self.block.config
        if config.shares_a_panel:
            return [2 - ((count + (self.warp >> 2)) & 1)]
        if config.wide or config.panels == 1:
            return [Int32(panel) for panel in range(config.panels)]
        return [self.warp >> 2]

    def _write_extra_dq(self, work: WorkTile, kv_count: Int32, count: Int32) -> None:
        """Of three panels, the warpgroup that has the last one also has the first."""

        def write() -> None:
            self.block.ds_pipeline.consumer_wait(count)
            dq = self._issue_dq(kv_count, count, Int32(0))
            self._hand_over(dq, work, count, Int32(0), pending=0)

        if self.block.config.shares_a_panel:
            when(self._dq_panels(count)[0] == 2, write)

    def _start_dq(self, kv_count: Int32, count: Int32) -> cute.Tensor:
        self.block.ds_pipeline.consumer_wait(count)
        return self._issue_dq(kv_count, count, self._dq_panels(count)[0])

    def _issue_dq(self, kv_count: Int32, count: Int32, panel: Int32) -> cute.Tensor:
        block, keys = self.block, self.block.config.tile_keys
        mma = wgmma.tiled_mma(block.k.box.dtype, PANEL, "columns", "columns")
        stages = (block.config.ds_stages, keys * PANEL)
        a = wgmma.fragment_a(mma, wgmma.matrices(block.ds, keys, (1, 0), stages, transposed=True))
        b = wgmma.fragment_b(mma, _squares(block.k, keys, 1, transposed=True))
        a = a[None, None, None, block.ds_pipeline.stage(count)]
        b = b[None, None, None, self._key_square(block.k, kv_count, panel)]
        dq = wgmma.accumulator(mma)
        wgmma.gemm(mma, dq, a, b, keys, accumulate=False)
        return dq

    def _finish_dq(
        self, dq: cute.Tensor, work: WorkTile, kv_count: Int32, count: Int32, pending: int
    ) -> None:
        """Hands each panel to a writer. `pending` GEMMs were issued after the first panel's."""
        for index, panel in enumerate(self._dq_panels(count)):
            if index:
                dq = self._issue_dq(kv_count, count, panel)
            self._hand_over(dq, work, count, panel, pending)
        self.block.ds_pipeline.consumer_release(count)

    def _hand_over(
        self, dq: cute.Tensor, work: WorkTile, step_count: Int32, panel: Int32, pending: int
    ) -> None:
        block, count = self.block, step_count * self.block.config.panels + panel
        block.dq_pipeline.consumer_wait(count)
        staged = StagedPanel.of(block, work, self.warp, count, panel)
        loaded_rows = ptx.load_shared(block.staged_rows(count), 4)[0]
        warpgroup.wait_group(pending)
        if block.config.rounds_dq:
            unrounded = loaded_rows == STAGE_IN_FP32
            either(unrounded, lambda: staged.store(dq), lambda: staged.round(dq, loaded_rows))
            cute.arch.fence_view_async_shared()
        else:
            staged.store(dq)  # A writer that takes no turns has the time to make the proxy fence.
        cute.arch.sync_warp()
        block.dq_pipeline.consumer_release(count)

    def _clear(self) -> None:
        for gradient in filter(None, (self.dk, self.dv)):
            gradient.acc.fill(0.0)

    def _accumulators(self) -> list[cute.Tensor | None]:
        return [gradient.acc if gradient else None for gradient in (self.dk, self.dv)]
