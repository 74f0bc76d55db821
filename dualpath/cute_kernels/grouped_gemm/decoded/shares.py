"""A thread's share of a stage, on its way from global memory through registers to a panel.

Each share has 32 elements. Panels are K-major, so data that is stored in place is transposed here.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.grouped_gemm.common import decoding
from dualpath.cute_kernels.grouped_gemm.common.block_scaled import Scales
from dualpath.cute_kernels.grouped_gemm.common.memory import Region
from dualpath.cute_kernels.grouped_gemm.sm80.stages import Panel
from dualpath.specs.grouped_gemm import Storage
from dualpath.specs.scale_layout import scale_offset

LINES = 128  # The block's threads cover this many lines of a stage with one share each.
_ELEMENTS = 32
_TILE_K = 64


@dataclass(frozen=True)
class Share:
    """Half of one line's step."""

    data: Region
    scales: Scales
    panel: Panel
    first_line: int
    words: cute.Tensor  # The data that was fetched last, and then a scale in each word.

    @classmethod
    def create(cls, data: Region, scales: Scales, panel: Panel, first_line: int) -> "Share":
        encoding = scales.encoding
        kind = InPlaceShare if encoding.columnwise and not encoding.transposes else Share
        return kind(data, scales, panel, first_line, cute.make_rmem_tensor(12, Int32))

    def fetch(self, step: Int32) -> None:
        """Starts the loads. What lies outside the operand becomes zeros."""
        encoding, (line, first) = self.scales.encoding, self._corner()
        first += step * _TILE_K
        mine = self.data.moved(line, first >> encoding.per_byte - 1)
        words = []
        for byte in range(0, _ELEMENTS // encoding.per_byte, 16):
            words += ptx.load_if((mine.rows > 0) & (byte < mine.bytes), mine.address + byte, 16)
        for element in range(0, _ELEMENTS, encoding.block):
            words += self._load_scales(line, first + element, 1)
        self._hold(words)

    def write(self, stage: Int32) -> None:
        """Decodes what was fetched last."""
        encoding, (line, first) = self.scales.encoding, self._corner()
        count = _ELEMENTS // (4 * encoding.per_byte)
        scales = self.words[count]
        if encoding.block < _ELEMENTS:
            scales |= self.words[count + 1] << 8
        pairs = self._decode([self.words[i] for i in range(count)], scales)
        for chunk in range(4):
            place = stage + self.panel.offset(line, 2 * first + 16 * chunk)
            ptx.store_shared(place, pairs[4 * chunk : 4 * chunk + 4])

    def _corner(self) -> tuple[Int32, Int32]:
        """Returns the share's first line, and its first element of a step."""
        thread = cute.arch.thread_idx()[0]
        return self.first_line + (thread >> 1), (thread & 1) * _ELEMENTS

    def _hold(self, words: list[Int32]) -> None:
        for i, word in enumerate(words):
            self.words[i] = word

    def _load_scales(self, line: Int32, element: Int32, lines: int) -> list[Int32]:
        """Loads an element's scale in each of a few lines, which lie in one run of 32."""
        scales, encoding = self.scales, self.scales.encoding
        layout = encoding.scale_layout(encoding.columnwise)

        def offset(line: Any, block: Any) -> Any:
            return scale_offset(layout, line, block, scales.first_line + scales.lines, scales.depth)

        # The two parts are apart, so that the line's leaves the main loop.
        address = scales.address + offset(Int64(scales.first_line + line), 0)
        address += offset(0, Int64(element >> encoding.block.bit_length() - 1))
        exists = (line < scales.lines) & (element < scales.live_depth)
        apart = scale_offset(layout, 1, 0, 0, 0)
        return [ptx.load_if(exists, address + i * apart, 1)[0] for i in range(lines)]

    def _decode(self, words: list[Int32], scales: Int32) -> list[Int32]:
        """NVFP4's pairs come in an order of their own, which is the same for both operands."""
        encoding, dtype = self.scales.encoding, cutlass.BFloat16
        factors = decoding.factors_of(encoding, [scales], _ELEMENTS // encoding.block, dtype)
        return decoding.decode(Storage(b=encoding), words, factors, dtype)


class InPlaceShare(Share):
    """Eight elements of each of four lines, from MXFP8 whose rows are K."""

    def fetch(self, step: Int32) -> None:
        line, first = self._corner()
        first += step * _TILE_K
        mine = self.data.moved(first, line)
        rows = ptx.select(mine.bytes > 0, mine.rows, 0)
        words = [ptx.load_if(i < rows, mine.address + i * mine.row_stride, 4)[0] for i in range(8)]
        self._hold(words + self._load_scales(line, first, 4))

    def write(self, stage: Int32) -> None:
        line, first = self._corner()
        halves = [_transposed([self.words[i + j] for j in range(4)]) for i in (0, 4)]
        for i, words in enumerate(zip(*halves, strict=True)):
            pairs = self._decode(list(words), self.words[8 + i])
            ptx.store_shared(stage + self.panel.offset(line + i, 2 * first), pairs)

    def _corner(self) -> tuple[Int32, Int32]:
        """A warp loads whole sectors, and any eight neighbours store to different banks."""
        thread = cute.arch.thread_idx()[0]
        line = 4 * (thread >> 2 & 7) + 32 * (thread >> 6)
        return self.first_line + line, 8 * (thread & 3) + (thread & 32)


def _transposed(rows: list[Int32]) -> list[Int32]:
    """Transposes four words of four bytes."""
    upper, lower = ([ptx.prmt(rows[i], rows[i + 1], x) for x in (0x5140, 0x7362)] for i in (0, 2))
    return [ptx.prmt(a, b, x) for a, b in zip(upper, lower, strict=True) for x in (0x5410, 0x7632)]
