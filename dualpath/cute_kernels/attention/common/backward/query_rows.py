"""The preprocess and postprocess kernels. A block takes 64 rows, with eight lanes to a row."""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from dualpath.cute_kernels.attention.common import padding
from dualpath.cute_kernels.attention.common.arguments import Operand, element_address
from dualpath.cute_kernels.attention.common.backward import arguments
from dualpath.cute_kernels.attention.common.backward.arguments import BackwardArguments
from dualpath.cute_kernels.attention.common.backward.config import (
    DQ_ACCUM_ROW_BYTES,
    CommonConfig,
    DqOrder,
)
from dualpath.cute_kernels.attention.common.backward.hulls import Hulls
from dualpath.cute_kernels.attention.common.backward.scratch import TICKETS, Scratch, chunk_offset
from dualpath.cute_kernels.attention.common.metadata import Metadata, SetupKernel
from dualpath.cute_kernels.attention.common.packing import Packing
from dualpath.cute_kernels.common import lanes, mma, ptx
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.common.panels import PANEL
from dualpath.specs.activations import LOG2_E
from dualpath.specs.attention_backward import LSE_MARGIN

THREADS = 128
_ROWS = 64
_PASSES = _ROWS * 8 // THREADS


class Row(NamedTuple):
    live: Boolean  # Whether the row belongs to a sequence.
    pack: Int32
    token: Int32  # The token's index in the whole buffer.
    in_pack: Int32


def _lane_in_row() -> Int32:
    return cute.arch.lane_idx() & 7


@cute.jit
def _is_live(args: BackwardArguments, token: Int32) -> Boolean:
    # The metadata describes the transposed problem, so its keys are the queries here.
    metadata, side, live = Metadata.of(args.forward), padding.KEY_SIDE, token < args.tokens
    if metadata.words[side.live_rows] < args.tokens:
        live &= Int32(padding.is_padding(metadata, side, token)) == 0
    return live


@dataclass(frozen=True)
class QueryRows:
    config: CommonConfig

    @cute.jit
    def launch_before(self, args: BackwardArguments, stream: Any) -> None:
        """Launches the setup and the preprocess kernel."""
        features = self.config.features
        packing = Packing(self.config.tile_keys, self.config.tile_keys)
        setup = SetupKernel(packing, dropout=features.dropout, clears_hulls=features.key_ranges)
        setup.launch(arguments.transposed(args), stream)
        self.attention_backward_prepare(args).launch(
            grid=[self._blocks(args), 1, 1], block=[THREADS, 1, 1], stream=stream
        )

    @cute.jit
    def launch_after(self, args: BackwardArguments, stream: Any) -> None:
        blocks = self._blocks(args)
        if cutlass.const_expr(self.config.rounds_dq):
            blocks = cute.ceil_div(args.tokens, THREADS) * self._packs(args)
        # Even with few queries, there may be many spare key rows to clear.
        self.attention_backward_finish(args).launch(
            grid=[cutlass.max(blocks, 8 * args.forward.blocks), 1, 1],
            block=[THREADS, 1, 1],
            # Without this, ptxas spills to reach an occupancy that isn't needed.
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel
    def attention_backward_prepare(self, args: BackwardArguments) -> None:
        """Writes each row's LSE and delta, clears dQ's scratch memory, and fills any hulls."""
        self._prepare(args)
        if cutlass.const_expr(self.config.features.key_ranges):
            row = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
            if cute.arch.block_idx()[0] < cute.ceil_div(args.tokens, THREADS):
                Hulls(args.forward, self.config.tile_keys).add_query(row)

    @cute.kernel
    def attention_backward_finish(self, args: BackwardArguments) -> None:
        """Writes what is left of dQ, and clears dK and dV outside any sequence."""
        if cutlass.const_expr(self.config.rounds_dq):
            self._clear_unwritten_dq(args)
        else:
            self._write_dq(args)
        problem, warp = args.forward.problem, cute.arch.warp_idx()
        if warp == 0:
            _clear_spare_keys(args, args.dk, problem.head_dim)
        elif warp == 1:
            _clear_spare_keys(args, args.dv, problem.head_dim_v)

    @property
    def _tokens(self) -> int:
        return _ROWS // self.config.packed_heads

    def _blocks(self, args: BackwardArguments) -> Int32:
        return cute.ceil_div(args.tokens, self._tokens) * self._packs(args)

    def _packs(self, args: BackwardArguments) -> Int32:
        return divide(args.forward.problem.heads_q, self.config.packed_heads)

    def _rows(self, args: BackwardArguments) -> tuple[Row, list[Row]]:
        """Returns the row whose statistics this lane writes, and all the rows that it shares."""
        block, packs, heads = cute.arch.block_idx()[0], self._packs(args), self.config.packed_heads
        tile = divide(block, packs)

        def locate(index: Int32) -> tuple[Int32, Int32, Int32]:
            row = index * (THREADS // 8) + (cute.arch.thread_idx()[0] >> 3)
            token = tile * self._tokens + divide(row, heads)
            return block - tile * packs, token, row & (heads - 1)

        pack, token, in_pack = locate(_lane_in_row() % _PASSES)
        live, first_lane = _is_live(args, token), cute.arch.lane_idx() & 24
        lives = cute.arch.vote_ballot_sync(live) >> first_lane
        shared = [Row((lives & (1 << i)) != 0, *locate(Int32(i))) for i in range(_PASSES)]
        return Row(live & (_lane_in_row() < _PASSES), pack, token, in_pack), shared

    def _address(self, args: BackwardArguments, operand: Operand, row: Row, size: int) -> Int64:
        rows = args.forward.queries.rows
        entry, head = divide(row.token, rows), row.pack * self.config.packed_heads + row.in_pack
        return element_address(operand, entry, row.token - entry * rows, head, size)

    def _dq_accum(self, args: BackwardArguments, row: Row, panel: int) -> Int64:
        first = Scratch(self.config, args).dq_accum(row.pack, Int32(panel), row.token)
        return first + row.in_pack * self._row_bytes(panel)

    def _row_bytes(self, panel: int) -> int:
        is_half = self.config.last_panel_is_half and panel == self.config.panels - 1
        return DQ_ACCUM_ROW_BYTES >> is_half

    def _prepare(self, args: BackwardArguments) -> None:
        (own, rows), scratch = self._rows(args), Scratch(self.config, args)
        lse, dlse = (
            _load_float(own.live & (operand.address != 0), self._address(args, operand, own, 4))
            for operand in (args.forward.lse, args.dlse)
        )
        loaded = [self._load_results(args, row) for row in rows]
        for panel in range(self.config.panels):
            for row in () if self.config.rounds_dq else rows:
                for offset in range(0, self._row_bytes(panel), 128):
                    target = self._dq_accum(args, row, panel) + _lane_in_row() * 16 + offset
                    ptx.store_if(row.live, target, 16, [Int32(0)] * 4)
            if size := self.config.semaphore_bytes:
                semaphore = scratch.semaphore(own.pack, Int32(panel), own.token)
                ptx.store_if(
                    own.live & (own.in_pack == 0), semaphore, size, [Int32(0)] * (size // 4)
                )
        delta = Float32(0)
        for i, pairs in enumerate(loaded):
            delta = ptx.select(_lane_in_row() == i, self._dot(pairs), delta)
        # With an LSE of +inf, all of a row's P is 0.
        lowered = lse * ptx.select(lse > 0, Float32(1 - LSE_MARGIN), Float32(1 + LSE_MARGIN))
        lse = ptx.select(lse != -Float32.inf, lowered * LOG2_E, Float32.inf)
        lse_bits, delta_bits = (ptx.reinterpret(value, Int32) for value in (lse, delta - dlse))
        address = scratch.statistics(own.pack, own.token) + own.in_pack * 8
        ptx.store_if(own.live, address, 8, [lse_bits, delta_bits])
        wanted = own.live & (args.delta.address != 0)
        ptx.store_if(wanted, self._address(args, args.delta, own, 4), 4, [delta_bits])

    def _load_results(self, args: BackwardArguments, row: Row) -> list[tuple[Int32, Int32]]:
        """Returns words of the output, each paired with the same word of its gradient."""
        pairs: list[tuple[Int32, Int32]] = []
        for panel in range(self.config.panels_v):
            column = panel * PANEL + _lane_in_row() * 8
            present = row.live & (column < args.forward.problem.head_dim_v)
            out, dout = (
                ptx.load_if(present, self._address(args, operand, row, 2) + column * 2, 16)
                for operand in (args.forward.out, args.dout)
            )
            pairs += zip(out, dout, strict=True)
        return pairs

    def _dot(self, pairs: list[tuple[Int32, Int32]]) -> Float32:
        acc, dtype = Float32(0), element_type(self.config.dtype)
        for words in pairs:
            for a, b in zip(*(ptx.unpack_pair(word, dtype) for word in words), strict=True):
                acc = ptx.fma(a, b, acc)
        return lanes.reduce(acc, operator.add, (1, 2, 4))

    @cute.jit
    def _clear_unwritten_dq(self, args: BackwardArguments) -> None:
        """Each lane looks at one token of a pack. Unwritten ones are padding, or see no key."""
        block, packs, heads = cute.arch.block_idx()[0], self._packs(args), self.config.packed_heads
        lane, tile = cute.arch.lane_idx(), divide(block, packs)
        pack, first = block - tile * packs, tile * THREADS + cute.arch.thread_idx()[0] - lane
        mark = Scratch(self.config, args).semaphore(pack, Int32(0), first + lane) + TICKETS
        is_written = ptx.load_if(_is_live(args, first + lane), mark, 4)[0] != 0
        unwritten = cute.arch.vote_ballot_sync((first + lane < args.tokens) & ~is_written)
        if unwritten != 0:
            for index in cutlass.range(lane >> 3, 32 * heads, 4, unroll=1):
                token = divide(index, heads)
                row = Row(((unwritten >> token) & 1) != 0, pack, first + token, index & (heads - 1))
                for panel in cutlass.range_constexpr(self.config.panels):
                    column = panel * PANEL + _lane_in_row() * 8
                    wanted = row.live & (column < args.forward.problem.head_dim)
                    address = self._address(args, args.dq, row, 2) + column * 2
                    ptx.store_if(wanted, address, 16, [Int32(0)] * 4)

    def _write_dq(self, args: BackwardArguments) -> None:
        config, problem, (_, rows) = self.config, args.forward.problem, self._rows(args)
        for panel in range(config.panels):
            column = panel * PANEL + _lane_in_row() * 8
            for row, words in [(row, self._load_dq_accum(args, row, panel)) for row in rows]:
                dq = [ptx.reinterpret(word, Float32) * problem.scale for word in words]
                if config.dq_order is DqOrder.INTERLEAVED:
                    self._store_interleaved(args, row, panel, dq)
                    continue
                pairs = zip(dq[::2], dq[1::2], strict=True)
                ptx.store_if(
                    (row.token < args.tokens) & (column < problem.head_dim),
                    self._address(args, args.dq, row, 2) + column * 2,
                    16,
                    [ptx.pack_pair(low, high, element_type(config.dtype)) for low, high in pairs],
                )

    def _store_interleaved(
        self, args: BackwardArguments, row: Row, panel: int, dq: list[Float32]
    ) -> None:
        """Four lanes hold 32 columns as they would in an MMA's accumulator."""
        dtype, lane = element_type(self.config.dtype), _lane_in_row()
        pairs = [ptx.pack_pair(dq[i], dq[4 + i], dtype) for i in range(4)]
        for half in range(2):
            column = panel * PANEL + (lane & 4) * 8 + 16 * half + mma.joined_column(lane)
            ptx.store_if(
                (row.token < args.tokens) & (column < args.forward.problem.head_dim),
                self._address(args, args.dq, row, 2) + column * 2,
                8,
                mma.join_pairs(pairs[2 * half], pairs[2 * half + 1]),
            )

    def _load_dq_accum(self, args: BackwardArguments, row: Row, panel: int) -> list[Int32]:
        if self.config.dq_order is DqOrder.SWIZZLED:
            index = row.token * self.config.packed_heads + row.in_pack
            offset = chunk_offset(index, _lane_in_row())
        else:
            offset = 32 * _lane_in_row()
        address = self._dq_accum(args, row, panel) + offset
        exists = row.live & (32 * _lane_in_row() < self._row_bytes(panel))
        return ptx.load_if(exists, address, 16) + ptx.load_if(exists, address + 16, 16)


def _load_float(condition: Boolean, address: Int64) -> Float32:
    return ptx.reinterpret(ptx.load_if(condition, address, 4)[0], Float32)


def _clear_spare_keys(args: BackwardArguments, gradient: Operand, columns: Int32) -> None:
    keys = arguments.transposed(args)
    as_output = keys._replace(
        out=gradient,
        lse=keys.lse._replace(address=Int64(0)),
        problem=keys.problem._replace(head_dim_v=columns),
        blocks=Int32(cute.arch.grid_dim()[0]),
    )
    padding.clear_padding(as_output, Metadata.of(keys), element_bytes=2)
