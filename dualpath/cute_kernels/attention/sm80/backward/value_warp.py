"""A value warp: it loads K, Q and dO, computes P for its keys, and accumulates their dV.

It has fewer MMAs than a key warp, so it also claims the work and keeps deterministic mode's order.
"""

import functools
from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64, cute

from dualpath.cute_kernels.attention.common import mask
from dualpath.cute_kernels.attention.common.backward.scheduler import Step, WorkTile
from dualpath.cute_kernels.attention.common.score_mod import ScoreMod
from dualpath.cute_kernels.attention.sm80 import slots
from dualpath.cute_kernels.attention.sm80.backward.block import LSE, Barrier, Block
from dualpath.cute_kernels.attention.sm80.backward.gemms import Gemms, Operands
from dualpath.cute_kernels.attention.sm80.backward.loads import QueryLoader, load_keys
from dualpath.cute_kernels.common import mma, ptx
from dualpath.cute_kernels.common.control import branch

# After a work tile of up to this many query rows, the next is claimed while the operands load.
_SHORT_ROWS = 1024
_RELEASING_THREAD = 32  # It is in another warp than the one that waits.


@dataclass(frozen=True)
class ValueWarp:
    block: Block
    gemms: Gemms

    @staticmethod
    def create(block: Block, warp: Int32) -> "ValueWarp":
        return ValueWarp(block, Gemms.create(block, warp, of_values=True))

    @cute.jit
    def run(self) -> None:
        block, gemms, work_tiles = self.block, self.gemms, self.block.work_tiles
        count = Int32(0)
        work = work_tiles.read(count)
        while work.keys != 0:
            if work.steps > 0:
                self._start_loads(work)
            if gemms.warp == 0:
                short, describe = _SHORT_ROWS // block.config.tile_rows, block.scheduler.describe
                work_tiles.write_next(count, work.steps, short, block.args.forward, describe)
            gemms.clear()
            ptx.cp_async_wait_all()
            Barrier.BLOCK.sync()
            semaphore = Int64(0)
            if work.steps > 0:
                semaphore = self._run_steps(work)
            if work.keys > 0:
                gemms.store(work_tiles.read(count))
            # The key warps' last dQ needs K.
            Barrier.BLOCK.sync()
            self._release(semaphore)
            count += 1
            work = work_tiles.read(count)

    def _start_loads(self, work: WorkTile) -> None:
        block, forward = self.block, self.block.args.forward
        load_keys(work, block.k, forward.k, forward.problem.head_dim)
        if block.config.stages > 1:
            first = Step(work.last_tile, Int32(0))
            QueryLoader.of(block, work).start(work, first, work.steps & 1, Boolean(True))

    @cute.jit
    def _run_steps(self, work: WorkTile) -> Int64:
        """Returns the semaphore of the last step's dQ, which is yet to be released."""
        self.gemms.hold()
        Barrier.BLOCK.sync()
        step, semaphore = Step(work.last_tile, Int32(0)), Int64(0)
        loader, left = QueryLoader.of(self.block, work), work.steps
        while left > 0:
            semaphore = self._step(loader, work, step, left, semaphore)
            step = self.block.scheduler.following(step)
            left -= 1
        return semaphore

    def _step(
        self, loader: QueryLoader, work: WorkTile, step: Step, left: Int32, previous: Int64
    ) -> Int64:
        """`left` counts the steps from this one on, and picks the stage."""
        block, gemms, stages = self.block, self.gemms, self.block.config.stages
        stage = left & stages - 1
        if stages > 1:
            following = block.scheduler.following(step)
            loader.start(work, following, stage ^ 1, left > 1)
        else:
            loader.start(work, step, stage, Boolean(True))
            ptx.cp_async_wait_all()
            Barrier.SLOTS_FREE.sync()
        scores = gemms.scores(stage)
        probs = self._softmax(work, step, stage, scores)
        if stages > 1:
            Barrier.SLOTS_FREE.sync()
        slots.write(block.slot(gemms.warp), scores)
        Barrier.PROBS_READY.arrive()
        self._release(previous)
        gemms.accumulate(probs, stage)
        semaphore = self._acquire(work, step) if block.config.deterministic else previous
        ptx.cp_async_wait_all()
        Barrier.BLOCK.sync()
        return semaphore

    def _softmax(
        self, work: WorkTile, step: Step, stage: Int32, scores: list[cute.Tensor]
    ) -> Operands:
        """Returns P as A operands, and leaves `scores` ready for `score_mod.gradient`."""
        block, gemms, args = self.block, self.gemms, self.block.args.forward
        score_mod = ScoreMod.create(args, block.config)
        located = [
            (fragment, block.scheduler.score_tile(work, step, gemms.first_key(m_tile)))
            for m_tile, fragment in enumerate(scores)
        ]
        for fragment, tile in located:
            score_mod.apply(fragment, tile)

        for fragment, tile in located:
            branch(mask.is_needed(args, tile), functools.partial(mask.apply, args, fragment, tile))
        lses = block.read_statistics(stage, LSE)
        probs = (score_mod.recompute_probs(*each, lses) for each in located)
        return [mma.as_operands(each, block.config.dtype) for each in probs]

    @cute.jit
    def _acquire(self, work: WorkTile, step: Step) -> Int64:
        """Waits until the earlier key tiles have added to this step's dQ. Returns its semaphore."""
        scheduler = self.block.scheduler
        token = work.q_start + scheduler.token(step)
        semaphore = self.block.scratch.semaphore(scheduler.pack(work, step), Int32(0), token)
        if self.gemms.warp == 0:
            predecessors, finished = scheduler.predecessors(work, step), Int32(0)
            while finished < predecessors:
                finished = ptx.load_acquire(semaphore)
        return semaphore

    def _release(self, semaphore: Int64) -> None:
        """A barrier must lie between the key warps' additions and this. 0 means no semaphore."""
        if self.block.config.deterministic:
            chosen = cute.arch.thread_idx()[0] == _RELEASING_THREAD
            ptx.red_release_if(chosen & (semaphore != 0), semaphore)
