"""Stores a weight gradient that has a row for each feature of its right operand."""

from dataclasses import dataclass

import cutlass
from cutlass import Int32, cute

from dualpath.cute_kernels.common import wgmma
from dualpath.cute_kernels.grouped_gemm.common.config import PANEL_BYTES
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile
from dualpath.cute_kernels.grouped_gemm.common.tma import Place, shared_pointer
from dualpath.cute_kernels.grouped_gemm.common.tma_block import out_box
from dualpath.cute_kernels.grouped_gemm.sm90.block import Block
from dualpath.cute_kernels.grouped_gemm.sm90.epilogue import Epilogue


@dataclass(frozen=True)
class TransposedEpilogue(Epilogue):
    """The accumulators have that layout already, so its boxes go along the result's rows."""

    first_row: cute.Tensor  # It is one register.

    @staticmethod
    def create(block: Block, index: Int32, warp: Int32) -> "TransposedEpilogue":
        plain, first_row = Epilogue.create(block, index, warp), cute.make_rmem_tensor(1, Int32)
        first_row.fill(0)
        return TransposedEpilogue(block, index, warp, plain.words, plain.state, first_row)

    def hold(self, tile: WorkTile, pairs: list[Int32]) -> None:
        """As group 0, the tile's place counts the columns of its own matrix."""
        self.first_row[0] = tile.group * self.block.args.problem.features
        super().hold(tile._replace(group=Int32(0)), pairs)

    def _write_box(self, staging: Int32, words: list[Int32]) -> None:
        rows = shared_pointer(cutlass.Uint8, staging + self.warp * (16 * PANEL_BYTES))
        wgmma.stmatrix_panel(rows, words)

    def _place(self, byte: Int32, column: Int32, columns_left: Int32) -> Place:
        features, feature = self.block.args.problem.features, byte >> 1
        row = self.first_row[0] + cutlass.min(feature, features)
        return out_box(self.block.config).clipped(2 * column, row, features - feature)
