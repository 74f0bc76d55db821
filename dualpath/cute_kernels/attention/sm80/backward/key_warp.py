"""A key warp: it loads V, computes dS for its keys, and accumulates their dK.

The four of them then share out the step's dQ, while the value warps start the next step.
"""

import itertools
from dataclasses import dataclass

import cutlass
from cutlass import Int32, Int64, cute

from dualpath.cute_kernels.attention.common.backward.config import DQ_ACCUM_ROW_BYTES, DqOrder
from dualpath.cute_kernels.attention.common.backward.scheduler import Step, WorkTile
from dualpath.cute_kernels.attention.common.score_mod import ScoreMod
from dualpath.cute_kernels.attention.sm80 import slots
from dualpath.cute_kernels.attention.sm80.backward.block import DELTA, Barrier, Block
from dualpath.cute_kernels.attention.sm80.backward.config import DQ_FEATURES, GROUP_WARPS
from dualpath.cute_kernels.attention.sm80.backward.gemms import Gemms, Operands
from dualpath.cute_kernels.attention.sm80.backward.loads import load_keys
from dualpath.cute_kernels.attention.sm80.config import MMA_ROWS
from dualpath.cute_kernels.common import mma, ptx
from dualpath.cute_kernels.common.control import either
from dualpath.cute_kernels.common.integers import divide

_MATRIX_BYTES = 128  # An 8 x 8 matrix of dS, in which a lane has one word.


@dataclass(frozen=True)
class KeyWarp:
    block: Block
    gemms: Gemms

    @staticmethod
    def create(block: Block, warp: Int32) -> "KeyWarp":
        return KeyWarp(block, Gemms.create(block, warp, of_values=False))

    @cute.jit
    def run(self) -> None:
        block, gemms, work_tiles = self.block, self.gemms, self.block.work_tiles
        forward, count = block.args.forward, Int32(0)
        work = work_tiles.read(count)
        while work.keys != 0:
            gemms.clear()
            ptx.cp_async_wait_all()
            Barrier.BLOCK.sync()
            if work.steps > 0:
                self._run_steps(work, count)
            Barrier.BLOCK.sync()
            # The next work tile's loads overlap the epilogue.
            following = work_tiles.read(count + 1)
            if following.steps > 0:
                load_keys(following, block.v, forward.v, forward.problem.head_dim_v)
            if work.keys > 0:
                gemms.store(work_tiles.read(count))
            count += 1
            work = work_tiles.read(count)

    @cute.jit
    def _run_steps(self, work: WorkTile, count: Int32) -> None:
        self.gemms.hold()
        # From here on, the slots overwrite the held panels of V.
        Barrier.BLOCK.sync()
        step, left = Step(work.last_tile, Int32(0)), work.steps
        while left > 0:
            self._step(work, step, left & self.block.config.stages - 1)
            self._add_dq(count, step)
            step = self.block.scheduler.following(step)
            left -= 1

    def _step(self, work: WorkTile, step: Step, stage: Int32) -> None:
        if self.block.config.stages > 1:
            Barrier.SLOTS_FREE.arrive()
        else:  # It then also says that the only stage has loaded.
            Barrier.SLOTS_FREE.sync()
        dp = self.gemms.scores(stage)
        Barrier.PROBS_READY.sync()
        self.gemms.accumulate(self._share_ds(stage, dp), stage)
        Barrier.BLOCK.sync()

    def _share_ds(self, stage: Int32, dp: list[cute.Tensor]) -> Operands:
        """Returns dS as A operands, and writes it over P for dQ."""
        block, slot = self.block, self.block.slot(self.gemms.warp)
        score_mod = ScoreMod.create(block.args.forward, block.config)
        deltas, ds = block.read_statistics(stage, DELTA), []
        for m_tile, fragment in enumerate(dp):
            score_mod.gradient(slots.read(slot, m_tile, cute.size(fragment)), fragment, deltas)
            ds.append(mma.as_operands(fragment, block.config.dtype))
        cute.arch.sync_warp()
        words = (word for operands in ds for operand in operands for word in operand)
        first = slot + 4 * ptx.lane_idx_volatile()
        for i, word in enumerate(words):
            ptx.store_shared(first + i * _MATRIX_BYTES, [word])
        return ds

    @cute.jit
    def _add_dq(self, count: Int32, step: Step) -> None:
        config = self.block.config
        row_tiles = config.tile_rows // config.dq_rows
        tiles = row_tiles * config.head_dim // DQ_FEATURES
        for tile in cutlass.range(self.gemms.warp, tiles, GROUP_WARPS, unroll=1):
            self._add_dq_tile(count, step, tile, row_tiles)

    def _add_dq_tile(self, count: Int32, step: Step, tile: Int32, row_tiles: int) -> None:
        """dQ is computed transposed, so that eight lanes add to neighbouring words of a row."""
        block, config, scheduler = self.block, self.block.config, self.block.scheduler
        # Reading these again spares registers in the rest of the step.
        work, lane = block.work_tiles.read(count), ptx.lane_idx_volatile()
        group, first_row = divide(tile, row_tiles), (tile & row_tiles - 1) * config.dq_rows
        panel, half = group >> 1, group & 1
        dq = self._dq_tile(panel, half, first_row)

        vectors, own_row = config.dq_order is DqOrder.INTERLEAVED, first_row + 2 * (lane & 3)
        column = half * DQ_FEATURES + (lane >> 2) * (4 if vectors else 1)
        token, live_rows = work.q_start + scheduler.token(step), scheduler.live_rows(work, step)
        first = block.scratch.dq_accum(scheduler.pack(work, step), panel, token)
        first += Int64(own_row * DQ_ACCUM_ROW_BYTES + 4 * column)

        def add(whole: bool) -> None:
            room = config.dq_rows if whole else live_rows - own_row
            for n_tile, odd in itertools.product(range(config.dq_rows // 8), range(2)):
                row = 8 * n_tile + odd
                values = [fragment[4 * n_tile + odd + lower] for fragment in dq for lower in (0, 2)]
                for chunk, terms in enumerate([values] if vectors else [[x] for x in values]):
                    ptx.red_add_if(row < room, first + row * DQ_ACCUM_ROW_BYTES + 32 * chunk, terms)

        # ptxas puts a branch around each predicated addition.
        either(live_rows == config.tile_rows, lambda: add(True), lambda: add(False))

    def _dq_tile(self, panel: Int32, half: Int32, first_row: Int32) -> list[cute.Tensor]:
        """Returns two M tiles of features, by query rows."""
        block, config = self.block, self.block.config
        dq = [mma.zeros(config.dq_rows // 2) for _ in range(2)]
        keys = block.k.moved(panel)
        ds = block.slot(0) + 16 * ptx.lane_idx_volatile() + first_row * (_MATRIX_BYTES // 4)
        for key in range(0, config.tile_keys, MMA_ROWS):
            warp, m_tile = divmod(key // MMA_ROWS, config.m_tiles)
            features = [
                keys.read_matrices(key, 64 * half + byte, transposed=True, rows_first=False)
                for byte in (0, 32)
            ]
            for row in range(0, config.dq_rows, 16):
                matrix = (m_tile * config.tile_rows + row) // 4
                offset = warp * config.slices * config.slot_bytes + matrix * _MATRIX_BYTES
                words = ptx.ldmatrix(ds + offset, transposed=True)
                for a, fragment in zip(features, dq, strict=True):
                    mma.accumulate_pair(fragment, row // 8, a, words, config.dtype)
        return dq
