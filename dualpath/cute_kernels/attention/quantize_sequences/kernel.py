"""Every block scans the lengths itself, and quantizes its work tiles as the scan reaches them.

`specs.sequence_scales` describes row tiles and work tiles.
"""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Uint8, cute

from dualpath.cute_kernels.attention.quantize_sequences import arguments
from dualpath.cute_kernels.attention.quantize_sequences.arguments import Arguments, load_integer
from dualpath.cute_kernels.attention.quantize_sequences.config import Config
from dualpath.cute_kernels.attention.quantize_sequences.work_tile import RowTile, WorkTileWriter
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import clamp, divide
from dualpath.cute_kernels.common.lanes import block_scan
from dualpath.cute_kernels.jit.entry import entry_point_of
from dualpath.specs.sequence_scales import ATOM_BYTES, TILE

_ATOM_WORDS = ATOM_BYTES // 4


class Span(NamedTuple):
    """A sequence's rows and scales."""

    start: Int32
    length: Int32
    first_scale_tile: Int32
    end: Int32  # Where the next sequence starts.


def _write_record(target: cute.Tensor, record: tuple[Int32, ...]) -> None:
    for i, word in enumerate(record):
        target[i] = word


def _read_record(source: cute.Tensor, kind: Any) -> Any:
    return kind._make(source[i] for i in range(len(kind._fields)))


def _locate_sequence(
    args: Arguments, sequence: Int32, carry: Int32, warp_totals: cute.Tensor
) -> tuple[Int32, Int32, Int32, Int32]:
    """Returns a sequence's start, length and end with padding, and the carry for the next scan.

    They are clamped as attention clamps them.
    """
    last = cutlass.min(sequence, args.batch - 1)
    origin, given_end = (load_integer(args.cu_seqlens, i) for i in (Int32(0), last + 1))
    length = clamp(load_integer(args.seqlens, last), args.rows)
    length = ptx.select(args.seqlens.address != 0, length, args.rows)
    length = ptx.select(sequence < args.batch, length, 0)
    base = ptx.select(args.rebase != 0, origin, Int64(0))
    has_prefix, rows = args.cu_seqlens.address != 0, arguments.all_rows(args)

    def combine(a: Int32, b: Int32) -> Int32:
        return ptx.select(has_prefix, cutlass.max(a, b), cutlass.min(a + b, rows))

    extent = ptx.select(args.dense != 0, args.rows, length)
    value = ptx.select(has_prefix, clamp(given_end - base, rows), extent)
    carry = cutlass.max(carry, clamp(origin - base, rows))
    start, end, carry = block_scan(value, carry, combine, warp_totals)
    return start, cutlass.min(length, end - start), end, carry


def _coordinates(args: Arguments, work: Int32) -> tuple[Int32, Int32, Int32]:
    """Returns a work tile's row tile, head and panel."""
    panels = arguments.panels(args)
    of_head = divide(work, panels)
    row_tile = divide(of_head, args.heads)
    return row_tile, of_head - row_tile * args.heads, work - of_head * panels


@dataclass(frozen=True)
class QuantizeKernel:
    config: Config

    @cute.jit
    def __call__(self, args: Arguments, stream: CUstream) -> None:
        self.quantize_sequences(args).launch(
            grid=[args.blocks, 1, 1],
            block=[self.config.threads, 1, 1],
            min_blocks_per_mp=self.config.blocks_per_sm,
            preferred_smem_carveout=25,
            stream=stream,
        )

    @cute.kernel
    def quantize_sequences(self, args: Arguments) -> None:
        threads, thread = self.config.threads, cute.arch.thread_idx()[0]
        shared = cutlass.memory.SmemAllocator()
        warp_totals = shared.allocate_tensor(Int32, cute.make_layout(threads // 32))
        found = shared.allocate_tensor(Int32, cute.make_layout(len(RowTile._fields)), 16)
        atom = shared.allocate_tensor(Int32, cute.make_layout(_ATOM_WORDS))
        # The spans live in shared memory, because the elements need the registers.
        spans = shared.allocate_tensor(Int32, cute.make_layout((threads, len(Span._fields))))
        if thread < _ATOM_WORDS:
            atom[thread] = 0

        rows, per_row_tile = arguments.all_rows(args), args.heads * arguments.panels(args)
        work, carry, used_tiles = cute.arch.block_idx()[0], Int32(0), Int32(0)
        for first in cutlass.range(0, args.batch, threads, unroll=1):
            sequence = first + thread
            start, length, end, carry = _locate_sequence(args, sequence, carry, warp_totals)
            tiles = divide(length + (TILE - 1), TILE)
            first_tile, _, used_tiles = block_scan(tiles, used_tiles, operator.add, warp_totals)
            end = ptx.select(sequence == args.batch - 1, rows, end)
            _write_record(spans[thread, None], Span(start, length, first_tile, end))
            after = cutlass.min(first + threads, args.batch)
            row_tiles = divide(ptx.select(after == args.batch, rows, carry), TILE) + after + 1
            while work < row_tiles * per_row_tile:
                row_tile, head, panel = _coordinates(args, work)
                self._find(args, row_tile, first + thread, spans[thread, None], found)
                cute.arch.sync_threads()
                self._run(args, found, head, panel, atom)
                work += args.blocks

        spare, end = used_tiles * per_row_tile, arguments.scale_tiles(args) * per_row_tile
        for index in cutlass.range(spare + cute.arch.block_idx()[0], end, args.blocks, unroll=1):
            tile, head, panel = _coordinates(args, index)
            self._store_atom(arguments.atom_address(args, head, tile, panel), True, Int32(0))

    @cute.jit
    def _find(
        self,
        args: Arguments,
        row_tile: Int32,
        sequence: Int32,
        span: cute.Tensor,
        found: cute.Tensor,
    ) -> None:
        """The thread whose sequence contains `row_tile` writes its `RowTile` to `found`."""
        start, length, first_tile, end = _read_record(span, Span)
        step = row_tile - (divide(start, TILE) + sequence + 1)
        # The first sequence also stands for the rows before it.
        begun = (step >= 0) | (sequence == 0)
        if begun & (row_tile < divide(end, TILE) + sequence + 2) & (sequence < args.batch):
            row = ptx.select(step < 0, row_tile * TILE, start + step * TILE)
            written = clamp(ptx.select(step < 0, start, end) - row, TILE)
            used = ptx.select(step < 0, Int32(0), clamp(length - step * TILE, TILE))
            _write_record(found, RowTile(row, written, used, first_tile + step))

    @cute.jit
    def _run(
        self, args: Arguments, found: cute.Tensor, head: Int32, panel: Int32, atom: cute.Tensor
    ) -> None:
        first_row, written, used, tile = _read_record(found, RowTile)
        if written > 0:
            writer = WorkTileWriter(self.config, args, cute.recast_tensor(atom, Uint8))
            writer.write(RowTile(first_row, written, used, tile), head, panel)
        cute.arch.sync_threads()
        word = atom[cute.arch.thread_idx()[0] & (_ATOM_WORDS - 1)]
        self._store_atom(arguments.atom_address(args, head, tile, panel), used > 0, word)

    def _store_atom(self, address: Int64, wanted: Any, word: Int32) -> None:
        thread = cute.arch.thread_idx()[0]
        ptx.store_if((thread < _ATOM_WORDS) & wanted, address + Int64(4 * thread), 4, [word])


def entry_point(config: Config) -> tuple[Any, ...]:
    return entry_point_of(QuantizeKernel(config), Arguments)
