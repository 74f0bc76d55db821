"""Which quantization calls the CuTe kernels take, and their launches. Imports the DSL lazily."""

from typing import Any

import torch
from torch import Tensor

from dualpath.architectures import Architecture
from dualpath.cute_kernels import cache
from dualpath.cute_kernels.quantize import config as configs
from dualpath.cute_kernels.support import TARGET, build_objections, hopper_objections
from dualpath.formats import BAND, Encoding, round_up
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
DEQUANTIZE = "dualpath.cute_kernels.quantize.dequantize"


def configure(call: FusedCall, vectorized: bool) -> Any:
    dtype, encoding, grouped = call.x.dtype, call.encoding, call.group_sizes is not None
    if encoding is not None and encoding.fp4:
        whole = encoding.columnwise and (grouped or call.x.shape[0] % encoding.block == 0)
        return configs.choose_nvfp4(dtype, encoding, call.fake, grouped, vectorized, whole)
    backward = call.dy is not None
    return configs.choose(
        dtype, call.activation, backward, encoding, call.fake, call.dbias, vectorized, grouped
    )


def module_of(call: FusedCall) -> str:
    return NVFP4 if call.fp4 else FUSED


def general_objections(arch: Architecture, call: FusedCall) -> list[str]:
    return hopper_objections(arch) or build_objections(
        module_of(call), lambda: configure(call, False)
    )


def vector_objections(arch: Architecture, call: FusedCall) -> list[str]:
    return (
        hopper_objections(arch)
        or _shape_objections(call)
        + _layout_objections("x", call.x)
        + _layout_objections("dy", call.dy)
        or build_objections(module_of(call), lambda: configure(call, True))
    )


def _shape_objections(call: FusedCall) -> list[str]:
    reasons, width, encoding = [], 16 // call.x.itemsize, call.encoding
    if encoding and encoding.fp4:
        width = encoding.block
    if call.columns % width:
        reasons.append(f"the result has {call.columns} columns; it needs a multiple of {width}")
    if call.activation.gated and call.activation.interleave != 1:
        multiple = encoding.block if encoding and call.dy is not None else width
        if call.run % multiple:
            reasons.append(
                f"the gated operands lie {call.run} apart; it needs 1 or a multiple of {multiple}"
            )
    transposes = encoding and encoding.columnwise and encoding.block == 128
    if transposes and call.group_sizes is None and call.x.shape[0] % 4:
        reasons.append(f"x has {call.x.shape[0]} rows; transposing needs a multiple of 4")
    return reasons


def _layout_objections(name: str, tensor: Tensor | None) -> list[str]:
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


def run_vector(arch: Architecture, call: FusedCall, outputs: FusedOutputs) -> None:
    (_run_nvfp4 if call.fp4 else _run_fused)(arch, call, outputs, configure(call, True))


def run_general(arch: Architecture, call: FusedCall, outputs: FusedOutputs) -> None:
    (_run_nvfp4 if call.fp4 else _run_fused)(arch, call, outputs, configure(call, False))


def _run_fused(
    arch: Architecture, call: FusedCall, outputs: FusedOutputs, config: configs.FusedConfig
) -> None:
    x = call.x
    if not start_reductions(call, outputs) and not call.groups:
        return
    kernel = cache.kernel(FUSED, config, TARGET)
    bands, across = call.tiles(config.tile_rows, config.tile_columns, config.paired)
    band_sums = x.new_empty(bands, call.columns, dtype=torch.float32) if call.dbias else None
    _table, grouping = _place_groups(
        call.encoding, x.shape[0], call.group_sizes, outputs.group_sizes
    )
    arguments = (
        _matrix(x),
        _matrix(call.dy),
        tuple(map(_address, outputs[:7])),
        _address(band_sums),
        x.shape[0],
        call.columns,
        call.run,
        bands,
        max(across, 1),  # without columns, the sizes still have to be written
        arch.multiprocessors * config.resident,
        grouping,
    )
    kernel(arguments, torch._C._cuda_getCurrentRawStream(x.get_device()))


def _run_nvfp4(
    arch: Architecture, call: FusedCall, outputs: FusedOutputs, config: configs.NVFP4Config
) -> None:
    x, given = call.x, call.given_amax
    if not call.has_work and not call.groups:
        start_reductions(call, outputs)
        return
    kernel = cache.kernel(NVFP4, config, TARGET)
    table, grouping = _place_groups(
        call.encoding, x.shape[0], call.group_sizes, outputs.group_sizes
    )
    arguments = (
        _matrix(x),
        tuple(map(_address, outputs[:7])),
        (0, 0, 0) if given is None else (given.data_ptr(), given.stride(0), given.stride(-1)),
        _address(call.rng_state),
        *x.shape,
        table.padded_rows if table else round_up(x.shape[0], BAND),
        1 if call.groups is None else call.groups,
        grouping,
    )
    kernel(arguments, torch._C._cuda_getCurrentRawStream(x.get_device()))


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _matrix(tensor: Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0) if tensor is None else (tensor.data_ptr(), *tensor.stride())


def _place_groups(
    encoding: Encoding | None, rows: int, sizes: Tensor | None, clamped: Tensor | None
) -> tuple[Table | None, tuple[int, ...]]:
    """A table, which must be kept until the launch, and the `Grouping` to fill it."""
    if encoding is None or sizes is None:
        return None, (0,) * 8
    table, size = allocate_table(encoding, rows, sizes), sizes.itemsize
    given = (sizes.data_ptr(), sizes.stride(0) * size, size, sizes.shape[0])
    return table, (*given, _address(clamped), table.entries.data_ptr(), *table[1:])


def configure_dequantize(call: DequantizeCall) -> configs.DequantizeConfig:
    grouped = call.group_sizes is not None
    pitch = 0 if not call.transposed or grouped else call.rows
    vectorized = (call.columns | pitch | call.data.data_ptr()) % 4 == 0
    return configs.DequantizeConfig(call.dtype, call.encoding, call.columnwise, vectorized, grouped)


def dequantize_objections(arch: Architecture, call: DequantizeCall) -> list[str]:
    return hopper_objections(arch) or build_objections(
        DEQUANTIZE, lambda: configure_dequantize(call)
    )


def run_dequantize(arch: Architecture, call: DequantizeCall, outputs: DequantizeOutputs) -> None:
    if outputs.values.numel() == 0:
        return
    kernel = cache.kernel(DEQUANTIZE, configure_dequantize(call), TARGET)
    table, grouping = _place_groups(call.encoding, call.rows, call.group_sizes, None)
    covered = (table.padded_rows if table else call.rows, call.columns)
    tiles = (
        -(-extent // tile) for extent, tile in zip(covered, configs.DEQUANTIZE_TILE, strict=True)
    )
    addresses = map(_address, (call.data, call.scales, call.amax, outputs.values))
    kernel(
        (*addresses, *call.shape, *tiles, grouping),
        torch._C._cuda_getCurrentRawStream(call.data.get_device()),
    )
