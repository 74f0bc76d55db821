"""A warp of the streaming GEMM. Its own features are the MMA's M, and all the tile's tokens N."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Float32, Int32, cute

from dualpath.cute_kernels.common import mma, ptx
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.grouped_gemm.common import decoding
from dualpath.cute_kernels.grouped_gemm.streaming.sm80.stages import Stages

Words = Sequence[Int32]


@dataclass(frozen=True)
class Warp:
    stages: Stages
    first_feature: Int32  # This is within the feature tile.
    acc: cute.Tensor  # Indexed by (value within an MMA, N tile, M tile).

    @staticmethod
    def create(stages: Stages) -> "Warp":
        m_tiles = stages.config.m_tiles
        first = (cute.arch.thread_idx()[0] >> 5) * (mma.MMA_ROWS * m_tiles)
        return Warp(stages, first, cute.make_rmem_tensor((4, stages.height // 8, m_tiles), Float32))

    def step(self, index: Int32, k_step: Int32) -> None:
        """Multiplies one stage, starts to refill the one before it, and settles the next."""
        # After this barrier, this step's stage is complete and nobody reads the previous one.
        cute.arch.sync_threads()
        if self.stages.config.storage.decoded:
            self._decoded_step(index, k_step)
        else:
            self._plain_step(index)

    def of_token(self, n_tile: int, column: int) -> list[Float32]:
        """Returns this lane's sums for one of its two tokens of an N tile, 8 features apart."""
        m_tiles = range(self.stages.config.m_tiles)
        return [self.acc[i + column, n_tile, m_tile] for m_tile in m_tiles for i in (0, 2)]

    def _plain_step(self, index: Int32) -> None:
        stages, stage = self.stages, self.stages.of(index)
        stages.start_load(index + stages.count - 1)
        for k_block in range(stages.config.tile_k // 16):
            a = stages.weights.panel.read(stage, self.first_feature, 0, k_block, True)
            for n_tile in range(0, stages.height // 8, 2):
                b = stages.tokens.read(stage, Int32(0), 8 * n_tile, k_block, False)
                self._mma(a, b[:2], n_tile, 0)
                self._mma(a, b[2:], n_tile + 1, 0)
        stages.settle(index + 1)

    def _decoded_step(self, index: Int32, k_step: Int32) -> None:
        stages, config, stage = self.stages, self.stages.config, self.stages.of(index)
        lines = range(0, mma.MMA_ROWS * config.m_tiles, 8)
        quarters = [self._read_quarter(stage, k_step, line) for line in lines]
        pairs = [decoding.decode(config.storage, *x, element_type(config.dtype)) for x in quarters]
        chunks = config.tile_k // 32
        for chunk in range(chunks):
            tokens = [stages.read_quarter(stage, i, chunk) for i in range(stages.height // 8)]
            if chunk == chunks - 1:  # The last MMAs hide its latency.
                stages.settle(index + 1)
            for half, m_tile in itertools.product((0, 2), range(config.m_tiles)):
                rows = pairs[2 * m_tile : 2 * m_tile + 2]
                a = [row[4 * chunk + half + i] for i in range(2) for row in rows]
                for n_tile, words in enumerate(tokens):
                    self._mma(a, words[half : half + 2], n_tile, m_tile)
            if chunk == 0:  # Its arithmetic then runs beside MMAs.
                stages.start_load(index + stages.count - 1)

    def _read_quarter(self, stage: Int32, k_step: Int32, line: int) -> tuple[Words, Words]:
        """Returns this thread's quarter of a row of weights, and the factors of its blocks."""
        config, panel, lane = self.stages.config, self.stages.weights.panel, cute.arch.lane_idx()
        row = self.first_feature + (lane >> 2)
        words = ptx.load_shared(
            stage + panel.offset(row, 16 * (lane & 3)) + line * panel.row_bytes, 16
        )
        scales = stage + panel.end + (row + line) * 4 * config.scale_words
        return words, decoding.read_factors(config, scales, k_step, element_type(config.dtype))

    def _mma(self, a: Words, b: Words, n_tile: int, m_tile: int) -> None:
        dtype, c = self.stages.config.dtype, [self.acc[i, n_tile, m_tile] for i in range(4)]
        for i, value in enumerate(mma.mma_sync(a, b, c, dtype, dtype)):
            self.acc[i, n_tile, m_tile] = value
