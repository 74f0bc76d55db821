"""The two GEMMs that a value warp and a key warp both run, each on operands of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Float32, Int32, cute

from dualpath.cute_kernels.attention.common.backward.epilogue import store_key_gradients
from dualpath.cute_kernels.attention.common.backward.scheduler import WorkTile
from dualpath.cute_kernels.attention.sm80 import slots
from dualpath.cute_kernels.attention.sm80.backward.block import (
    Barrier,
    Block,
)
from dualpath.cute_kernels.attention.sm80.backward.config import GROUP_WARPS
from dualpath.cute_kernels.attention.sm80.config import MMA_ROWS, PANEL_BYTES
from dualpath.cute_kernels.common import mma

Operands = Sequence[Sequence[Sequence[Int32]]]  # A operands, by M tile and by 16 query rows.


@dataclass(frozen=True)
class Gemms:
    """A value warp computes S from K and Q, and dV from P and dO. A key warp computes dP from V
    and dO, and dK from dS and Q. Rows are keys in all four.
    """

    block: Block
    warp: Int32  # The index within the group.
    of_values: bool
    held: cute.Tensor  # A operands of K or V, by word, by 16 features and by M tile.
    gradients: tuple[cute.Tensor, ...]  # dV or dK, by M tile.

    @staticmethod
    def create(block: Block, warp: Int32, of_values: bool) -> "Gemms":
        config = block.config
        size = (config.head_dim_v if of_values else config.head_dim) // config.slices
        steps = max(config.held_k, config.held_v) // 16
        held = cute.make_rmem_tensor((4, steps, config.m_tiles), Int32)
        gradients = (cute.make_rmem_tensor(size // 2, Float32) for _ in range(config.m_tiles))
        return Gemms(block, warp, of_values, held, tuple(gradients))

    def first_key(self, m_tile: int = 0) -> Int32:
        config = self.block.config
        return ((self.warp >> config.slices // 2) * config.m_tiles + m_tile) * MMA_ROWS

    def clear(self) -> None:
        for gradient in self.gradients:
            mma.clear(gradient)

    def hold(self) -> None:
        """Moves the held features of K or V to registers."""
        for step, byte in enumerate(self._score_bytes[: self._held_steps]):
            for m_tile in range(self.block.config.m_tiles):
                for i, word in enumerate(self._read_keys(m_tile, byte)):
                    self.held[i, step, m_tile] = word

    def scores(self, stage: Int32 | int) -> list[cute.Tensor]:
        """Returns S or dP, by M tile."""
        block, config = self.block, self.block.config
        rows = (block.q(stage) if self.of_values else block.dout(stage)).moved(self._slice)
        # With fewer than four accumulators, each MMA would wait for the one before it.
        chains = 2 if config.m_tiles * config.tile_rows < 32 else 1
        size = config.tile_rows // 2
        sums = [[mma.zeros(size) for _ in range(config.m_tiles)] for _ in range(chains)]
        for step, byte in enumerate(self._score_bytes):
            keys = [self._key_operand(m_tile, step, byte) for m_tile in range(config.m_tiles)]
            for row in range(0, config.tile_rows, 16):
                words = rows.read_matrices(row, byte, transposed=False, rows_first=False)
                for a, acc in zip(keys, sums[step % chains], strict=True):
                    mma.accumulate_pair(acc, row // 8, a, words, config.dtype)
        for other in sums[1:]:
            for acc, term in zip(sums[0], other, strict=True):
                mma.add(acc, term)
        if config.slices > 1:
            self._add_other_slice(sums[0])
        return sums[0]

    def accumulate(self, operands: Operands, stage: Int32 | int) -> None:
        """Adds to dV, given P, or to dK, given dS."""
        block, config = self.block, self.block.config
        rows = (block.dout(stage) if self.of_values else block.q(stage)).moved(self._slice)
        own = self._own_bytes(config.head_dim_v if self.of_values else config.head_dim)
        for step in range(config.tile_rows // 16):
            for index, byte in enumerate(own):
                words = rows.read_matrices(16 * step, byte, transposed=True)
                for a, acc in zip(operands, self.gradients, strict=True):
                    mma.accumulate_pair(acc, 2 * index, a[step], words, config.dtype)

    def store(self, work: WorkTile) -> None:
        config, args = self.block.config, self.block.args
        for m_tile, acc in enumerate(self.gradients):
            dk, dv = (None, acc) if self.of_values else (acc, None)
            first_key = self.first_key(m_tile)
            store_key_gradients(config, args, work, first_key, dk, dv, self._slice, config.slices)

    @property
    def _slice(self) -> Int32:
        return self.warp & self.block.config.slices - 1

    def _own_bytes(self, size: int) -> list[int]:
        """Returns where each 16 of this warp's features start, counted from its first panel."""
        slices = self.block.config.slices
        return [byte for byte in range(0, 2 * size, 32) if byte // PANEL_BYTES % slices == 0]

    @property
    def _score_bytes(self) -> list[int]:
        config = self.block.config
        return self._own_bytes(config.head_dim if self.of_values else config.head_dim_v)

    @property
    def _held_steps(self) -> int:
        config = self.block.config
        return (config.held_k if self.of_values else config.held_v) // 16

    def _read_keys(self, m_tile: int, byte: int) -> list[Int32]:
        tile = (self.block.k if self.of_values else self.block.v).moved(
            self._slice, self.first_key()
        )
        return tile.read_matrices(MMA_ROWS * m_tile, byte, transposed=False)

    def _key_operand(self, m_tile: int, step: int, byte: int) -> list[Int32]:
        if step < self._held_steps:
            return [self.held[i, step, m_tile] for i in range(4)]
        return self._read_keys(m_tile, byte)

    def _add_other_slice(self, sums: Sequence[cute.Tensor]) -> None:
        first = GROUP_WARPS * (1 if self.of_values else 2)
        slots.write(self.block.slot(first + self.warp), sums)
        (Barrier.VALUE_GROUP if self.of_values else Barrier.KEY_GROUP).sync()
        slots.add(self.block.slot(first + (self.warp ^ 1)), sums)
