"""A warp of the warp-MMA kernel: bands of 16 tokens by its share of a tile's features.

Tokens are the A operand, and weights the B operand. There is a class for each kind of weights.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cutlass import Float32, Int32, Int64, cute

from dualpath.cute_kernels.common import mma, ptx
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.grouped_gemm.common import decoding
from dualpath.cute_kernels.grouped_gemm.common.scheduler import Tile, result_rows
from dualpath.cute_kernels.grouped_gemm.sm80.config import BAND_ROWS, WARPS, GemmConfig
from dualpath.cute_kernels.grouped_gemm.sm80.stages import Stages

Words = Sequence[Int32]
Action = Callable[[], None]


@dataclass(frozen=True)
class Warp:
    stages: Stages
    first_token: Int32  # of its first band, within the tile
    first_feature: Int32
    sums: cute.Tensor  # (four of one instruction, eight features, band)
    held: cute.Tensor  # operands that wait for the next step: four words to a read

    @classmethod
    def create(cls, stages: Stages) -> "Warp":
        config, index = stages.config, cute.arch.thread_idx()[0] >> 5
        across, bands = WARPS // config.warps_down, config.bands(config.tokens)
        return cls(
            stages,
            (index >> across.bit_length() - 1) * BAND_ROWS,
            (index & across - 1) * config.warp_features,
            cute.make_rmem_tensor((4, config.warp_features // 8, bands), Float32),
            cute.make_rmem_tensor((4, config.warp_features // 16 + bands), Int32),
        )

    @property
    def config(self) -> GemmConfig:
        return self.stages.config

    def begin(self) -> None:
        mma.clear(self.sums)

    def step(self, stage: Int32, step: Int32, bands: int, start_load: Action) -> None:
        """Adds a stage's products, and at some point calls `start_load`."""
        raise NotImplementedError

    def finish(self, bands: int) -> None:
        """After the last step. It may not read shared memory."""

    def store(self, tile: Tile) -> None:
        config, args, lane = self.config, self.stages.args, ptx.lane_idx_volatile()
        dtype, features = element_type(config.dtype), args.problem.features
        first_row, rows = result_rows(config, args, tile)
        token = self.first_token + (lane >> 2)
        feature = tile.feature + self.first_feature + mma.joined_column(lane)
        corner = args.out + 2 * (Int64(first_row + token) * Int64(features) + Int64(feature))
        if config.storage.tensor_scale:
            gain = decoding.nvfp4_gain(args.amax, tile.group, dtype)
            for i in range(cute.size(self.sums)):
                self.sums[i] *= gain
        for band in range(config.bands(config.tokens)):
            for half in range(2):
                lower = self._band_token(band) + 8 * half
                for eight in range(0, config.warp_features // 8, 2):
                    fours = self._four(eight, band), self._four(eight + 1, band)
                    pairs = (ptx.pack_pair(x[2 * half], x[2 * half + 1], dtype) for x in fours)
                    inside = (lower < rows - token) & (8 * eight < features - feature)
                    address = corner + Int64(features) * (2 * lower) + 16 * eight
                    ptx.store_if(inside, address, 8, mma.join_pairs(*pairs))

    def _band_token(self, band: int) -> int:
        return band * BAND_ROWS * self.config.warps_down

    def _four(self, eight: int, band: int) -> list[Float32]:
        return [self.sums[i, eight, band] for i in range(4)]

    def _add(self, a: Words, b: Words, eight: int, band: int) -> None:
        dtype = self.config.dtype
        for i, value in enumerate(mma.mma_sync(a, b, self._four(eight, band), dtype, dtype)):
            self.sums[i, eight, band] = value

    def _read_tokens(self, stage: Int32, band: int, piece: int) -> list[Int32]:
        return self.stages.tokens.read(stage, self.first_token, self._band_token(band), piece, True)

    def _read_weights(self, stage: Int32, piece: int) -> list[list[Int32]]:
        read, lines = self.stages.weights.read, range(0, self.config.warp_features, 16)
        return [read(stage, self.first_feature, line, piece, False) for line in lines]


def _each_eight(reads: Sequence[Words]) -> list[Words]:
    return [words[first : first + 2] for words in reads for first in (0, 2)]


class PlainWarp(Warp):
    """Operands are read a piece ahead. So a stage's last products cover the next one's barrier."""

    def begin(self) -> None:
        super().begin()
        mma.clear(self.held)

    def step(self, stage: Int32, step: Int32, bands: int, start_load: Action) -> None:
        reads = self._held(bands)
        for piece in range(self.config.depth // 16):
            ahead = self._read_weights(stage, piece)
            ahead += [self._read_tokens(stage, band, piece) for band in range(bands)]
            self._multiply(reads, bands)
            reads = ahead
            if piece == 0:
                start_load()
        for index, words in enumerate(reads):
            for i, word in enumerate(words):
                self.held[i, index] = word

    def finish(self, bands: int) -> None:
        self._multiply(self._held(bands), bands)

    def _held(self, bands: int) -> list[list[Int32]]:
        count = self.config.warp_features // 16 + bands
        return [[self.held[i, index] for i in range(4)] for index in range(count)]

    def _multiply(self, reads: Sequence[Words], bands: int) -> None:
        for band, a in enumerate(reads[-bands:]):
            for eight, b in enumerate(_each_eight(reads[:-bands])):
                self._add(a, b, eight, band)


class DecodingWarp(Warp):
    def step(self, stage: Int32, step: Int32, bands: int, start_load: Action) -> None:
        config, dtype = self.config, element_type(self.config.dtype)
        start_load()
        quarters = [self._read_quarter(stage, step, i) for i in range(0, config.warp_features, 8)]
        pairs = [decoding.decode(config.storage, *quarter, dtype) for quarter in quarters]
        for piece in range(config.depth // 16):
            for band in range(bands):
                a = self._read_tokens(stage, band, piece)
                for eight, decoded in enumerate(pairs):
                    self._add(a, decoded[2 * piece : 2 * piece + 2], eight, band)

    def _read_quarter(self, stage: Int32, step: Int32, line: int) -> tuple[Words, Words]:
        """This thread's quarter of a row of weights, and the factors of its blocks."""
        config, panel, lane = self.config, self.stages.weights, cute.arch.lane_idx()
        row, size, words = self.first_feature + (lane >> 2), config.weight_row_bytes // 4, []
        for byte in range(0, size, 16):
            offset = panel.offset(row, (lane & 3) * size + byte) + line * panel.row_bytes
            words += ptx.load_shared(stage + offset, min(size, 16))
        scales = stage + panel.end + (row + line) * 4 * config.scale_words
        return words, decoding.read_factors(config, scales, step, element_type(config.dtype))


class BlockFP8Warp(Warp):
    """Each step's product starts from 0, and is added to the FP32 sums with its scales."""

    def step(self, stage: Int32, step: Int32, bands: int, start_load: Action) -> None:
        config, lane = self.config, cute.arch.lane_idx()
        start_load()
        pieces, eights = range(config.depth // 32), range(config.warp_features // 8)
        weights = [_each_eight(self._read_weights(stage, piece)) for piece in pieces]
        token_scales = stage + self.stages.weights.end
        feature_scales = token_scales + 4 * config.tokens
        if config.scale_per_feature:
            feature_scales += 4 * (self.first_feature + 2 * (lane & 3))
            columns = [ptx.load_shared_floats(feature_scales + 32 * eight, 2) for eight in eights]
        else:
            (square,) = ptx.load_shared_floats(feature_scales, 1)
        for band in range(bands):
            products = self._multiply(stage, band, weights)
            token = self.first_token + self._band_token(band) + (lane >> 2)
            rows = [ptx.load_shared_floats(token_scales + 4 * (token + i), 1)[0] for i in (0, 8)]
            if not config.scale_per_feature:
                rows = [scale * square for scale in rows]
            for eight in eights:
                for i, term in enumerate(products[eight]):
                    term = term * columns[eight][i % 2] if config.scale_per_feature else term
                    self.sums[i, eight, band] = ptx.fma(
                        term, rows[i // 2], self.sums[i, eight, band]
                    )

    def _multiply(
        self, stage: Int32, band: int, weights: Sequence[Sequence[Words]]
    ) -> list[list[Float32]]:
        storage = self.config.storage
        dtypes = storage.activations.element_type.dtype, storage.weights.element_type.dtype
        products = [[Float32(0)] * 4 for _ in weights[0]]
        for piece, operands in enumerate(weights):
            a = self._read_tokens(stage, band, piece)
            products = [
                mma.mma_sync(a, b, sums, *dtypes)
                for b, sums in zip(operands, products, strict=True)
            ]
        return products


def create(stages: Stages) -> Warp:
    storage = stages.config.storage
    kind = BlockFP8Warp if storage.fp8_mma else DecodingWarp if storage.decoded else PlainWarp
    return kind.create(stages)
