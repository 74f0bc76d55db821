"""Launches of the Triton quantization kernels, which take any call. Imports Triton lazily."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.architectures import CPU, Architecture
from dualpath.formats import MXFP8, Encoding
from dualpath.specs.quantize import (
    DequantizeCall,
    DequantizeOutputs,
    FusedCall,
    FusedOutputs,
    start_reductions,
)
from dualpath.triton_kernels import runtime

_DBIAS_COLUMNS = 32


class Tiles(NamedTuple):
    rows: int
    columns: int
    warps: int


class Shape(NamedTuple):
    """Everything else that is fixed at compile time."""

    rows: int
    columns: int
    unit: int  # divides the columns and every row stride
    run_unit: int  # divides the runs of gated operands too
    row_unit: int
    backward: bool
    paired: bool  # a program computes both gradients of a gated backward
    quantized: bool
    fake: bool
    row_layout: str
    column_layout: str
    ptx: bool
    fp8_conversion: bool


def choose_tiles(arch: Architecture, call: FusedCall) -> Tiles:
    encoding = call.encoding
    if encoding and not encoding.microscaled and (encoding.square or encoding.columnwise):
        return Tiles(128, 128, 16)
    if arch.family is CPU:
        return Tiles(32, 512, 4)  # the interpreter pays per operation, not per element
    return Tiles(32, 128, 8 if call.x.dtype == torch.float32 else 4)


def run_fused(arch: Architecture, call: FusedCall, outputs: FusedOutputs) -> None:
    from dualpath.triton_kernels.quantize.fused import fused_quantize, sum_bands

    if not start_reductions(call, outputs):
        return
    x, dy = call.x, call.x if call.dy is None else call.dy
    encoding = call.encoding or Encoding.of(MXFP8())  # unused without one
    gated, backward = call.activation.gated, call.dy is not None
    paired = gated and backward and call.splits_into_blocks
    tiles = choose_tiles(arch, call)
    bands, across = call.tiles(tiles.rows, tiles.columns, paired)
    pairs = x.shape[1] // 2 if gated else 0
    unit = _unit(call.columns, pairs, x.stride(0), dy.stride(0))
    row_unit = _unit(x.shape[0]) if encoding.columnwise and not encoding.microscaled else 1
    band_sums = x.new_empty(bands, call.columns, dtype=torch.float32) if call.dbias else None
    runtime.launch(
        arch,
        fused_quantize,
        bands * across,
        *(x, x.stride(0) // unit, x.stride(1)),
        *(dy, dy.stride(0) // unit, dy.stride(1)),
        # Triton can't put None in a tuple, so x stands in for what isn't written.
        *(x if output is None else _as_bytes(output) for output in outputs[:-1]),
        has_amax=int(call.amax),
        band_sums=band_sums,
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
            _unit(unit, call.activation.interleave),
            row_unit,
            backward,
            paired,
            call.encoding is not None,
            call.fake,
            encoding.scale_layout(False),
            encoding.scale_layout(True),
            ptx=arch.name.startswith("sm_"),
            fp8_conversion=arch.converts_to_fp8,
        ),
        num_warps=tiles.warps,
        enable_fp_fusion=False,
    )
    if band_sums is not None:
        programs = -(-call.columns // _DBIAS_COLUMNS)
        arguments = (band_sums, outputs.dbias, bands, call.columns, _DBIAS_COLUMNS)
        runtime.launch(arch, sum_bands, programs, *arguments, enable_fp_fusion=False)


def run_dequantize(arch: Architecture, call: DequantizeCall, outputs: DequantizeOutputs) -> None:
    from dualpath.triton_kernels.quantize.dequantize import DEPTH, LINES, dequantize

    if outputs.values.numel() == 0:
        return
    lines, depth = call.shape[::-1] if call.columnwise else call.shape
    # Rows of the result need no alignment of their count.
    line_unit = _unit(lines) if call.columnwise else 1
    runtime.launch(
        arch,
        dequantize,
        -(-lines // LINES.value) * -(-depth // DEPTH.value),
        _as_bytes(call.data),
        call.scales,
        outputs.values,
        lines // line_unit,
        depth // _unit(depth),
        LINE_UNIT=line_unit,
        DEPTH_UNIT=_unit(depth),
        COLUMNWISE=call.columnwise,
        LAYOUT=call.encoding.scale_layout(call.columnwise),
        ENCODING=call.encoding,
        num_warps=8,
        enable_fp_fusion=False,
    )


def _unit(*extents: int) -> int:
    """An alignment class. There are few, so that changing sizes don't mean compiling again."""
    common = math.gcd(16, *extents)
    return common if common >= 8 else 1


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
