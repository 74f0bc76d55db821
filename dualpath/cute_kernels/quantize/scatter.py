"""Quantizes each token once, and writes it to the rows of all its choices.

Gathering would read it from L2 once for each choice, which takes as long as the writes do.
"""

import functools
from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, cute

from dualpath.cute_kernels.common import elements, lanes, ptx, scales
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.common.integers import divide, divide_up
from dualpath.cute_kernels.jit.entry import entry_point_of
from dualpath.cute_kernels.quantize.arguments import ScatterArguments
from dualpath.cute_kernels.quantize.config import SCATTER_WIDTH, ScatterConfig

_THREADS, _STRIP_LANES, _LOADS_AHEAD = 256, 8, 4
_STRIPS = _THREADS // _STRIP_LANES


@dataclass(frozen=True)
class ScatterKernel:
    config: ScatterConfig

    @cute.jit
    def __call__(self, args: ScatterArguments, stream: CUstream) -> None:
        blocks = divide_up(args.tokens * args.strips, _STRIPS)
        self.quantize_and_scatter(args).launch(
            grid=[blocks, 1, 1], block=[_THREADS, 1, 1], stream=stream
        )

    @cute.kernel
    def quantize_and_scatter(self, args: ScatterArguments) -> None:
        thread = cute.arch.thread_idx()[0]
        index = cute.arch.block_idx()[0] * _STRIPS + divide(thread, _STRIP_LANES)
        token = divide(index, args.strips)
        strip = index - token * args.strips
        column = SCATTER_WIDTH * (_STRIP_LANES * strip + (thread & _STRIP_LANES - 1))
        exists = (token < args.tokens) & (column < args.columns)
        end = ptx.load_if(True, args.end, 4)[0]
        words, scale = self._quantized(args, exists, token, column)
        for first in cutlass.range(0, args.top_k, _LOADS_AHEAD, unroll=1):
            self._write(args, exists, (token, first), column, end, [scale, *words])

    def _quantized(
        self, args: ScatterArguments, exists: Any, token: Int32, column: Int32
    ) -> tuple[list[Int32], Int32]:
        dtype = self.config.dtype
        source = args.x.address + 2 * elements.matrix_offset(token, column, args.x.row_stride)
        pairs = [word for at in (0, 16) for word in ptx.load_if(exists, source + at, 16)]
        larger = functools.partial(ptx.larger_magnitudes, dtype=element_type(dtype))
        largest = lanes.reduce(
            functools.reduce(larger, pairs), larger, lanes.neighbours(_STRIP_LANES)
        )
        magnitudes = map(ptx.magnitude, elements.widen([largest], dtype))
        amax = functools.reduce(cute.arch.fmax, magnitudes, Float32(0))
        scale = scales.from_amax(self.config.encoding, amax)
        factor = scales.encoding_factor(self.config.encoding, scale)
        return elements.to_fp8([x * factor for x in elements.widen(pairs, dtype)], False), scale

    def _write(
        self,
        args: ScatterArguments,
        exists: Any,
        choice: tuple[Int32, Int32],
        column: Int32,
        end: Int32,
        quantized: list[Int32],
    ) -> None:
        """Writes a few of a token's choices. Rows from `end` on have no expert, and get zeros."""
        (token, first), block = choice, self.config.encoding.block
        address = args.rows + 4 * elements.matrix_offset(token, first, args.top_k)
        wanted = [exists & (first + i < args.top_k) for i in range(_LOADS_AHEAD)]
        rows = [ptx.load_if(own, address + 4 * i, 4)[0] for i, own in enumerate(wanted)]
        for own, row in zip(wanted, rows, strict=True):
            scale, *words = (ptx.select(row < end, word, 0) for word in quantized)
            ptx.store_if(
                own, args.data + elements.matrix_offset(row, column, args.columns), 16, words
            )
            place = elements.matrix_offset(divide(column, block), row, args.tokens * args.top_k)
            ptx.store_if(own & ((column & block - 1) == 0), args.scales + 4 * place, 4, [scale])


def entry_point(config: ScatterConfig) -> tuple[Any, ...]:
    return entry_point_of(ScatterKernel(config), ScatterArguments)
