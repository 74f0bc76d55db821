"""Which quantization calls the CuTe kernels take, and their launches. Imports the DSL lazily."""

import torch
from torch import Tensor

from dualpath.cute_kernels.jit import cache
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, nvidia_objections
from dualpath.cute_kernels.jit.target import target_of
from dualpath.cute_kernels.quantize import config as configs
from dualpath.runtime.architectures import Architecture
from dualpath.specs.buffers import GROUP_PADDING, round_up
from dualpath.specs.encoding import Encoding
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


def vector_build(arch: Architecture, call: FusedCall) -> Build:
    return _build(arch, call, True)


def general_build(arch: Architecture, call: FusedCall) -> Build:
    return _build(arch, call, False)


def _build(arch: Architecture, call: FusedCall, vectorized: bool) -> Build:
    dtype, encoding, grouped = call.x.dtype, call.encoding, call.group_sizes is not None
    if encoding is not None and encoding.tensor_scale:
        whole = encoding.columnwise and (grouped or call.x.shape[0] % encoding.block == 0)
        options = call.fake, grouped, vectorized, whole
        return Build(NVFP4, configs.choose_nvfp4(dtype, encoding, *options), target_of(arch))
    backward = call.dy is not None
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
        + _layout_objections("x", call.x)
        + _layout_objections("dy", call.dy)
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
    transposes = (
        encoding and encoding.columnwise and encoding.transposes and not encoding.tensor_scale
    )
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
    (_run_nvfp4 if call.tensor_scale else _run_fused)(arch, call, outputs, vector_build(arch, call))


def run_general(arch: Architecture, call: FusedCall, outputs: FusedOutputs) -> None:
    (_run_nvfp4 if call.tensor_scale else _run_fused)(
        arch, call, outputs, general_build(arch, call)
    )


def _run_fused(arch: Architecture, call: FusedCall, outputs: FusedOutputs, chosen: Build) -> None:
    x = call.x
    if not start_reductions(call, outputs) and not call.groups:
        return
    kernel, config = cache.kernel(chosen), chosen.config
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
        arch.multiprocessors * config.blocks_per_sm,
        grouping,
    )
    kernel(arguments, torch._C._cuda_getCurrentRawStream(x.get_device()))


def _run_nvfp4(arch: Architecture, call: FusedCall, outputs: FusedOutputs, chosen: Build) -> None:
    x, given = call.x, call.given_amax
    if not call.has_work and not call.groups:
        start_reductions(call, outputs)
        return
    kernel = cache.kernel(chosen)
    table, grouping = _place_groups(
        call.encoding, x.shape[0], call.group_sizes, outputs.group_sizes
    )
    arguments = (
        _matrix(x),
        tuple(map(_address, outputs[:7])),
        (0, 0, 0) if given is None else (given.data_ptr(), given.stride(0), given.stride(-1)),
        _address(call.rng_state),
        *x.shape,
        table.padded_rows if table else round_up(x.shape[0], GROUP_PADDING),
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


def dequantize_build(arch: Architecture, call: DequantizeCall) -> Build:
    grouped = call.group_sizes is not None
    pitch = 0 if not call.transposed or grouped else call.rows
    vectorized = (call.columns | pitch | call.data.data_ptr()) % 4 == 0
    options = call.dtype, call.encoding, call.columnwise, vectorized, grouped
    return Build(DEQUANTIZE, configs.choose_dequantize(*options), target_of(arch))


def dequantize_objections(arch: Architecture, call: DequantizeCall) -> list[str]:
    return nvidia_objections(arch) or build_objections(lambda: dequantize_build(arch, call))


def run_dequantize(arch: Architecture, call: DequantizeCall, outputs: DequantizeOutputs) -> None:
    if outputs.values.numel() == 0:
        return
    chosen = dequantize_build(arch, call)
    kernel = cache.kernel(chosen)
    table, grouping = _place_groups(call.encoding, call.rows, call.group_sizes, None)
    covered = (table.padded_rows if table else call.rows, call.columns)
    tiles = (-(-extent // tile) for extent, tile in zip(covered, chosen.config.tile, strict=True))
    addresses = map(_address, (call.data, call.scales, call.amax, outputs.values))
    kernel(
        (*addresses, *call.shape, *tiles, grouping),
        torch._C._cuda_getCurrentRawStream(call.data.get_device()),
    )
