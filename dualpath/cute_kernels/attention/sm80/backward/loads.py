"""The copies from global to shared memory. One group of warps starts each."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from dualpath.cute_kernels.attention.common.arguments import Operand, element_address
from dualpath.cute_kernels.attention.common.backward.scheduler import Step, WorkTile
from dualpath.cute_kernels.attention.common.backward.scratch import Scratch
from dualpath.cute_kernels.attention.sm80.backward.block import Block
from dualpath.cute_kernels.attention.sm80.backward.config import GROUP_THREADS
from dualpath.cute_kernels.attention.sm80.shared_tile import Place, SharedTile
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide


def load_keys(work: WorkTile, tile: SharedTile, source: Operand, size: Int32) -> None:
    """Starts to load K or V."""
    place = Place.of(ptx.thread_idx_volatile(), GROUP_THREADS)
    address = element_address(source, work.entry, work.k_row + place.row, work.kv_head, 2)
    round_bytes = source.token_stride * (2 * place.round_rows)
    tile.start_load(place, address + Int64(place.byte), round_bytes, work.keys, 2 * size)


@dataclass(frozen=True)
class QueryLoader:
    """Its addresses are this thread's at the work tile's first token and pack of heads."""

    block: Block
    q: Operand
    dout: Operand
    scratch: Scratch

    @staticmethod
    def of(block: Block, work: WorkTile) -> "QueryLoader":
        args, heads, thread = block.args, block.config.packed_heads, ptx.thread_idx_volatile()
        row, byte, _ = Place.of(thread, GROUP_THREADS)
        pack = block.scheduler.pack(work, Step(Int32(0), Int32(0)))
        first = work.entry, work.q_row + divide(row, heads), pack * heads + (row & heads - 1)
        q, dout = (
            x._replace(address=element_address(x, *first, 2) + Int64(byte))
            for x in (args.forward.q, args.dout)
        )
        own = block.scratch.statistics(pack, work.q_start) + Int64(4 * thread)
        return QueryLoader(block, q, dout, Scratch(block.config, args._replace(statistics=own)))

    def start(self, work: WorkTile, step: Step, stage: Int32, wanted: Boolean) -> None:
        """Starts to load a step's Q, dO and statistics. Dead rows become zeros."""
        block, heads = self.block, self.block.config.packed_heads
        forward, token = block.args.forward, block.scheduler.token(step)
        thread = cute.arch.thread_idx()[0]
        place = Place.of(thread, GROUP_THREADS)
        live_rows = ptx.select(wanted, block.scheduler.live_rows(work, step), 0)
        for tile, source, size in (
            (block.q(stage), self.q, forward.problem.head_dim),
            (block.dout(stage), self.dout, forward.problem.head_dim_v),
        ):
            address = element_address(source, Int32(0), token, step.pack * heads, 2)
            round_bytes = source.token_stride * (2 * place.round_rows // heads)
            tile.start_load(place, address, round_bytes, live_rows, 2 * size)

        # In this order, a thread finds its four values from 16 rows side by side.
        row, kind = thread >> 1, thread & 1
        position = row & 0x31 | (row & 6) << 1 | (row & 8) >> 2
        ptx.cp_async_word(
            block.statistics(stage, kind) + 4 * position,
            self.scratch.statistics(step.pack, token),
            ptx.select(row < live_rows, Int32(4), 0),
        )
        if block.config.features.key_ranges:  # The softmax reads these.
            own = cutlass.max(cutlass.min(token + divide(row, heads), work.q_length - 1), 0)
            address = element_address(forward.key_ranges, work.entry, work.q_row + own, Int32(0), 4)
            ptx.prefetch_l1(address)
