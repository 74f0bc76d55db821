"""A warp that multiplies MXFP8 or NVFP4 operands as they are."""

from collections.abc import Callable, Sequence

from cutlass import Int32, cute

from dualpath.cute_kernels.common import mma, ptx
from dualpath.cute_kernels.grouped_gemm.sm80.mainloop import Action, Warp, Words, b_operands
from dualpath.cute_kernels.grouped_gemm.sm120.stages import Stages
from dualpath.specs.scale_layout import TILE_BLOCKS

_K_BLOCK_BYTES = 32


class BlockScaledWarp(Warp):
    """The scales take the registers that loading a K block ahead would need."""

    stages: Stages

    def step(self, stage: Int32, step: Int32, m_tiles: int, start_load: Action) -> None:
        config, lane = self.config, cute.arch.lane_idx()
        token = self.first_token + (lane >> 2) + 8 * (lane & 1)
        feature = config.tokens + self.first_feature + (lane >> 2)
        for k_block in range(config.weight_row_bytes // _K_BLOCK_BYTES):
            of_a, of_b = (self._scales(stage, step, k_block, line) for line in (token, feature))
            tokens = [
                (self._read_tokens(stage, m_tile, k_block), of_a(self._m_tile_token(m_tile)))
                for m_tile in range(m_tiles)
            ]
            for line in range(0, config.warp_features, 16):
                words = self.stages.weights.read(stage, self.first_feature, line, k_block, False)
                for n_tile, b in enumerate(b_operands([words]), line // 8):
                    self._multiply(tokens, b, of_b(8 * n_tile), n_tile)
            if k_block == 0:  # By now the tensor cores have work.
                start_load()

    def _multiply(
        self, tokens: Sequence[tuple[Words, Int32]], b: Words, b_scales: Int32, n_tile: int
    ) -> None:
        storage = self.config.storage
        elements = storage.activations.element, storage.weights.element
        for m_tile, (a, a_scales) in enumerate(tokens):
            c = [self.acc[i, n_tile, m_tile] for i in range(4)]
            for i, value in enumerate(
                mma.mma_block_scaled(a, b, c, (a_scales, b_scales), *elements)
            ):
                self.acc[i, n_tile, m_tile] = value

    def _scales(
        self, stage: Int32, step: Int32, k_block: int, line: Int32
    ) -> Callable[[int], Int32]:
        """Returns a reader for the lines from `line` on. NVFP4 has a word, and MXFP8 a byte."""
        weights = self.config.storage.weights
        if weights.per_byte == 2:
            address, size = self.stages.scale_address(stage, k_block, line), 4
        else:
            first = step * (self.config.tile_k // weights.block) & TILE_BLOCKS - 1
            address, size = self.stages.scale_address(stage, 0, line) + first + k_block, 1
        return lambda lower: ptx.load_shared(address + 4 * lower, size)[0]
