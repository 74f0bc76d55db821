"""One kernel: every block scans the lengths itself, and quantizes its units as it passes them.

Bands and units are described in `specs.sequence_scales`.
"""

import operator
from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, Uint8, cute

from dualpath.cute_kernels.attention.quantize_sequences import arguments
from dualpath.cute_kernels.attention.quantize_sequences.arguments import Arguments, load_integer
from dualpath.cute_kernels.attention.quantize_sequences.config import Config
from dualpath.cute_kernels.attention.quantize_sequences.work_tile import Band, UnitWriter
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import clamp, divide
from dualpath.cute_kernels.common.lanes import block_scan
from dualpath.cute_kernels.jit.placeholders import placeholder
from dualpath.specs.sequence_scales import ATOM_BYTES, TILE

_ATOM_WORDS = ATOM_BYTES // 4


def _place(
    args: Arguments, sequence: Int32, carry: Int32, warp_totals: cute.Tensor
) -> tuple[Int32, Int32, Int32, Int32]:
    """(start, length, end of the slot, new carry), clamped as attention clamps them."""
    last = cutlass.min(sequence, args.batch - 1)
    origin, slot_end = (load_integer(args.cu_seqlens, i) for i in (Int32(0), last + 1))
    length = clamp(load_integer(args.seqlens, last), args.rows)
    length = ptx.select(args.seqlens.address != 0, length, args.rows)
    length = ptx.select(sequence < args.batch, length, 0)
    base = ptx.select(args.rebase != 0, origin, Int64(0))
    has_prefix, rows = args.cu_seqlens.address != 0, arguments.all_rows(args)

    def combine(a: Int32, b: Int32) -> Int32:
        return ptx.select(has_prefix, cutlass.max(a, b), cutlass.min(a + b, rows))

    slot = ptx.select(args.dense != 0, args.rows, length)
    value = ptx.select(has_prefix, clamp(slot_end - base, rows), slot)
    carry = cutlass.max(carry, clamp(origin - base, rows))
    start, end, carry = block_scan(value, carry, combine, warp_totals)
    return start, cutlass.min(length, end - start), end, carry


def _split(args: Arguments, unit: Int32) -> tuple[Int32, Int32, Int32]:
    """(band, head, panel)."""
    panels = arguments.panels(args)
    of_head = divide(unit, panels)
    band = divide(of_head, args.heads)
    return band, of_head - band * args.heads, unit - of_head * panels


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
        found = shared.allocate_tensor(Int32, cute.make_layout(len(Band._fields)), 16)
        atom = shared.allocate_tensor(Int32, cute.make_layout(_ATOM_WORDS))
        # Out of the registers, which the elements need.
        spans = shared.allocate_tensor(Int32, cute.make_layout((threads, 4)))
        if thread < _ATOM_WORDS:
            atom[thread] = 0

        rows, per_band = arguments.all_rows(args), args.heads * arguments.panels(args)
        unit, carry, used_tiles = cute.arch.block_idx()[0], Int32(0), Int32(0)
        for first in cutlass.range(0, args.batch, threads, unroll=1):
            sequence = first + thread
            start, length, end, carry = _place(args, sequence, carry, warp_totals)
            tiles = divide(length + (TILE - 1), TILE)
            first_tile, _, used_tiles = block_scan(tiles, used_tiles, operator.add, warp_totals)
            spans[thread, 0], spans[thread, 1], spans[thread, 2] = start, length, first_tile
            spans[thread, 3] = ptx.select(sequence == args.batch - 1, rows, end)
            after = cutlass.min(first + threads, args.batch)
            bands = divide(ptx.select(after == args.batch, rows, carry), TILE) + after + 1
            while unit < bands * per_band:
                band, head, panel = _split(args, unit)
                self._find(args, band, first + thread, spans[thread, None], found)
                cute.arch.sync_threads()
                self._run(args, found, head, panel, atom)
                unit += args.blocks

        spare, end = used_tiles * per_band, arguments.scale_tiles(args) * per_band
        for index in cutlass.range(spare + cute.arch.block_idx()[0], end, args.blocks, unroll=1):
            tile, head, panel = _split(args, index)
            self._store_atom(arguments.atom_address(args, head, tile, panel), True, Int32(0))

    @cute.jit
    def _find(
        self, args: Arguments, band: Int32, sequence: Int32, span: cute.Tensor, found: cute.Tensor
    ) -> None:
        """The thread whose sequence has `band` describes it."""
        start, length, first_tile, end = span[0], span[1], span[2], span[3]
        step = band - (divide(start, TILE) + sequence + 1)
        # The first sequence also stands for the rows before it.
        begun = (step >= 0) | (sequence == 0)
        if begun & (band < divide(end, TILE) + sequence + 2) & (sequence < args.batch):
            row = ptx.select(step < 0, band * TILE, start + step * TILE)
            found[0] = row
            found[1] = clamp(ptx.select(step < 0, start, end) - row, TILE)
            found[2] = ptx.select(step < 0, Int32(0), clamp(length - step * TILE, TILE))
            found[3] = first_tile + step

    @cute.jit
    def _run(
        self, args: Arguments, found: cute.Tensor, head: Int32, panel: Int32, atom: cute.Tensor
    ) -> None:
        first_row, written, used, tile = found[0], found[1], found[2], found[3]
        if written > 0:
            writer = UnitWriter(self.config, args, cute.recast_tensor(atom, Uint8))
            writer.write(Band(first_row, written, used, tile), head, panel)
        cute.arch.sync_threads()
        word = atom[cute.arch.thread_idx()[0] & (_ATOM_WORDS - 1)]
        self._store_atom(arguments.atom_address(args, head, tile, panel), used > 0, word)

    def _store_atom(self, address: Int64, wanted: Any, word: Int32) -> None:
        thread = cute.arch.thread_idx()[0]
        ptx.store_if((thread < _ATOM_WORDS) & wanted, address + Int64(4 * thread), 4, [word])


def entry_point(config: Config) -> tuple[Any, ...]:
    return QuantizeKernel(config), placeholder(Arguments), cute.runtime.make_fake_stream()
