"""Launches of the Triton quantization kernels, which take any call. It imports Triton lazily."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dualpath.formats import MXFP8, encoding_of
from dualpath.runtime.architectures import CPU, HOPPER, Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.activations import Activation
from dualpath.specs.buffers import ceil_div
from dualpath.specs.encoding import Encoding
from dualpath.specs.groups import Table, allocate_table
from dualpath.specs.quantize import (
    DequantizeCall,
    DequantizeOutputs,
    FusedCall,
    FusedOutputs,
    start_reductions,
)
from dualpath.specs.scale_layout import ScaleLayout
from dualpath.triton_kernels.common import runtime

_DBIAS_COLUMNS = 32
_TABLE_PROGRAMS = 64


class Tiles(NamedTuple):
    rows: int
    columns: int
    warps: int
    registers: int | None = None  # This limits each thread.

    def options(self, early: bool) -> dict[str, Any]:
        """Those that only NVIDIA's backend takes are left out unless they are set."""
        special = {"maxnreg": self.registers, "launch_pdl": early}
        chosen = {name: value for name, value in special.items() if value}
        return {"num_warps": self.warps, "enable_fp_fusion": False, **chosen}


class Shape(NamedTuple):
    """Everything else that is fixed at compile time."""

    rows: int
    columns: int
    unit: int  # It divides the columns and every row stride.
    run_unit: int  # It divides the runs of gated operands too.
    row_unit: int
    backward: bool
    paired: bool  # A program computes both gradients of a gated backward pass.
    quantized: bool
    fake: bool
    row_layout: ScaleLayout
    column_layout: ScaleLayout
    ptx: bool
    fp8_conversion: bool
    early: bool  # It may start before the kernel ahead has ended, and waits to read the table.


class NVFP4Shape(NamedTuple):
    rows: int
    columns: int
    unit: int
    whole_columns: bool  # A line of the transposed data is a whole number of blocks.
    fake: bool
    row_layout: ScaleLayout
    column_layout: ScaleLayout
    ptx: bool
    fp8_conversion: bool
    early: bool


def shapes_of(
    arch: Architecture,
    tiles: Tiles,
    unit: int,
    activation: Activation,
    encoding: Encoding,
    whole_columns: bool,
    early: bool,
    **fields: Any,
) -> dict[str, Any]:
    """The two shapes of a kernel that computes values and may quantize them to NVFP4."""
    shared: dict[str, Any] = dict(
        rows=tiles.rows,
        columns=tiles.columns,
        unit=unit,
        fake=False,
        row_layout=encoding.scale_layout(False),
        column_layout=encoding.scale_layout(True),
        ptx=arch.name.startswith("sm_"),
        fp8_conversion=arch.converts_fp8,
        early=early,
    )
    shape = Shape(run_unit=unit_of(unit, activation.interleave), row_unit=1, **fields, **shared)
    return {"SHAPE": shape, "NVFP4_SHAPE": NVFP4Shape(whole_columns=whole_columns, **shared)}


def choose_nvfp4_tiles(arch: Architecture, encoding: Encoding) -> tuple[Tiles, Tiles]:
    """The tiles of the pass that finds the amax, and of the pass that quantizes."""
    if arch.family is CPU:
        return Tiles(128, 256, 4), Tiles(128, 256, 4)
    return Tiles(64, 128, 4), Tiles(32, 128 if encoding.columnwise else 256, 4)


def choose_activated_nvfp4_tiles(arch: Architecture, call: FusedCall) -> Tiles:
    """Both passes take these."""
    if arch.family is CPU:
        return Tiles(128, 128, 4)
    # FP64 values, or two tiles of gradients, would take too many registers in four warps.
    heavy = call.x.dtype == torch.float32 or call.splits_into_tiles(128)
    return Tiles(32, 128, 8 if heavy else 4)


def choose_tiles(arch: Architecture, call: FusedCall) -> Tiles:
    encoding = call.encoding
    if encoding and encoding.tall_block:
        # At 64 registers two blocks overlap, which hides the wait for a group's place. Wider or
        # unaligned values would spill badly.
        x = call.x
        light = call.group_sizes is not None and x.itemsize == 2 and x.stride(1) == 1
        light = light and unit_of(x.shape[1], x.stride(0), x.data_ptr()) == 16
        return Tiles(128, 128, 16, 64 if light and arch.family is HOPPER else None)
    if arch.family is CPU:
        return Tiles(32, 512, 4)  # The interpreter pays per operation, not per element.
    wide = call.x.dtype == torch.float32
    if encoding and encoding.columnwise:
        # Column maxima cost less among fewer warps.
        return Tiles(32, 32 if wide else 64, 2)
    return Tiles(32, 128, 8 if wide else 4)


@inlined
def run_fused(arch: Architecture, call: FusedCall, outputs: FusedOutputs) -> None:
    from dualpath.triton_kernels.quantize.fused import fused_quantize

    has_work, table = start_reductions(call, outputs), None
    if call.encoding is not None and call.group_sizes is not None:
        table = make_table(
            arch, call.encoding, call.x.shape[0], call.group_sizes, outputs.group_sizes
        )
    if not has_work:
        return
    if call.tensor_scale:
        if call.only_quantizes:
            _run_nvfp4(arch, call, outputs, table)
        else:
            _run_activated_nvfp4(arch, call, outputs)
        return
    x, dy = call.x, call.x if call.dy is None else call.dy
    encoding = call.encoding or encoding_of(MXFP8())  # A call without one doesn't use it.
    gated, backward = call.activation.gated, call.dy is not None
    paired = gated and backward and call.splits_into_blocks
    tiles, early = choose_tiles(arch, call), table is not None and arch.family is HOPPER
    row_tiles, across = call.tiles(tiles.rows, tiles.columns, paired)
    pairs = x.shape[1] // 2 if gated else 0
    unit = unit_of(call.columns, pairs, x.stride(0), dy.stride(0))
    row_unit = unit_of(x.shape[0]) if encoding.columnwise and encoding.transposes else 1
    tile_sums = x.new_empty((row_tiles, call.columns), dtype=torch.float32) if call.dbias else None
    runtime.launch(
        arch,
        fused_quantize,
        row_tiles * across,
        *(x, x.stride(0) // unit, x.stride(1)),
        *(dy, dy.stride(0) // unit, dy.stride(1)),
        # Triton can't put None in a tuple, so x stands in for what isn't written.
        *(
            x if output is None else as_bytes(output)
            for output in (*results_of(outputs), outputs.amax)
        ),
        has_amax=int(call.amax),
        tile_sums=tile_sums,
        table=table and table.entries,
        capacity=table.padded_rows if table else 0,
        row_units=x.shape[0] // row_unit,
        column_units=call.columns // unit,
        pair_units=pairs // unit,
        tiles_across=across,
        ACTIVATION=call.activation,
        ENCODING=encoding,
        SHAPE=Shape(
            tiles.rows,
            tiles.columns,
            unit,
            unit_of(unit, call.activation.interleave),
            row_unit,
            backward,
            paired,
            call.encoding is not None,
            call.fake,
            encoding.scale_layout(False),
            encoding.scale_layout(True),
            ptx=arch.name.startswith("sm_"),
            fp8_conversion=arch.converts_fp8,
            early=early,
        ),
        **tiles.options(early),
    )
    if tile_sums is not None:
        _sum_row_tiles(arch, tile_sums, outputs.dbias)


def _sum_row_tiles(arch: Architecture, tile_sums: Tensor, dbias: Tensor | None) -> None:
    from dualpath.triton_kernels.quantize.fused import sum_row_tiles

    row_tiles, columns = tile_sums.shape
    programs = ceil_div(columns, _DBIAS_COLUMNS)
    arguments = (tile_sums, dbias, row_tiles, columns, _DBIAS_COLUMNS)
    runtime.launch(arch, sum_row_tiles, programs, *arguments, enable_fp_fusion=False)


def make_table(
    arch: Architecture, encoding: Encoding, rows: int, sizes: Tensor, clamped: Tensor | None
) -> Table:
    from dualpath.triton_kernels.quantize.groups import place_groups

    table = allocate_table(encoding, rows, sizes)
    assert table is not None
    runtime.launch(
        arch,
        place_groups,
        2 if arch.family is CPU else _TABLE_PROGRAMS,
        *(sizes, sizes.stride(0), clamped, table.entries, sizes.shape[0], rows),
        table.padded_rows,
        table.packed_rows,
        PACKING=encoding.packing,
        EARLY=arch.family is HOPPER,
        num_warps=8,
        enable_fp_fusion=False,
    )
    return table


def _run_nvfp4(
    arch: Architecture, call: FusedCall, outputs: FusedOutputs, table: Table | None
) -> None:
    from dualpath.triton_kernels.quantize import nvfp4

    x, encoding = call.x, call.encoding
    assert encoding is not None
    unit = unit_of(x.shape[1], x.stride(0))

    def launch(kernel: Any, tiles: Tiles, options: Encoding, *others: Tensor | None) -> None:
        row_tiles, across = call.tiles(tiles.rows, tiles.columns, False)
        early = table is not None and arch.family is HOPPER
        whole = options.columnwise and (table is not None or x.shape[0] % 16 == 0)
        runtime.launch(
            arch,
            kernel,
            row_tiles * across,
            *(x, x.stride(0) // unit, x.stride(1), outputs.amax, table and table.entries),
            *(x.shape[0], x.shape[1] // unit, across),
            1 if call.groups is None else call.groups,
            *others,
            ENCODING=options,
            SHAPE=NVFP4Shape(
                tiles.rows,
                tiles.columns,
                unit,
                whole,
                call.fake and kernel is nvfp4.quantize,
                options.scale_layout(False),
                options.scale_layout(True),
                ptx=arch.name.startswith("sm_"),
                fp8_conversion=arch.converts_fp8,
                early=early,
            ),
            **tiles.options(early),
        )

    amax_tiles, tiles = choose_nvfp4_tiles(arch, encoding)
    if call.given_amax is None:
        launch(nvfp4.find_amax, amax_tiles, encoding.amax_only)
    if encoding.rowwise or encoding.columnwise:
        launch(nvfp4.quantize, tiles, encoding, call.rng_state, *results_of(outputs))


def _run_activated_nvfp4(arch: Architecture, call: FusedCall, outputs: FusedOutputs) -> None:
    from dualpath.triton_kernels.quantize.activated_nvfp4 import activated_nvfp4

    x, dy, encoding = call.x, call.x if call.dy is None else call.dy, call.encoding
    assert encoding is not None
    tiles = choose_activated_nvfp4_tiles(arch, call)
    paired = bool(call.splits_into_tiles(tiles.columns))
    row_tiles, across = call.tiles(tiles.rows, tiles.columns, paired)
    pairs = x.shape[1] // 2 if call.activation.gated else 0
    unit = unit_of(call.columns, pairs, x.stride(0), dy.stride(0))

    def launch(options: Encoding, buffers: Sequence[Tensor | None], *others: Tensor | None) -> None:
        whole = options.columnwise and x.shape[0] % 16 == 0
        runtime.launch(
            arch,
            activated_nvfp4,
            row_tiles * across,
            *(x, x.stride(0) // unit, x.stride(1)),
            *(dy, dy.stride(0) // unit, dy.stride(1)),
            # Triton can't put None in a tuple, so x stands in for what isn't written.
            *(x if buffer is None else buffer for buffer in buffers),
            *(outputs.amax, *others),
            *(x.shape[0], call.columns // unit, pairs // unit, across),
            ACTIVATION=call.activation,
            ENCODING=options,
            **shapes_of(
                arch,
                tiles,
                unit,
                call.activation,
                options,
                whole_columns=whole,
                early=False,
                backward=call.dy is not None,
                paired=paired,
                quantized=True,
            ),
            **tiles.options(False),
        )

    if call.given_amax is None:
        launch(encoding.amax_only, [None] * 4, None, None)
    if encoding.rowwise or encoding.columnwise:
        sums = x.new_empty((row_tiles, call.columns), dtype=torch.float32) if call.dbias else None
        launch(encoding, results_of(outputs)[1:], call.rng_state, sums)
        if sums is not None:
            _sum_row_tiles(arch, sums, outputs.dbias)


@inlined
def run_dequantize(arch: Architecture, call: DequantizeCall, outputs: DequantizeOutputs) -> None:
    from dualpath.triton_kernels.quantize.dequantize import DEPTH, LINES, dequantize

    if outputs.values.numel() == 0:
        return
    lines, depth = call.shape[::-1] if call.columnwise else call.shape
    # Rows of the result need no alignment of their count.
    line_unit = unit_of(lines) if call.columnwise else 1
    table, covered = None, (lines, depth)
    if call.group_sizes is not None:
        table = make_table(arch, call.encoding, call.rows, call.group_sizes, None)
        covered = (lines, table.padded_rows) if call.columnwise else (table.padded_rows, depth)
    runtime.launch(
        arch,
        dequantize,
        ceil_div(covered[0], LINES.value) * ceil_div(covered[1], DEPTH.value),
        as_bytes(call.data),
        call.scales,
        outputs.values,
        call.amax,
        table and table.entries,
        table.padded_rows if table else 0,
        lines // line_unit,
        depth // unit_of(depth),
        LINE_UNIT=line_unit,
        DEPTH_UNIT=unit_of(depth),
        COLUMNWISE=call.columnwise,
        LAYOUT=call.encoding.scale_layout(call.columnwise),
        ENCODING=call.encoding,
        num_warps=8,
        enable_fp_fusion=False,
    )


def unit_of(*extents: int) -> int:
    """An alignment class. There are few, so that changing sizes don't mean compiling again."""
    return next(unit for unit in (16, 8, 1) if unit == 1 or not any(x % unit for x in extents))


def results_of(outputs: FusedOutputs) -> tuple[Tensor | None, ...]:
    rowwise = outputs.rowwise_data, outputs.rowwise_scales
    return outputs.values, *rowwise, outputs.columnwise_data, outputs.columnwise_scales


def as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
