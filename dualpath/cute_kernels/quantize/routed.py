"""Makes tiles of an expert layer's rows, and quantizes them."""

import dataclasses
import functools
import operator
from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute

from dualpath.cute_kernels.common import elements, ptx
from dualpath.cute_kernels.common.control import either, repeat
from dualpath.cute_kernels.common.integers import divide, divide_up
from dualpath.cute_kernels.jit.entry import entry_point_of
from dualpath.cute_kernels.jit.target import traced
from dualpath.cute_kernels.quantize import groups
from dualpath.cute_kernels.quantize.arguments import Arguments, Outputs, RoutedArguments
from dualpath.cute_kernels.quantize.config import FusedConfig, RoutedConfig
from dualpath.cute_kernels.quantize.fused import SHARED_PERCENT
from dualpath.cute_kernels.quantize.routed_source import Source
from dualpath.cute_kernels.quantize.source import Fragment
from dualpath.cute_kernels.quantize.strips import StripWriter, unshared
from dualpath.cute_kernels.quantize.tile import ColumnMap, Shared, TileWriter
from dualpath.specs.activations import first_operand_column
from dualpath.specs.routed import TILE_COLUMNS

_PARKING_PERCENT = 57  # Two blocks that park a tile then fit in shared memory.
_BAND_BYTES = 8 << 20  # Each half of L2 keeps a copy, and the stores need room too.
_NARROWEST_BAND = 2  # In tiles. DRAM is slow on shorter pieces of a row.


@dataclass(frozen=True)
class RoutedKernel:
    config: RoutedConfig

    @cute.jit
    def __call__(self, args: RoutedArguments, stream: CUstream) -> None:
        tile = self.config.tile
        if cutlass.const_expr(tile.grouped):
            self._place_groups(args, stream)
        self.quantize_routed(args).launch(
            grid=[args.tile.row_tiles * divide_up(args.tile.tiles_across, self.config.tiles), 1, 1],
            block=[tile.threads, 1, 1],
            min_blocks_per_mp=tile.blocks_per_sm,
            preferred_smem_carveout=_PARKING_PERCENT if self._parks else SHARED_PERCENT,
            stream=stream,
            use_pdl=tile.grouped and traced().overlaps_launches,
        )

    def _place_groups(self, args: RoutedArguments, stream: CUstream) -> None:
        encoding = self.config.tile.encoding
        assert encoding is not None
        groups.TableWriter(encoding.packing).launch(args.tile.grouping, args.tile.rows, stream)

    @property
    def _parks(self) -> bool:
        """Beside both gradients, the hidden rows don't fit in registers."""
        return self.config.companion and self.config.paired

    @cute.kernel
    def quantize_routed(self, args: RoutedArguments) -> None:
        self._run(args)

    def _place(self, args: RoutedArguments) -> tuple[Int32, Int32]:
        """Returns the row tile, and the block's place along it.

        Several rows gather each token. So blocks go down one band of columns, which fits L2.
        """
        down, across = args.tile.row_tiles, divide_up(args.tile.tiles_across, self.config.tiles)
        index, first, tiles = cute.arch.block_idx()[0], Int32(0), self.config.tiles
        if self.config.mode == "gathered":
            band = divide(Int32(_BAND_BYTES // (2 * TILE_COLUMNS)), cutlass.max(args.x_rows, 1))
            band = cutlass.min(divide_up(cutlass.max(band, _NARROWEST_BAND), tiles), across)
            first = divide(index, band * down) * band
            index, across = index - first * down, cutlass.min(band, across - first)
        row_tile = divide(index, across)
        return row_tile, first + index - row_tile * across

    def _run(self, args: RoutedArguments) -> None:
        config, tile = self.config, self.config.tile
        shared, parked = Shared.allocate(tile), Int32(0)
        if self._parks:
            size = 2 * tile.tile_rows * tile.tile_columns
            parked = Int32(cutlass.memory.SmemAllocator().allocate(size, 16).toint())
        (row_tile, place), group = self._place(args), groups.whole_tensor(args.tile.rows)
        if tile.grouped:
            ptx.griddepcontrol_wait()
            group = groups.find(args.tile.grouping, row_tile * tile.tile_rows)
            row_tile -= group.padded_first >> (tile.tile_rows.bit_length() - 1)

        loops = config.tiles > 1 or config.rereads

        def write(config: RoutedConfig, args: RoutedArguments, part: Int32) -> None:
            # In a loop, the compiler would keep all that follows from the thread's index.
            thread = ptx.thread_idx_volatile() if loops else cute.arch.thread_idx()[0]
            x, y = thread & (tile.across - 1), thread >> (tile.across.bit_length() - 1)
            first_row = row_tile * tile.tile_rows + y * tile.thread_rows
            kind = StripWriter if config.strips else TileWriter
            writer = kind(config.tile, args.tile, shared, group, row_tile, thread, x, y)
            own = _Tile(
                Source(config, args, group, first_row, part, x), writer, parked + 16 * thread
            )
            if tile.grouped:
                either(row_tile * tile.tile_rows < group.live_rows, own.write, own.write_zeros)
            else:
                own.write()

        if config.rereads:
            _write_apart(write, config, args, place)
        elif config.tiles == 1:
            write(config, args, place)
        else:
            first = place * config.tiles
            end = cutlass.min(first + config.tiles, args.tile.tiles_across)
            repeat(first, end, 1, functools.partial(write, config, args))


def _write_apart(write: Any, config: RoutedConfig, args: RoutedArguments, place: Int32) -> None:
    """Writes a tile of hidden rows, and then the two wider tiles that have most of its inputs."""
    own = dataclasses.replace(config, companion=False), args
    tile, companion_args = _companion(config, args)
    mode = "hidden" if config.mode == "gradient" else "copied"
    companion = (
        dataclasses.replace(own[0], tile=tile, mode=mode),
        args._replace(tile=companion_args),
    )
    narrow, wide = (companion, own) if config.mode == "gradient" else (own, companion)
    write(*narrow, place)
    is_split = args.tile.run == narrow[1].tile.columns
    first = ptx.select(is_split, place, 2 * place)
    step = ptx.select(is_split, args.tile.tiles_across, 1)
    # In a loop, a gradient would spill.
    for part in (first, first + step):
        write(*wide, part)


def _companion(config: RoutedConfig, args: RoutedArguments) -> tuple[FusedConfig, Arguments]:
    """Returns what the companion's writer needs."""
    is_hidden, encoding, columns = (
        config.mode == "gradient",
        config.tile.encoding,
        args.tile.columns,
    )
    assert encoding is not None
    encoding = encoding._replace(rowwise=not is_hidden, columnwise=is_hidden)
    own = args.companion_data, args.companion_scales
    return dataclasses.replace(config.tile, encoding=encoding), args.tile._replace(
        outputs=Outputs(Int64(0), *own, *own, Int64(0), Int64(0)),
        columns=columns >> 1 if is_hidden else 2 * columns,
    )


@dataclass(frozen=True)
class _Tile:
    source: Source
    writer: Any
    parked: Int32  # This thread's first vector of a companion that waits in shared memory.

    def write(self) -> None:
        config, kept = self.source.config, list[list[Int32]]()
        apart = 16 * config.tile.threads

        def keep(i: int, words: list[Int32]) -> None:
            if config.paired:
                ptx.store_shared(self.parked + i * apart, words)
            else:
                kept.append(words)

        rows = self.source.words(keep=keep if config.companion else None)
        _write(self.writer, rows, self._columns(config.paired))
        if config.companion:
            rows = unshared(kept) or [
                ptx.load_shared(self.parked + i * apart, 16) for i in range(len(rows))
            ]
            _write(self._companion_writer(), rows, self._columns(not config.paired))

    def write_zeros(self) -> None:
        config = self.source.config
        for to_column in self._columns(config.paired):
            self.writer.write_zeros(to_column)
        for to_column in self._columns(not config.paired) if config.companion else ():
            self._companion_writer().write_zeros(to_column)
        if config.has_dots:
            self.source.store_dots(Float32(0))

    def _columns(self, of_operands: bool) -> list[ColumnMap]:
        """Those of the tile itself, or of its gates and of its linear operands."""
        firsts, run = [self.source.part * TILE_COLUMNS], self.source.args.tile.run
        if of_operands:
            gate = Int32(first_operand_column(Uint32(*firsts), Uint32(run)))
            firsts = [gate, gate + run]
        return [functools.partial(operator.add, first) for first in firsts]

    def _companion_writer(self) -> Any:
        config, args = _companion(self.source.config, self.source.args)
        return dataclasses.replace(self.writer, config=config, args=args)


def _write(writer: Any, rows: list[list[Int32]], tiles: list[ColumnMap]) -> None:
    """Each row has its words of one tile after those of the other."""
    words, dtype = writer.config.width // 2, writer.config.dtype
    for i, to_column in enumerate(tiles):
        own = [row[i * words : (i + 1) * words] for row in rows]
        if isinstance(writer, StripWriter):
            writer.write_pairs(own, to_column)
        else:
            writer.write(Fragment([elements.widen(row, dtype) for row in own], to_column))


def entry_point(config: RoutedConfig) -> tuple[Any, ...]:
    return entry_point_of(RoutedKernel(config), RoutedArguments)
