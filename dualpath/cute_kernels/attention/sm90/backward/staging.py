"""A consumer's side of a staging buffer for dQ. `dq_writer.py` has the other."""

from dataclasses import dataclass

from cutlass import Float32, Int32, cute

from dualpath.cute_kernels.attention.common.backward.config import DQ_ACCUM_ROW_BYTES
from dualpath.cute_kernels.attention.common.backward.scheduler import WorkTile
from dualpath.cute_kernels.attention.common.backward.scratch import chunk_offset
from dualpath.cute_kernels.attention.sm90.backward.block import Block, NamedBarrier
from dualpath.cute_kernels.common import ptx, wgmma
from dualpath.cute_kernels.common.control import when
from dualpath.cute_kernels.common.panels import PANEL

_HALF_PAIRS = 8  # A thread has this many pairs in half of a panel.


@dataclass(frozen=True)
class StagedPanel:
    block: Block
    warp: Int32  # The index among the consumer warps.
    count: Int32
    row_bytes: Int32
    first: Int32  # The address of this thread's first pair of FP32 values.

    @staticmethod
    def of(block: Block, work: WorkTile, warp: Int32, count: Int32, panel: Int32) -> "StagedPanel":
        row, row_bytes = _row(warp), block.scratch.dq_row_bytes(panel)
        first_chunk = chunk_offset(work.q_start * block.config.packed_heads + row, Int32(0))
        offset = row * row_bytes + first_chunk + cute.arch.lane_idx() % 4 * 8
        return StagedPanel(block, warp, count, row_bytes, block.staged_panel(count) + offset)

    def store(self, dq: cute.Tensor) -> None:
        """Writes the term as the accumulator has it in global memory."""
        words = cute.recast_tensor(dq, Int32)

        def store_half(first: int) -> None:
            for pair in range(first, first + _HALF_PAIRS):
                ptx.store_shared(self._address(pair), [words[2 * pair], words[2 * pair + 1]])

        store_half(0)
        if self.block.config.last_panel_is_half:
            when(self.row_bytes == DQ_ACCUM_ROW_BYTES, lambda: store_half(_HALF_PAIRS))
        else:
            store_half(_HALF_PAIRS)

    def round(self, dq: cute.Tensor, loaded_rows: Int32) -> None:
        """Adds the term to the rows that the buffer holds, and leaves the final dQ there."""
        block, words = self.block, []
        scale = block.args.forward.problem.scale
        for pair in range(cute.size(dq) // 2):
            is_loaded = _row(self.warp) + pair % 2 * 8 < loaded_rows
            is_loaded &= pair // _HALF_PAIRS * 128 < self.row_bytes
            earlier = ptx.load_shared_if(is_loaded, self._address(pair), 8)
            low, high = (
                (ptx.reinterpret(word, Float32) + dq[2 * pair + i]) * scale
                for i, word in enumerate(earlier)
            )
            words.append(ptx.pack_pair(low, high, block.q.box.dtype))
        # A warp's rounded rows lie where another warp's sums did.
        barrier = NamedBarrier.FIRST_CONSUMER + (self.warp >> 2)
        cute.arch.barrier(barrier_id=barrier, number_of_threads=128)
        wgmma.stmatrix_panel(block.rounded_panel(self.count) + (self.warp & 3) * 16 * PANEL, words)

    def _address(self, pair: int) -> Int32:
        chunk, lower = divmod(pair, 2)
        return (self.first ^ chunk % 4 * 32) + chunk // 4 * 128 + lower * 8 * self.row_bytes


def _row(warp: Int32) -> Int32:
    """The upper of a thread's two rows."""
    return (warp & 3) * 16 + cute.arch.lane_idx() // 4
