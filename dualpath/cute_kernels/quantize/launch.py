"""Which quantization calls the CuTe kernels take, and their launches. It imports the DSL lazily."""

from typing import Any

import torch
from torch import Tensor

from dualpath.cute_kernels.jit import launcher
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.launcher import address
from dualpath.cute_kernels.jit.support import build_objections, nvidia_objections
from dualpath.cute_kernels.jit.target import target_of
from dualpath.cute_kernels.quantize import config as configs
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined, maximum
from dualpath.specs.buffers import GROUP_PADDING, ceil_div, round_up
from dualpath.specs.groups import Table, allocate_table
from dualpath.specs.quantize import (
    DequantizeCall,
    DequantizeOutputs,
    FusedCall,
    FusedOutputs,
    start_reductions,
)

FUSED = "dualpath.cute_kernels.quantize.fused"
NVFP4 = "dualpath.cute_kernels.quantize.nvfp4"
ACTIVATED_NVFP4 = "dualpath.cute_kernels.quantize.activated_nvfp4"
DEQUANTIZE = "dualpath.cute_kernels.quantize.dequantize"


def vector_build(arch: Architecture, call: FusedCall) -> Build:
    return _build(arch, call, True)


def general_build(arch: Architecture, call: FusedCall) -> Build:
    return _build(arch, call, False)


def _build(arch: Architecture, call: FusedCall, vectorized: bool) -> Build:
    dtype, encoding, grouped = call.x.dtype, call.encoding, call.group_sizes is not None
    backward = call.dy is not None
    if encoding is not None and encoding.tensor_scale:
        whole = encoding.columnwise and (grouped or call.x.shape[0] % encoding.block == 0)
        options = call.fake, grouped, vectorized, whole
        blocks = configs.choose_nvfp4(call.rounded_dtype, encoding, *options)
        if call.only_quantizes:
            return Build(NVFP4, blocks, target_of(arch))
        plain = configs.choose(
            dtype, call.activation, backward, None, False, call.dbias, vectorized
        )
        whole_runs = vectorized and bool(call.splits_into_tiles(configs.NVFP4_TILE[1]))
        activated = configs.choose_activated_nvfp4(plain, blocks, whole_runs)
        return Build(ACTIVATED_NVFP4, activated, target_of(arch))
    config = configs.choose(
        dtype, call.activation, backward, encoding, call.fake, call.dbias, vectorized, grouped
    )
    return Build(FUSED, config, target_of(arch))


def general_objections(arch: Architecture, call: FusedCall) -> list[str]:
    return nvidia_objections(arch) or build_objections(lambda: general_build(arch, call))


def vector_objections(arch: Architecture, call: FusedCall) -> list[str]:
    return (
        nvidia_objections(arch)
        or _shape_objections(call)
        + layout_objections("x", call.x)
        + layout_objections("dy", call.dy)
        or build_objections(lambda: vector_build(arch, call))
    )


def _shape_objections(call: FusedCall) -> list[str]:
    reasons, width, encoding = [], 16 // call.x.itemsize, call.encoding
    if encoding and encoding.tensor_scale:
        width = encoding.block
    if call.columns % width:
        reasons.append(f"the result has {call.columns} columns; it needs a multiple of {width}")
    if call.activation.gated and call.activation.interleave != 1:
        multiple = encoding.block if encoding and call.dy is not None else width
        if call.run % multiple:
            reasons.append(
                f"the gated operands lie {call.run} apart; it needs 1 or a multiple of {multiple}"
            )
    if encoding and encoding.columnwise and encoding.transposes and not encoding.tensor_scale:
        rows, multiple = call.x.shape[0], 4 * encoding.per_byte
        if call.group_sizes is None and rows % multiple:
            reasons.append(f"x has {rows} rows; transposing needs a multiple of {multiple}")
    return reasons


def layout_objections(name: str, tensor: Tensor | None) -> list[str]:
    if tensor is None:
        return []
    reasons, (row_stride, column_stride), width = [], tensor.stride(), 16 // tensor.itemsize
    if column_stride != 1:
        reasons.append(f"{name} has stride {column_stride} in its last axis; it needs 1")
    elif row_stride % width and tensor.shape[0] > 1:
        reasons.append(f"{name} has row stride {row_stride}; it needs a multiple of {width}")
    if tensor.data_ptr() % 16:
        reasons.append(f"{name} starts {tensor.data_ptr() % 16} bytes past a 16-byte boundary")
    return reasons


@inlined
def run_vector(arch: Architecture, call: FusedCall, outputs: FusedOutputs) -> None:
    _run(arch, call, outputs, vector_build(arch, call))


@inlined
def run_general(arch: Architecture, call: FusedCall, outputs: FusedOutputs) -> None:
    _run(arch, call, outputs, general_build(arch, call))


def _run(arch: Architecture, call: FusedCall, outputs: FusedOutputs, chosen: Build) -> None:
    (_run_nvfp4 if call.tensor_scale else _run_fused)(arch, call, outputs, chosen)


def _run_fused(arch: Architecture, call: FusedCall, outputs: FusedOutputs, chosen: Build) -> None:
    config = chosen.config
    if not start_reductions(call, outputs) and not call.groups:
        return
    row_tiles, across = call.tiles(config.tile_rows, config.tile_columns, config.paired)
    table = allocate_table(call.encoding, call.x.shape[0], call.group_sizes)
    row_tile_sums, wave = (
        _allocate_sums(call, row_tiles),
        arch.multiprocessors * config.blocks_per_sm,
    )
    arguments = _tile_arguments(call, outputs, row_tile_sums, table, row_tiles, across, wave)
    launcher.launch(chosen, call.device, arguments)


def _allocate_sums(call: FusedCall, row_tiles: int) -> Tensor | None:
    return call.x.new_empty((row_tiles, call.columns), dtype=torch.float32) if call.dbias else None


def _tile_arguments(
    call: FusedCall,
    outputs: FusedOutputs,
    row_tile_sums: Tensor | None,
    table: Table | None,
    row_tiles: int,
    across: int,
    wave: int,
) -> Any:
    """The result has only addresses, so the caller must keep the tensors until it has launched."""
    from dualpath.cute_kernels.quantize.arguments import Arguments, Grouping, Matrix, Outputs

    return Arguments(
        x=Matrix.of(call.x),
        dy=Matrix.of(call.dy),
        outputs=Outputs.of(outputs),
        row_tile_sums=address(row_tile_sums),
        rows=call.x.shape[0],
        columns=call.columns,
        run=call.run,
        row_tiles=row_tiles,
        tiles_across=maximum(across, 1),  # Without columns, the sizes still have to be written.
        wave=wave,
        grouping=Grouping.of(call.group_sizes, outputs.group_sizes, table),
    )


def _run_nvfp4(arch: Architecture, call: FusedCall, outputs: FusedOutputs, chosen: Build) -> None:
    from dualpath.cute_kernels.quantize.arguments import Grouping, Matrix, NVFP4Arguments, Outputs

    if not call.has_work and not call.groups:
        start_reductions(call, outputs)
        return
    rows, columns = call.x.shape[0], call.columns
    table = allocate_table(call.encoding, rows, call.group_sizes)
    arguments = NVFP4Arguments(
        x=Matrix.of(call.x),
        outputs=Outputs.of(outputs),
        given_amax=Matrix.of(call.given_amax),
        rng_state=address(call.rng_state),
        rows=rows,
        columns=columns,
        padded_rows=table.padded_rows if table else round_up(rows, GROUP_PADDING),
        groups=1 if call.groups is None else call.groups,
        grouping=Grouping.of(call.group_sizes, outputs.group_sizes, table),
    )
    if call.only_quantizes:
        launcher.launch(chosen, call.device, arguments)
        return
    tile_rows, tile_columns = configs.NVFP4_TILE
    row_tiles = ceil_div(rows, tile_rows)
    across = ceil_div(columns, tile_columns * chosen.config.tiles)
    row_tile_sums = _allocate_sums(call, row_tiles)
    inputs = _tile_arguments(call, outputs, row_tile_sums, None, row_tiles, across, wave=0)
    launcher.launch(chosen, call.device, arguments, inputs)


def dequantize_build(arch: Architecture, call: DequantizeCall) -> Build:
    grouped = call.group_sizes is not None
    pitch = 0 if not call.transposed or grouped else call.rows
    vectorized = (call.columns | pitch | call.data.data_ptr()) % 4 == 0
    options = call.dtype, call.encoding, call.columnwise, vectorized, grouped
    return Build(DEQUANTIZE, configs.choose_dequantize(*options), target_of(arch))


def dequantize_objections(arch: Architecture, call: DequantizeCall) -> list[str]:
    return nvidia_objections(arch) or build_objections(lambda: dequantize_build(arch, call))


@inlined
def run_dequantize(arch: Architecture, call: DequantizeCall, outputs: DequantizeOutputs) -> None:
    from dualpath.cute_kernels.quantize.arguments import Grouping
    from dualpath.cute_kernels.quantize.dequantize import Arguments

    if outputs.values.numel() == 0:
        return
    chosen = dequantize_build(arch, call)
    tile_rows, tile_columns = chosen.config.tile
    table = allocate_table(call.encoding, call.rows, call.group_sizes)
    arguments = Arguments(
        data=address(call.data),
        scales=address(call.scales),
        amax=address(call.amax),
        values=address(outputs.values),
        rows=call.rows,
        columns=call.columns,
        row_tiles=ceil_div(table.padded_rows if table else call.rows, tile_rows),
        tiles_across=ceil_div(call.columns, tile_columns),
        grouping=Grouping.of(call.group_sizes, None, table),
    )
    launcher.launch(chosen, call.device, arguments)
