"""The warps that move dQ from shared to global memory, a panel at a time.

With `rounds_dq`, the key tiles that a query tile sees take turns at its FP32 accumulator. The first
stores its term, so nothing has to clear the accumulator. The others add theirs. The last loads the
sum instead, for its consumer to round, and stores dQ itself. Turns go by arrival or, if
deterministic, by key. Without `rounds_dq`, every key tile adds.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from dualpath.cute_kernels.attention.common.backward.scheduler import Step, WorkTile
from dualpath.cute_kernels.attention.common.backward.scratch import TICKETS
from dualpath.cute_kernels.attention.sm90.backward.block import STAGE_IN_FP32, Block, NamedBarrier
from dualpath.cute_kernels.attention.sm90.backward.config import DQ_WRITERS
from dualpath.cute_kernels.common import ptx


class Turn(NamedTuple):
    rank: Int32  # This many key tiles come earlier.
    is_last: Boolean
    finished: Int32  # At least this many have finished.


@cute.jit
def run(block: Block, writer: Int32) -> None:
    """Panels are numbered through all steps, and the writers take them in rotation."""
    panels = block.config.panels
    work_count, count = Int32(0), Int32(0)
    work = block.work_tiles.receive(work_count)
    while work.keys > 0:
        step, unreleased = Step(work.last_tile, Int32(0)), Int64(0)
        for _ in cutlass.range(work.steps, unroll=1):
            for panel in cutlass.range(
                (writer - count) & (DQ_WRITERS - 1), panels, DQ_WRITERS, unroll=1
            ):
                unreleased = Panel(block, work_count, step, panel, count + panel).write(unreleased)
            step = block.scheduler.following(step)
            count += panels
        _release(unreleased)
        block.work_tiles.release(work_count)
        if cutlass.const_expr(block.config.rounds_dq and not block.config.deterministic):
            # A ticket for the next work tile, taken while the other writer still waits for its
            # turn in this one, could close a cycle of waiting blocks.
            cute.arch.barrier(barrier_id=NamedBarrier.WRITERS, number_of_threads=32 * DQ_WRITERS)
        work_count += 1
        work = block.work_tiles.receive(work_count)
    cute.arch.cp_async_bulk_wait_group(0)


@cute.jit
def _release(semaphore: Int64) -> None:
    """Counts the latest panel as finished, once it has arrived. 0 means no semaphore."""
    if semaphore != 0:
        cute.arch.cp_async_bulk_wait_group(0)
        ptx.fence_proxy_async_global()
        with cute.arch.elect_one():
            ptx.red_release_if(Boolean(True), semaphore)


@dataclass(frozen=True)
class Panel:
    """One step's term of 64 columns of dQ."""

    block: Block
    work_count: Int32
    step: Step
    panel: Int32
    count: Int32

    @cute.jit
    def write(self, unreleased: Int64) -> Int64:
        """Returns the semaphore that is then to be released. Waiting for that here would stall."""
        block, config = self.block, self.block.config
        turn = self._take_turn()
        cute.arch.cp_async_bulk_wait_group(0, read=True)
        cute.arch.sync_warp()
        loads = turn.is_last & (turn.rank > 0)
        if ~loads:
            self._offer(ptx.select(turn.is_last, Int32(0), STAGE_IN_FP32))
        semaphore = Int64(0)
        if cutlass.const_expr(config.rounds_dq or config.deterministic):
            _release(unreleased)
            in_order = turn.is_last | config.deterministic
            self._wait(turn, ptx.select(in_order, turn.rank, cutlass.min(turn.rank, 1)))
            if loads:
                self._offer(block.scheduler.live_rows(self._work, self.step))
            semaphore = ptx.select(turn.is_last, Int64(0), self._semaphore())
        block.dq_pipeline.producer_acquire(self.count + DQ_WRITERS)
        if cutlass.const_expr(not config.rounds_dq):
            cute.arch.fence_view_async_shared()
        if turn.is_last:
            self._store_dq()
        else:
            self._accumulate(turn.rank)
        cute.arch.cp_async_bulk_commit_group()
        return semaphore

    @property
    def _work(self) -> WorkTile:
        """It is read anew for each use, since a writer has few registers."""
        work: WorkTile = self.block.work_tiles.read(self.work_count)
        return work

    def _accum_tile(self) -> tuple[Int32, Int32, Int32]:
        scheduler, work = self.block.scheduler, self._work
        token = work.q_start + scheduler.token(self.step)
        return scheduler.pack(work, self.step), self.panel, token

    def _semaphore(self) -> Int64:
        return self.block.scratch.semaphore(*self._accum_tile())

    @cute.jit
    def _take_turn(self) -> Turn:
        config, scheduler = self.block.config, self.block.scheduler
        rank, finished, is_last = Int32(1 - config.rounds_dq), Int32(0), Boolean(False)
        if cutlass.const_expr(config.deterministic):
            rank = scheduler.predecessors(self._work, self.step)
        if cutlass.const_expr(config.rounds_dq):
            key_tiles = scheduler.key_tiles(self._work, self.step)
            if key_tiles > 1:
                semaphore = self._semaphore()
                if cutlass.const_expr(not config.deterministic):
                    rank = ptx.atom_add_if(cute.arch.lane_idx() == 0, semaphore + TICKETS)
                finished = ptx.load_acquire(semaphore)
            rank = cute.arch.shuffle_sync(rank, 0)
            is_last = rank == key_tiles - 1
        return Turn(rank, is_last, finished)

    @cute.jit
    def _wait(self, turn: Turn, needed: Int32) -> None:
        if needed > 0:
            finished, semaphore = turn.finished, self._semaphore()
            while finished < needed:
                finished = ptx.load_acquire(semaphore)
            ptx.fence_proxy_async_global()
            cute.arch.sync_warp()

    @cute.jit
    def _offer(self, loaded_rows: Int32) -> None:
        """Hands the buffer to the consumer, with this many rows of the accumulator in it."""
        block = self.block
        with cute.arch.elect_one():
            ptx.store_shared(block.staged_rows(self.count), [loaded_rows])
            barrier = block.dq_pipeline.full_barrier(self.count)
            size = cutlass.max(loaded_rows, 0) * block.scratch.dq_row_bytes(self.panel)
            cute.arch.mbarrier_arrive_and_expect_tx(barrier, size)
            if loaded_rows > 0:
                source = block.scratch.dq_accum(*self._accum_tile())
                target = block.staged_panel(self.count)
                ptx.cp_async_bulk_load(target, source, size, Int32(barrier.toint()))

    @cute.jit
    def _accumulate(self, rank: Int32) -> None:
        block = self.block
        size = block.scheduler.live_rows(self._work, self.step) * block.scratch.dq_row_bytes(
            self.panel
        )
        operands = block.scratch.dq_accum(*self._accum_tile()), block.staged_panel(self.count), size
        with cute.arch.elect_one():
            if (rank == 0) & block.config.rounds_dq:
                ptx.cp_async_bulk_store(*operands)
            else:
                ptx.cp_reduce_async_bulk_add(*operands)

    def _store_dq(self) -> None:
        block, work = self.block, self._work
        place = block.query_place(work, self.step)
        operands = block.q.box.locate(block.dq, block.rounded_panel(self.count), place, self.panel)
        cute.copy(block.dq.atom, *operands)
        # The last kernel clears the dQ of any token without this mark.
        pack, _, first = self._accum_tile()
        for base in range(0, block.config.tile_tokens, 32):
            token = base + cute.arch.lane_idx()
            is_live = token < cutlass.min(place.rows_left, block.config.tile_tokens)
            mark = block.scratch.semaphore(pack, Int32(0), first + token) + TICKETS
            ptx.store_if(is_live & (self.panel == 0), mark, 4, [Int32(1)])
