"""Loads the warp-MMA kernel's operands into shared memory, and reads them as MMA fragments."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Int64, Uint32, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.grouped_gemm.common import scales
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments, Operand
from dualpath.cute_kernels.grouped_gemm.common.memory import Region
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile, count_steps
from dualpath.cute_kernels.grouped_gemm.common.setup import SetupKernel
from dualpath.cute_kernels.grouped_gemm.sm80.config import THREADS, GemmConfig

_CHUNK = 16  # Bytes per `cp.async`, and per row of a matrix that `ldmatrix` reads.
_BANK_BYTES = 128


@dataclass(frozen=True)
class Panel:
    """One operand's part of a stage. Its rows are tokens or features, or K if `transposed`."""

    start: int
    lines: int  # The number of tokens or features.
    line_bytes: int
    transposed: bool

    @property
    def rows(self) -> int:
        return self.line_bytes // 2 if self.transposed else self.lines

    @property
    def row_bytes(self) -> int:
        return 2 * self.lines if self.transposed else self.line_bytes

    @property
    def end(self) -> int:
        return self.start + self.rows * self.row_bytes

    def offset(self, row: Int32, byte: Int32) -> Int32:
        """Swizzles chunks, so that the same chunk of eight rows lies in different banks."""
        rows_per_phase = max(_BANK_BYTES // self.row_bytes, 1)
        phase = divide(row & 7, rows_per_phase)
        return self.start + row * self.row_bytes + (byte ^ phase * _CHUNK)

    def start_load(self, stage: Int32, source: Region, step: Int32, l2_prefetch: int = 128) -> None:
        """Starts loading a step's panel. What lies outside `source` arrives as zeros."""
        thread, chunks = Uint32(cute.arch.thread_idx()[0]), self.row_bytes // _CHUNK
        row, byte = Int32(thread // chunks), Int32(thread % chunks) * _CHUNK
        along_k = (step * self.rows, 0) if self.transposed else (0, step * self.row_bytes)
        mine = source.moved(row, byte).moved(*along_k)
        rows, target = ptx.select(mine.bytes > 0, mine.rows, 0), stage + self.offset(row, byte)
        for lower in range(0, self.rows, THREADS // chunks):
            address = mine.address + lower * mine.row_stride
            ptx.cp_async_if(lower < rows, target + lower * self.row_bytes, address, l2_prefetch)

    def read(self, stage: Int32, first: Int32, line: int, k_block: int, as_a: bool) -> list[Int32]:
        """Loads 16 lines from `first + line` on, by the 32 bytes of `k_block`.

        That is one A operand, or two B operands. `first` and `line` must have no set bit in common.
        """
        lane = cute.arch.lane_idx()
        if as_a != self.transposed:
            row, byte = lane & 15, lane & 16
        else:
            row, byte = (lane & 7) + ((lane & 16) >> 1), (lane & 8) << 1
        if self.transposed:
            mine, lower, right = self.offset(row, 2 * first + byte), 16 * k_block, 2 * line
        else:
            mine, lower, right = self.offset(first + row, byte), line, 32 * k_block
        further = lower * self.row_bytes + right // _BANK_BYTES * _BANK_BYTES
        return ptx.ldmatrix(stage + (mine ^ right % _BANK_BYTES) + further, self.transposed)


@dataclass(frozen=True)
class Stages:
    config: GemmConfig
    args: Arguments
    base: Int32
    tokens: Panel
    weights: Panel  # The scales follow this panel.

    @classmethod
    def allocate(cls, shared: Any, config: GemmConfig, args: Arguments) -> "Stages":
        base = shared.allocate(config.stages * config.stage_bytes, _BANK_BYTES).toint()
        return cls(config, args, Int32(base), *cls.panels(config))

    @classmethod
    def panels(cls, config: GemmConfig) -> tuple[Panel, Panel]:
        tokens = Panel(0, config.tokens, config.token_row_bytes, config.order == "gradient")
        weights = Panel(
            tokens.end, config.features, config.weight_row_bytes, config.order != "rows"
        )
        return tokens, weights

    def of(self, step: Int32) -> Int32:
        return self.base + Int32(Uint32(step) % self.config.stages) * self.config.stage_bytes

    def steps(self, tile: WorkTile) -> Int32:
        return count_steps(self.config, self.args, tile)

    @cute.jit
    def start_tile(self, tile: WorkTile) -> None:
        """Fills all stages but one, which the first step fills. Every stage must be free."""
        if tile.group >= 0:
            for step in cutlass.range(self.config.stages - 1, unroll=1):
                self.start_load(tile, step)

    def start_load(self, tile: WorkTile, step: Int32) -> None:
        """A step past the last gets zeros, which spares the main loop a branch."""
        stage, (tokens, weights) = self.of(step), self._sources(tile)
        self.tokens.start_load(stage, tokens, step)
        self.weights.start_load(stage, weights, step)
        if self.config.scale_bytes:
            self._start_scales(tile, step, stage + self.weights.end)
        ptx.cp_async_commit_group()

    def _sources(self, tile: WorkTile) -> tuple[Region, Region]:
        config, args = self.config, self.args
        features, columns = args.problem.features, args.problem.columns

        def group_rows(operand: Operand, row_bytes: Int32) -> Region:
            address = operand.address + Int64(tile.row) * operand.row_stride
            return Region(address, operand.row_stride, tile.rows, row_bytes)

        if config.order == "gradient":
            return (
                group_rows(args.tokens, 2 * columns).moved(0, 2 * tile.column),
                group_rows(args.weights, 2 * features).moved(0, 2 * tile.feature),
            )
        tokens = group_rows(args.tokens, columns * (config.token_row_bytes // config.tile_k))
        if config.storage.decoded:
            reordered = SetupKernel(config.storage, config.tile_k).reordered(args)
            tokens = group_rows(reordered, Int32(reordered.row_stride))
        address, row_stride, group_stride = args.weights
        matrix = address + Int64(tile.group) * group_stride, row_stride
        if config.order == "columns":
            return tokens, Region(*matrix, columns, 2 * features).moved(0, 2 * tile.feature)
        row_bytes = divide(columns * (2 * config.weight_row_bytes // config.tile_k), 2)
        return tokens, Region(*matrix, features, row_bytes).moved(tile.feature, 0)

    @cute.jit
    def _start_scales(self, tile: WorkTile, step: Int32, target: Int32) -> None:
        config, args, warp = self.config, self.args, cute.arch.thread_idx()[0] >> 5
        if step < self.steps(tile):
            if cutlass.const_expr(config.storage.decoded):
                if 32 * warp < config.features:
                    share = tile._replace(feature=tile.feature + 32 * warp)
                    words = config.scale_words
                    column, place = step * config.tile_k, target + 32 * warp * 4 * words
                    scales.copy_decoded_scales(
                        args, config.storage, share, column, (32, words), place
                    )
            elif warp == 0:
                scales.copy_token_scales(args, tile, step, config.tokens, target)
            elif warp == 1:
                count, after = config.feature_scales, target + 4 * config.tokens
                scales.copy_feature_scales(args, config.storage, tile, step, count, after)
