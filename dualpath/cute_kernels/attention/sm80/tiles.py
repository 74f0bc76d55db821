"""Loads the warp-MMA kernel's operands, and reads them as MMA fragments.

A dot product takes its terms in any order, so a lane reads 16 adjacent bytes of a query or a key
and uses them in two MMAs. That lets Q go from global memory straight to registers.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
import torch
from cutlass import Int32, Int64, Uint32, cute

from dualpath.cute_kernels.attention.common.arguments import (
    Arguments,
    Operand,
    PageTable,
    element_address,
)
from dualpath.cute_kernels.attention.common.packing import Packing, Query
from dualpath.cute_kernels.attention.common.pages import find_page, row_in_page
from dualpath.cute_kernels.attention.common.scheduler import WorkTile
from dualpath.cute_kernels.attention.sm80.config import (
    FEATURE_BLOCK_BYTES,
    MMA_ROWS,
    PANEL_BYTES,
    ForwardConfig,
)
from dualpath.cute_kernels.attention.sm80.shared_tile import CHUNK, ROW_THREADS, SharedTile
from dualpath.cute_kernels.common import fp8, ptx


def packing_of(config: ForwardConfig) -> Packing:
    return Packing(config.tile_rows, config.tile_rows, config.narrow_heads, config.wide_heads)


def token_and_head(config: ForwardConfig, work: WorkTile, first_row: Int32) -> Query:
    """Returns the query of this thread's row, among the work tile's eight from `first_row` on."""
    row = first_row + cute.arch.lane_idx() // 4
    token, head = packing_of(config).token_and_head(row, work.heads)
    return Query(token, work.head + head)


@dataclass(frozen=True)
class KVTile:
    """One tile of keys or values in shared memory, which all the block's threads fill."""

    config: ForwardConfig
    source: Operand
    table: PageTable
    features: Int32
    panels: int
    values: bool
    base: Int32

    @staticmethod
    def allocate(
        shared: Any, config: ForwardConfig, args: Arguments, table: PageTable, values: bool
    ) -> "KVTile":
        source, features, panels = args.k, args.problem.head_dim, config.panels
        if values:
            source, features, panels = args.v, args.problem.head_dim_v, config.panels_v
        base = shared.allocate(panels * config.tile_keys * PANEL_BYTES, PANEL_BYTES).toint()
        return KVTile(config, source, table, features, panels, values, Int32(base))

    def start_load(self, work: WorkTile, key: Int32) -> None:
        """Rows past the work tile's keys and features past the head size become zeros."""
        config, thread = self.config, Uint32(cute.arch.thread_idx()[0])
        if config.loading_warps == 1:
            thread = Uint32(cute.arch.lane_idx())
        size, rows_at_once = config.kv_dtype.itemsize, self._rows_at_once
        row, chunk = Int32(thread // ROW_THREADS), Int32(thread % ROW_THREADS)
        in_head = (self.panels - 1) * PANEL_BYTES + CHUNK * chunk < self.features * size
        paged_rows = self._paged_rows(work, key, row) if config.paged else None
        first = element_address(self.source, work.entry, work.k_row + row, work.kv_head, size)
        first += Int64(CHUNK * chunk) + Int64(key) * (self.source.token_stride * size)
        for step in range(0, config.tile_keys, rows_at_once):
            address = first + self.source.token_stride * (step * size)
            if paged_rows is not None:
                source = cute.arch.lane_idx() & -ROW_THREADS | step // rows_at_once
                address = cute.arch.shuffle_sync(paged_rows, source) + Int64(CHUNK * chunk)
            # The swizzle repeats every eight rows.
            target = self._shared.address(row + step % 8, chunk)
            live = step < work.keys - key - row
            for panel in range(self.panels):
                ptx.cp_async_if(
                    live & in_head if panel == self.panels - 1 else live,
                    target + self._shared.offset(panel, step - step % 8),
                    address + panel * PANEL_BYTES,
                )

    def read_keys(self, first_key: int, feature_block: int) -> list[Int32]:
        """Returns the B operands of two MMAs, for 8 keys and one feature block."""
        lane = cute.arch.lane_idx()
        if self.widens:
            address = (
                self._shared.address(lane // 4, lane % 4 // 2) + lane % 2 * 8
                ^ feature_block % 4 * 32
            )
            words = ptx.load_shared(address + self._shared.offset(feature_block // 4, first_key), 8)
            return [pair for word in words for pair in self._widened(word)]
        return self._shared.read_rows(first_key, feature_block)

    def read_values(self, first_key: int, byte: int) -> list[Int32]:
        """Loads 16 keys by 32 bytes as transposed 16-bit matrices, with keys varying fastest."""
        return self._shared.read_matrices(first_key, byte, transposed=True)

    def read_value_operands(self, first_key: int, first_feature: int) -> list[list[Int32]]:
        """Returns 16-bit B operands for 16 keys, each of 8 features.

        Of an FP8 cache's features, every 16 come as 8 even ones and then 8 odd ones.
        """
        if not self.widens:
            words = self.read_values(first_key, 2 * first_feature)
            return [words[:2], words[2:]]
        # A transposed word has two features of two keys.
        words = self.read_values(first_key, first_feature)
        pairs = [self._widened(ptx.prmt(word, word, 0x3120)) for word in words]
        return [[pairs[i][odd], pairs[i + 1][odd]] for i in (0, 2) for odd in range(2)]

    @property
    def widens(self) -> bool:
        return self.config.kv_dtype != self.config.dtype

    def _widened(self, word: Int32) -> list[Int32]:
        e5m2 = self.config.kv_dtype == torch.float8_e5m2
        return fp8.to_pairs(word, e5m2, self.config.dtype == torch.bfloat16)

    @property
    def _shared(self) -> SharedTile:
        return SharedTile(self.base, self.config.tile_keys, self.panels, self._swizzle)

    def _swizzle(self, row: Int32) -> Int32:
        """Swizzles so that eight lanes can read a chunk of eight values, or four of two keys."""
        return row & 7 if self.values else (row & 3) << 1 if self.widens else (row & 1) << 2

    def _paged_rows(self, work: WorkTile, key: Int32, row: Int32) -> Int64:
        """A row's ith lane finds its address in step i. Keys past the end get the last key's."""
        step = cute.arch.lane_idx() % ROW_THREADS * self._rows_at_once
        own = work.k_row + cutlass.min(key + step + row, work.keys - 1)
        place = find_page(self.table, work.sequence, own), row_in_page(self.table, own)
        return element_address(self.source, *place, work.kv_head, self.config.kv_dtype.itemsize)

    @property
    def _rows_at_once(self) -> int:
        return 32 * self.config.loading_warps // ROW_THREADS


@dataclass(frozen=True)
class QFragments:
    """A warp's rows of Q as A operands. What doesn't fit in registers goes to shared memory."""

    config: ForwardConfig
    words: cute.Tensor
    shared_base: Int32

    @staticmethod
    def allocate(shared: Any, config: ForwardConfig) -> "QFragments":
        base = shared.allocate(config.query_bytes, CHUNK).toint() if config.query_bytes else 0
        words = cute.make_rmem_tensor((4, 2 * config.feature_blocks, config.m_tiles), Int32)
        return QFragments(config, words, Int32(base) + CHUNK * cute.arch.thread_idx()[0])

    def load(self, args: Arguments, work: WorkTile, first_row: Int32) -> None:
        config, size = self.config, self.config.dtype.itemsize
        byte = cute.arch.lane_idx() % 4 * CHUNK
        in_head = (
            config.feature_blocks - 1
        ) * FEATURE_BLOCK_BYTES + byte < args.problem.head_dim * size
        for m_tile in range(config.m_tiles):
            for row in range(2):
                token, head = token_and_head(config, work, first_row + MMA_ROWS * m_tile + 8 * row)
                address = element_address(args.q, work.entry, work.q_row + token, head, size)
                live = (token < work.tokens) & (work.keys > 0)
                for feature_block in range(config.feature_blocks):
                    wanted = live & in_head if feature_block == config.feature_blocks - 1 else live
                    source = address + Int64(byte) + feature_block * FEATURE_BLOCK_BYTES
                    self.put(m_tile, row, feature_block, ptx.load_if(wanted, source, CHUNK))

    def put(self, m_tile: int, row: int, feature_block: int, words: list[Int32]) -> None:
        """Takes this lane's 16 bytes of one of its two rows."""
        for i, word in enumerate(words):
            self.words[i % 2 * 2 + row, 2 * feature_block + i // 2, m_tile] = word

    def distribute(self, keys: Int32) -> None:
        """Moves what `load` fetched to where the main loop reads it: registers or shared memory."""
        # An operand's registers must be adjacent, and so must a load's. Given a plain copy between
        # the two, ptxas repeats it before every MMA. This mask is all ones if there are any keys.
        mask = -keys >> 31
        for m_tile in range(self.config.m_tiles):
            for step in range(2 * self.config.q_register_blocks):
                for i, word in enumerate(self._in_registers(m_tile, step)):
                    self.words[i, step, m_tile] = ptx.and_volatile(word, mask)
            for step in range(2 * self.config.q_register_blocks, 2 * self.config.feature_blocks):
                ptx.store_shared(self._place(m_tile, step), self._in_registers(m_tile, step))

    def operand(self, m_tile: int, step: int) -> list[Int32]:
        if step < 2 * self.config.q_register_blocks:
            return self._in_registers(m_tile, step)
        return ptx.load_shared(self._place(m_tile, step), CHUNK)

    def _in_registers(self, m_tile: int, step: int) -> list[Int32]:
        return [self.words[i, step, m_tile] for i in range(4)]

    def _place(self, m_tile: int, step: int) -> Int32:
        config = self.config
        index = (step - 2 * config.q_register_blocks) * config.m_tiles + m_tile
        return self.shared_base + index * 32 * config.warps * CHUNK
