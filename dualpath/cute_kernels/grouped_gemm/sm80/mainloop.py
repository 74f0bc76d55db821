"""A warp of the warp-MMA kernel, which computes M tiles of 16 tokens by N tiles of 8 features.

Tokens are the A operand, and weights the B operand. There is a class for each kind of weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from cutlass import Float32, Int32, Int64, cute

from dualpath.cute_kernels.common import mma, ptx
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.grouped_gemm.common import decoding
from dualpath.cute_kernels.grouped_gemm.common.epilogue import AccumulatorHook, Fragment
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile, result_rows
from dualpath.cute_kernels.grouped_gemm.sm80.config import MMA_ROWS, WARPS, GemmConfig
from dualpath.cute_kernels.grouped_gemm.sm80.stages import Stages

Words = Sequence[Int32]
Action = Callable[[], None]


@dataclass(frozen=True)
class Warp:
    stages: Stages
    first_token: Int32  # The first token of its first M tile, within the work tile.
    first_feature: Int32
    acc: cute.Tensor  # Indexed by (value within an MMA, N tile, M tile).
    prefetched: cute.Tensor  # Operands loaded for the next step, with four words per `ldmatrix`.

    @classmethod
    def create(cls, stages: Stages) -> "Warp":
        config, index = stages.config, cute.arch.thread_idx()[0] >> 5
        across, m_tiles = WARPS // config.warps_down, config.m_tiles(config.tokens)
        return cls(
            stages,
            (index >> across.bit_length() - 1) * MMA_ROWS,
            (index & across - 1) * config.warp_features,
            cute.make_rmem_tensor((4, config.warp_features // 8, m_tiles), Float32),
            cute.make_rmem_tensor((4, config.warp_features // 16 + m_tiles), Int32),
        )

    @property
    def config(self) -> GemmConfig:
        return self.stages.config

    def begin(self) -> None:
        mma.clear(self.acc)

    def step(self, stage: Int32, step: Int32, m_tiles: int, start_load: Action) -> None:
        """Runs a stage's MMAs, and at some point calls `start_load`."""
        raise NotImplementedError

    def finish(self, m_tiles: int) -> None:
        """Runs after the last step, when it may no longer read shared memory."""

    def store(self, tile: WorkTile) -> None:
        config, args, lane = self.config, self.stages.args, ptx.lane_idx_volatile()
        dtype, features = element_type(config.dtype), args.problem.features
        first_row, rows = result_rows(config, args, tile)
        token = self.first_token + (lane >> 2)
        feature = tile.feature + self.first_feature + mma.joined_column(lane)
        corner = args.out + 2 * (Int64(first_row + token) * Int64(features) + Int64(feature))
        hook = self._hook(tile)
        results = [hook.apply(self._fragment(i)) for i in range(config.m_tiles(config.tokens))]
        for m_tile, values in enumerate(results):
            for half in range(2):
                lower = self._m_tile_token(m_tile) + 8 * half
                for n_tile in range(0, config.warp_features // 8, 2):
                    firsts = (4 * n + 2 * half for n in (n_tile, n_tile + 1))
                    pairs = (ptx.pack_pair(values[i], values[i + 1], dtype) for i in firsts)
                    inside = (lower < rows - token) & (8 * n_tile < features - feature)
                    address = corner + Int64(features) * (2 * lower) + 16 * n_tile
                    ptx.store_if(inside, address, 8, mma.join_pairs(*pairs))

    @property
    def _mma_dtype(self) -> torch.dtype:
        return self.config.dtype

    def _hook(self, tile: WorkTile) -> AccumulatorHook:
        return AccumulatorHook.load(self.config, self.stages.args, tile)

    def _m_tile_token(self, m_tile: int) -> int:
        return m_tile * MMA_ROWS * self.config.warps_down

    def _line(self, feature: int) -> int:
        """Returns how far past `first_feature` a stage holds one of this warp's features."""
        return feature

    def _fragment(self, m_tile: int) -> Fragment:
        n_tiles = range(self.config.warp_features // 8)
        values = [self.acc[i, n_tile, m_tile] for n_tile in n_tiles for i in range(4)]
        return Fragment(values, self.first_token + self._m_tile_token(m_tile), self.first_feature)

    def _mma(self, a: Words, b: Words, n_tile: int, m_tile: int) -> None:
        dtype, c = self._mma_dtype, [self.acc[i, n_tile, m_tile] for i in range(4)]
        for i, value in enumerate(mma.mma_sync(a, b, c, dtype, dtype)):
            self.acc[i, n_tile, m_tile] = value

    def _read_tokens(self, stage: Int32, m_tile: int, k_block: int) -> list[Int32]:
        return self.stages.tokens.read(
            stage, self.first_token, self._m_tile_token(m_tile), k_block, True
        )

    def _read_weights(self, stage: Int32, k_block: int) -> list[list[Int32]]:
        read, lines = self.stages.weights.read, range(0, self.config.warp_features, 16)
        return [read(stage, self.first_feature, self._line(i), k_block, False) for i in lines]


def b_operands(reads: Sequence[Words]) -> list[Words]:
    return [words[first : first + 2] for words in reads for first in (0, 2)]


class PlainWarp(Warp):
    """Loads operands one K block ahead, so a stage's last MMAs overlap the next one's barrier."""

    def begin(self) -> None:
        super().begin()
        mma.clear(self.prefetched)

    def step(self, stage: Int32, step: Int32, m_tiles: int, start_load: Action) -> None:
        reads = self._prefetched(m_tiles)
        for k_block in range(self.config.tile_k // 16):
            ahead = self._read_weights(stage, k_block)
            ahead += [self._read_tokens(stage, m_tile, k_block) for m_tile in range(m_tiles)]
            self._gemm(reads, m_tiles)
            reads = ahead
            if k_block == 0:
                start_load()
        for index, words in enumerate(reads):
            for i, word in enumerate(words):
                self.prefetched[i, index] = word

    def finish(self, m_tiles: int) -> None:
        self._gemm(self._prefetched(m_tiles), m_tiles)

    def _prefetched(self, m_tiles: int) -> list[list[Int32]]:
        count = self.config.warp_features // 16 + m_tiles
        return [[self.prefetched[i, index] for i in range(4)] for index in range(count)]

    def _gemm(self, reads: Sequence[Words], m_tiles: int) -> None:
        weights, tokens = reads[:-m_tiles], reads[-m_tiles:]
        for m_tile, a in enumerate(tokens):
            for n_tile, b in enumerate(b_operands(weights)):
                self._mma(a, b, n_tile, m_tile)


class DecodingWarp(Warp):
    def step(self, stage: Int32, step: Int32, m_tiles: int, start_load: Action) -> None:
        config, dtype = self.config, element_type(self.config.dtype)
        start_load()
        lines = map(self._line, range(0, config.warp_features, 8))
        quarters = [self._read_quarter(stage, step, line) for line in lines]
        pairs = [decoding.decode(config.storage, *quarter, dtype) for quarter in quarters]
        for k_block in range(config.tile_k // 16):
            for m_tile in range(m_tiles):
                a = self._read_tokens(stage, m_tile, k_block)
                for n_tile, decoded in enumerate(pairs):
                    self._mma(a, decoded[2 * k_block : 2 * k_block + 2], n_tile, m_tile)

    def _read_quarter(self, stage: Int32, step: Int32, line: int) -> tuple[Words, Words]:
        """Returns this thread's quarter of a row of weights, and the factors of its blocks."""
        config, panel, lane = self.config, self.stages.weights, cute.arch.lane_idx()
        row, size, words = self.first_feature + (lane >> 2), config.weight_row_bytes // 4, []
        for byte in range(0, size, 16):
            offset = panel.offset(row, (lane & 3) * size + byte) + line * panel.row_bytes
            words += ptx.load_shared(stage + offset, min(size, 16))
        scales = stage + panel.end + (row + line) * 4 * config.scale_words
        return words, decoding.read_factors(config, scales, step, element_type(config.dtype))


class BlockFP8Warp(Warp):
    """Each step's MMAs start from 0, and their result is scaled into the FP32 accumulators."""

    def step(self, stage: Int32, step: Int32, m_tiles: int, start_load: Action) -> None:
        config, lane = self.config, cute.arch.lane_idx()
        start_load()
        k_blocks, n_tiles = range(config.tile_k // 32), range(config.warp_features // 8)
        weights = [b_operands(self._read_weights(stage, k_block)) for k_block in k_blocks]
        token_scales = stage + self.stages.weights.end
        feature_scales = token_scales + 4 * config.tokens
        if config.scale_per_feature:
            feature_scales += 4 * (self.first_feature + 2 * (lane & 3))
            columns = [
                ptx.load_shared_floats(feature_scales + 32 * n_tile, 2) for n_tile in n_tiles
            ]
        else:
            (square,) = ptx.load_shared_floats(feature_scales, 1)
        for m_tile in range(m_tiles):
            partial = self._gemm(stage, m_tile, weights)
            token = self.first_token + self._m_tile_token(m_tile) + (lane >> 2)
            rows = [ptx.load_shared_floats(token_scales + 4 * (token + i), 1)[0] for i in (0, 8)]
            if not config.scale_per_feature:
                rows = [scale * square for scale in rows]
            for n_tile in n_tiles:
                for i, term in enumerate(partial[n_tile]):
                    term = term * columns[n_tile][i % 2] if config.scale_per_feature else term
                    self.acc[i, n_tile, m_tile] = ptx.fma(
                        term, rows[i // 2], self.acc[i, n_tile, m_tile]
                    )

    def _gemm(
        self, stage: Int32, m_tile: int, weights: Sequence[Sequence[Words]]
    ) -> list[list[Float32]]:
        storage = self.config.storage
        dtypes = storage.activations.element_type.dtype, storage.weights.element_type.dtype
        partial = [[Float32(0)] * 4 for _ in weights[0]]
        for k_block, operands in enumerate(weights):
            a = self._read_tokens(stage, m_tile, k_block)
            partial = [
                mma.mma_sync(a, b, acc, *dtypes) for b, acc in zip(operands, partial, strict=True)
            ]
        return partial


def create(stages: Stages) -> Warp:
    storage = stages.config.storage
    kind = BlockFP8Warp if storage.fp8_mma else DecodingWarp if storage.decoded else PlainWarp
    return kind.create(stages)
