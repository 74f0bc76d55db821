"""Applies the activation, or its gradient, to a tile's rounded results during the next tile.

A consumer warpgroup transposes its results into shared memory. After issuing each step's MMAs, it
takes a few rows from there, a vector to a thread, and writes whole lines of global memory.
"""

from dataclasses import dataclass
from operator import add
from typing import ClassVar

import cutlass
import torch
from cutlass import Float32, Int32, Int64, cute

from dualpath.cute_kernels.common import elements, lanes, ptx
from dualpath.cute_kernels.common.control import when
from dualpath.cute_kernels.common.integers import divide, divide_up
from dualpath.cute_kernels.common.panels import PANEL, chunk_offset
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile
from dualpath.cute_kernels.grouped_gemm.common.tma import write_transposed
from dualpath.cute_kernels.grouped_gemm.moe.common.config import VECTOR
from dualpath.cute_kernels.grouped_gemm.moe.sm90.block import GateBlock
from dualpath.cute_kernels.grouped_gemm.moe.sm90.config import STRIPS

_THREADS = 128
# These are the next row of the layer, its place in the tile, and the warpgroup's hidden features.
_ROW, _ROWS_LEFT, _TOKEN, _FEATURE = range(4)


def _cleared(size: int) -> cute.Tensor:
    words = cute.make_rmem_tensor(max(size, 1), Int32)
    words.fill(0)
    return words


@dataclass(frozen=True)
class _RowEpilogue:
    ROW_THREADS: ClassVar[int]
    LOADED_WORDS: ClassVar[int] = 0

    block: GateBlock
    index: Int32  # The warpgroup's index.
    warp: Int32
    state: cute.Tensor
    held: cute.Tensor  # These are the pairs that shared memory has no room for yet.
    loaded: cute.Tensor  # These come from global memory, a step before they are used.

    @classmethod
    def create(cls, block: GateBlock, index: Int32, warp: Int32) -> "_RowEpilogue":
        held = STRIPS * (block.config.tokens - block.config.staged_tokens) // 4
        return cls(block, index, warp, _cleared(4), _cleared(held), _cleared(cls.LOADED_WORDS))

    def hold(self, tile: WorkTile, m_tiles: list[list[Int32]]) -> None:
        """Takes a tile's rounded results. The previous tile must have been stored."""
        config, state = self.block.config, self.state
        state[_ROW], state[_ROWS_LEFT], state[_TOKEN] = tile.row, tile.rows, Int32(0)
        state[_FEATURE] = self.block.first_hidden(tile, self.index)
        self._load_ahead()
        staged, each = config.staged_tokens // 4, (config.tokens - config.staged_tokens) // 4
        self._stage([pairs[:staged] for pairs in m_tiles])
        for m_tile, pairs in enumerate(m_tiles):
            for i in range(each):
                self.held[m_tile * each + i] = pairs[staged + i] if staged + i < len(pairs) else 0

    @cute.jit
    def store_all_but(self, steps: Int32) -> None:
        while self.state[_ROWS_LEFT] > steps * self._step_rows:
            self._step()

    def pause(self, steps: Int32) -> Int32:
        """How many of a tile's `steps` to pass between two of its own: 0, 1 or 3.

        One step of MMAs is too short to hide a load from DRAM.
        """
        needed = self.block.config.tokens // self._step_rows
        return Int32(steps >= 2 * needed) + 2 * Int32(steps >= 4 * needed)

    def store_one(self) -> None:
        when(self.state[_ROWS_LEFT] > 0, self._step)

    def finish(self) -> None:
        self.store_all_but(Int32(0))

    @property
    def _step_rows(self) -> int:
        return _THREADS // self.ROW_THREADS

    def _stage(self, m_tiles: list[list[Int32]]) -> None:
        self._sync()
        lane = ptx.lane_idx_volatile()
        for m_tile, pairs in enumerate(m_tiles):
            write_transposed(self._panel(m_tile), self.warp, lane, pairs)
        self._sync()

    def _stage_held(self) -> None:
        each = cute.size(self.held) // STRIPS
        self._stage([[self.held[m * each + i] for i in range(each)] for m in range(STRIPS)])

    def _sync(self) -> None:
        cute.arch.barrier(barrier_id=1 + self.index, number_of_threads=_THREADS)

    def _panel(self, m_tile: Int32 | int) -> Int32:
        staging = self.block.staging
        return staging.address(self.index) + m_tile * (staging.bytes // STRIPS)

    def _step(self) -> None:
        config, state = self.block.config, self.state
        self._store_rows()
        state[_ROW] += self._step_rows
        state[_ROWS_LEFT] -= self._step_rows
        state[_TOKEN] += self._step_rows
        self._load_ahead()
        if config.staged_tokens < config.tokens:
            when(state[_TOKEN] == config.staged_tokens, self._stage_held)

    def _own_vector(self) -> tuple[Int32, Int32]:
        """Returns this thread's row among a step's, and its hidden feature in the warpgroup's."""
        thread = 32 * self.warp + ptx.lane_idx_volatile()
        return divide(thread, self.ROW_THREADS), VECTOR * (thread & self.ROW_THREADS - 1)

    def _locate(self, lower: Int32, right: Int32) -> tuple[Int32, cutlass.Boolean]:
        """Returns the hidden feature, and whether both it and the row exist."""
        feature = self.state[_FEATURE] + right
        return feature, (lower < self.state[_ROWS_LEFT]) & (feature < self.block.hidden.inner)

    def _address(self, matrix: Int64, row_bytes: Int32, lower: Int32, byte: Int32) -> Int64:
        """Only the step's first row, which the whole warp shares, needs a 64-bit product."""
        first = matrix + Int64(self.state[_ROW]) * Int64(row_bytes)
        return ptx.add_scaled(first, lower * row_bytes + byte)

    def _operand_addresses(self, matrix: Int64, lower: Int32, feature: Int32) -> list[Int64]:
        """Locates the two vectors in the preactivation, or in its gradient."""
        inner = self.block.hidden.inner
        columns = self.block.gate.operand_columns(feature, inner)
        return [self._address(matrix, 4 * inner, lower, 2 * column) for column in columns]

    def _hidden_address(self, lower: Int32, feature: Int32) -> Int64:
        hidden = self.block.hidden
        return self._address(hidden.hidden, 2 * hidden.inner, lower, 2 * feature)

    def _read(self, lower: Int32, column: Int32) -> list[Int32]:
        """Reads a vector of results. The two M tiles' features count as lying side by side."""
        token = (self.state[_TOKEN] & self.block.config.staged_tokens - 1) + lower
        offset = chunk_offset(token, divide(column & PANEL - 1, VECTOR))
        return ptx.load_shared(self._panel(divide(column, PANEL)) + offset, 16)

    def _store_rows(self) -> None:
        raise NotImplementedError

    def _load_ahead(self) -> None:
        """Starts the loads that the next step needs."""


class ForwardEpilogue(_RowEpilogue):
    ROW_THREADS = PANEL // VECTOR

    def _store_rows(self) -> None:
        block, hidden, (lower, right) = self.block, self.block.hidden, self._own_vector()
        columns = right, right + PANEL
        if not block.config.strips_are_operands:
            columns = block.gate.operand_columns(right, PANEL)
        operands = [self._read(lower, column) for column in columns]
        (feature, exists), kept = self._locate(lower, right), hidden.preactivation
        addresses = self._operand_addresses(kept, lower, feature)
        for address, words in zip(addresses, operands, strict=True):
            ptx.store_if(exists & (kept != 0), address, 16, words)
        results = block.gate.forward(*operands)
        ptx.store_if(exists, self._hidden_address(lower, feature), 16, results)


class BackwardEpilogue(_RowEpilogue):
    ROW_THREADS = STRIPS * PANEL // VECTOR
    LOADED_WORDS = 9  # These are two vectors of the preactivation, and the routing weight.

    def _load_ahead(self) -> None:
        block, (lower, right) = self.block, self._own_vector()
        feature, exists = self._locate(lower, right)
        addresses = self._operand_addresses(block.hidden.preactivation, lower, feature)
        words = [x for address in addresses for x in ptx.load_if(exists, address, 16)]
        weight = self._address(block.routing.weight_of_row, Int32(4), lower, Int32(0))
        words += ptx.load_if(exists, weight, 4)
        for i, value in enumerate(words):
            self.loaded[i] = value

    def _store_rows(self) -> None:
        block, hidden, (lower, right) = self.block, self.block.hidden, self._own_vector()
        *operands, weight = (self.loaded[i] for i in range(self.LOADED_WORDS))
        found = block.gate.backward(
            operands[:4], operands[4:], self._read(lower, right), ptx.reinterpret(weight, Float32)
        )
        feature, exists = self._locate(lower, right)
        addresses = self._operand_addresses(hidden.dpreactivation, lower, feature)
        for address, words in zip(addresses, found.dpreactivation, strict=True):
            ptx.store_if(exists, address, 16, words)
        weighted = exists & (hidden.hidden != 0)
        ptx.store_if(weighted, self._hidden_address(lower, feature), 16, found.weighted_hidden)

        dot = lanes.reduce(
            ptx.select(exists, found.dot, 0), add, lanes.neighbours(self.ROW_THREADS)
        )
        width = block.config.dot_features
        row_bytes, byte = 4 * divide_up(hidden.inner, width), 4 * divide(feature, width)
        part = self._address(hidden.dots, row_bytes, lower, byte)
        ptx.store_if(exists & (right == 0), part, 4, elements.narrow([dot], torch.float32))
