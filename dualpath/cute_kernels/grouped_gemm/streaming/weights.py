"""Finds each step's weights and scales, and copies them to shared memory or to L2."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.control import repeat
from dualpath.cute_kernels.common.integers import clamp, divide, divide_up
from dualpath.cute_kernels.grouped_gemm.common.memory import Region
from dualpath.cute_kernels.grouped_gemm.sm80.config import THREADS
from dualpath.cute_kernels.grouped_gemm.sm80.stages import Panel
from dualpath.cute_kernels.grouped_gemm.streaming.arguments import StreamArguments
from dualpath.cute_kernels.grouped_gemm.streaming.config import (
    L2_LINE_BYTES,
    StreamConfig,
)
from dualpath.specs.scale_layout import scale_offset


class Place(NamedTuple):
    """A step, as its first feature and its number along K."""

    feature: Int32
    step: Int32


@dataclass(frozen=True)
class Weights:
    config: StreamConfig
    args: StreamArguments

    @property
    def panel(self) -> Panel:
        """It starts a stage, and the scales follow it."""
        config = self.config
        return Panel(0, config.features, config.weight_row_bytes, config.order == "columns")

    @property
    def k_steps(self) -> Int32:
        return divide_up(self.args.columns, self.config.tile_k)

    @property
    def tile_steps(self) -> Int32:
        return self.k_steps * divide_up(self.args.features, self.config.features)

    def place(self, position: Int32) -> Place:
        feature_tile = divide(position, self.k_steps)
        return Place(feature_tile * self.config.features, position - feature_tile * self.k_steps)

    def after(self, place: Place) -> Place:
        wraps = place.step + 1 == self.k_steps
        return Place(
            ptx.select(wraps, place.feature + self.config.features, place.feature),
            ptx.select(wraps, Int32(0), place.step + 1),
        )

    @cute.jit
    def prefetch(self, group: Int32, start: Int32, steps: Int32, thread: Int32) -> None:
        """Brings a run's first steps to L2. That is safe even while another kernel writes them."""
        place = self.place(start)
        for _ in cutlass.range(cutlass.min(steps, self.config.prefetched_steps), unroll=1):
            self._prefetch(group, place, thread)
            place = self.after(place)

    def start_load(self, stage: Int32, group: Int32, place: Place, in_words: bool) -> None:
        """What lies outside the group's matrix arrives as zeros."""
        source = self._feature_tile(group, place)
        if in_words:
            pieces = self.panel.end // 4
            repeat(
                cute.arch.thread_idx()[0],
                pieces,
                THREADS,
                lambda i: self._start_word(stage, source, place.step, i),
            )
        else:
            self.panel.start_load(stage, source, place.step, L2_LINE_BYTES)
        if self.config.storage.decoded:
            self._start_scales(stage, group, place)

    def _feature_tile(self, group: Int32, place: Place) -> Region:
        args, (address, row_stride, group_stride) = self.args, self.args.weights
        matrix = address + Int64(group) * group_stride, row_stride
        if self.panel.transposed:
            return Region(*matrix, args.columns, 2 * args.features).moved(0, 2 * place.feature)
        row_bytes = divide(args.columns, 8) * self.config.storage.weight_bits
        return Region(*matrix, args.features, row_bytes).moved(place.feature, 0)

    def _piece(self, source: Region, step: Int32, index: Int32, size: int) -> tuple[Region, Int32]:
        """Returns where a step's piece of `size` bytes comes from, and its offset in a stage."""
        panel = self.panel
        row, byte = divide(index * size, panel.row_bytes), index * size & panel.row_bytes - 1
        along_k = (step * panel.rows, 0) if panel.transposed else (0, step * panel.row_bytes)
        return source.moved(row, byte).moved(*along_k), panel.offset(row, byte)

    def _start_word(self, stage: Int32, source: Region, step: Int32, index: Int32) -> None:
        mine, offset = self._piece(source, step, index, 4)
        size = ptx.select((mine.rows > 0) & (mine.bytes > 0), Int32(4), 0)
        ptx.cp_async_word(stage + offset, mine.address, size)

    def _start_scales(self, stage: Int32, group: Int32, place: Place) -> None:
        thread = cute.arch.thread_idx()[0]
        target = stage + self.panel.end + thread * 4 * self.config.scale_words
        for i, (address, size) in enumerate(self.scale_words(group, place, thread)):
            ptx.cp_async_word(target + 4 * i, address, size)

    def _prefetch(self, group: Int32, place: Place, thread: Int32) -> None:
        source, size = self._feature_tile(group, place), self.panel.end // THREADS
        mine, _ = self._piece(source, place.step, thread, size)
        ptx.prefetch_l2_if((mine.rows > 0) & (mine.bytes > 0), mine.address)
        if self.config.storage.decoded:
            for address, size in self.scale_words(group, place, thread):
                ptx.prefetch_l2_if(size > 0, address)

    def scale_words(
        self, group: Int32, place: Place, thread: Int32
    ) -> Iterator[tuple[Int64, Int32]]:
        """Yields each word of scales of this thread's feature, and how many of its bytes exist.

        Other libraries leave the padding of scales undefined, so it is not read.
        """
        config, args, encoding = self.config, self.args, self.config.storage.weights
        feature, per_word = place.feature + thread, 4 // encoding.scale_bytes
        blocks = ptx.select(feature < args.features, divide_up(args.columns, encoding.block), 0)
        first = divide(place.step * config.tile_k, per_word * encoding.block) * per_word
        line, layout = group * args.scale_lines + feature, encoding.scale_layout(False)
        for block in (first + i * per_word for i in range(config.scale_words)):
            offset = scale_offset(
                layout, Int64(line), Int64(block), args.groups * args.scale_lines, args.columns
            )
            size = clamp((blocks - block) * encoding.scale_bytes, 4)
            yield args.scales + offset * encoding.scale_bytes, size
