"""Which quantization calls the CuTe kernels take, and their launches. Imports the DSL lazily."""

import torch
from torch import Tensor

from dualpath.architectures import Architecture
from dualpath.cute_kernels import cache
from dualpath.cute_kernels.quantize import config as configs
from dualpath.cute_kernels.support import TARGET, build_objections, hopper_objections
from dualpath.specs.quantize import (
    DequantizeCall,
    DequantizeOutputs,
    FusedCall,
    FusedOutputs,
    start_reductions,
)

FUSED = "dualpath.cute_kernels.quantize.fused"
DEQUANTIZE = "dualpath.cute_kernels.quantize.dequantize"


def configure(call: FusedCall, vectorized: bool) -> configs.FusedConfig:
    backward = call.dy is not None
    return configs.choose(
        call.x.dtype, call.activation, backward, call.encoding, call.fake, call.dbias, vectorized
    )


def general_objections(arch: Architecture, call: FusedCall) -> list[str]:
    return hopper_objections(arch) or build_objections(FUSED, lambda: configure(call, False))


def vector_objections(arch: Architecture, call: FusedCall) -> list[str]:
    return (
        hopper_objections(arch)
        or _shape_objections(call)
        + _layout_objections("x", call.x)
        + _layout_objections("dy", call.dy)
        or build_objections(FUSED, lambda: configure(call, True))
    )


def _shape_objections(call: FusedCall) -> list[str]:
    reasons, width, encoding = [], 16 // call.x.itemsize, call.encoding
    if call.columns % width:
        reasons.append(f"the result has {call.columns} columns; it needs a multiple of {width}")
    if call.activation.gated and call.activation.interleave != 1:
        multiple = encoding.block if encoding and call.dy is not None else width
        if call.run % multiple:
            reasons.append(
                f"the gated operands lie {call.run} apart; it needs 1 or a multiple of {multiple}"
            )
    if encoding and encoding.columnwise and not encoding.microscaled and call.x.shape[0] % 4:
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
    _run_fused(arch, call, outputs, configure(call, True))


def run_general(arch: Architecture, call: FusedCall, outputs: FusedOutputs) -> None:
    _run_fused(arch, call, outputs, configure(call, False))


def _run_fused(
    arch: Architecture, call: FusedCall, outputs: FusedOutputs, config: configs.FusedConfig
) -> None:
    x = call.x
    if not start_reductions(call, outputs):
        return
    kernel = cache.kernel(FUSED, config, TARGET)
    bands, across = call.tiles(config.tile_rows, config.tile_columns, config.paired)
    band_sums = x.new_empty(bands, call.columns, dtype=torch.float32) if call.dbias else None
    arguments = (
        _matrix(x),
        _matrix(call.dy),
        tuple(map(_address, outputs)),
        _address(band_sums),
        x.shape[0],
        call.columns,
        call.run,
        bands,
        across,
        arch.multiprocessors * config.resident,
    )
    kernel(arguments, torch._C._cuda_getCurrentRawStream(x.get_device()))


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _matrix(tensor: Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0) if tensor is None else (tensor.data_ptr(), *tensor.stride())


def configure_dequantize(call: DequantizeCall) -> configs.DequantizeConfig:
    vectorized = (call.shape[1] | call.data.shape[1] | call.data.data_ptr()) % 4 == 0
    return configs.DequantizeConfig(call.dtype, call.encoding, call.columnwise, vectorized)


def dequantize_objections(arch: Architecture, call: DequantizeCall) -> list[str]:
    return hopper_objections(arch) or build_objections(
        DEQUANTIZE, lambda: configure_dequantize(call)
    )


def run_dequantize(arch: Architecture, call: DequantizeCall, outputs: DequantizeOutputs) -> None:
    if outputs.values.numel() == 0:
        return
    kernel = cache.kernel(DEQUANTIZE, configure_dequantize(call), TARGET)
    tiles = (
        -(-extent // tile) for extent, tile in zip(call.shape, configs.DEQUANTIZE_TILE, strict=True)
    )
    addresses = map(_address, (call.data, call.scales, outputs.values))
    kernel(
        (*addresses, *call.shape, *tiles),
        torch._C._cuda_getCurrentRawStream(call.data.get_device()),
    )
