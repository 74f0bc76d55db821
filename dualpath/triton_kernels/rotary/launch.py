"""The launch of the Triton kernel, which takes any call. It imports Triton lazily."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dualpath.runtime.architectures import CPU, Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs import rotary as spec
from dualpath.specs.attention import dense_strides
from dualpath.specs.buffers import ceil_div
from dualpath.triton_kernels.common import runtime

_UNIT = 8  # Outer strides that are multiples of this allow 16-byte accesses.
_MOST_COLUMNS = 128
_TILE_ELEMENTS = 2048


class Shape(NamedTuple):
    """What is fixed at compile time about an operand. A row is one head of one token."""

    rows: int  # Rows per program.
    size: int
    pairs: int
    pair_columns: int  # Pairs per tile.
    rest_columns: int  # Unrotated features per tile.
    unit: int  # Outer strides count in this many elements. Above 1, features are adjacent.


class Config(NamedTuple):
    interleaved: bool
    table_unit: int
    e5m2: bool
    fp8_conversion: bool
    lengths: int  # New lengths per program.


@inlined
def run(
    arch: Architecture,
    call: spec.RotaryCall | spec.AppendCall,
    outputs: spec.RotaryOutputs | spec.AppendOutputs,
) -> None:
    from dualpath.triton_kernels.common.integers import disguised
    from dualpath.triton_kernels.rotary.kernel import rotate_and_append

    launch = spec.launch_of(call, outputs)

    def strided(tensor: Tensor, unit: int, strides: tuple[int, ...]) -> tuple[Any, ...]:
        values = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
        return values, *disguised((*(stride // unit for stride in strides[:-1]), strides[-1]))

    def optional(tensor: Tensor | None, *integers: int) -> tuple[Any, ...]:
        return () if tensor is None else (tensor, *disguised(integers or tensor.stride()))

    operands, shapes, ends = list[Any](), list[Shape | None](), [0]
    for x in (launch.q, launch.k, launch.v):
        if x is None:
            operands.append(())
            shapes.append(None)
            ends.append(ends[-1])
            continue
        shape = _shape(arch, x, 0 if x.positions is None else int(launch.pairs))
        rows = math.prod(x.source.shape[:-1])
        operands.append(
            (
                *(strided(y, shape.unit, dense_strides(y)) for y in (x.source, x.target)),
                disguised((rows, *x.source.shape[-3:-1])),
                optional(x.cu_seqlens),
                optional(*x.positions) if x.positions else (),
                optional(x.descale, *x.descale_strides),
            )
        )
        shapes.append(shape)
        ends.append(ends[-1] + ceil_div(rows, shape.rows))
    table_unit = _unit(*launch.tables) if launch.tables else 1
    e5m2 = launch.k is not None and launch.k.target.dtype == torch.float8_e5m2
    config = Config(launch.interleaved, table_unit, e5m2, arch.converts_fp8, 128)
    programs = ends[-1] + ceil_div(launch.batch, config.lengths)
    if programs == 0:
        return
    runtime.launch(
        arch,
        rotate_and_append,
        programs,
        *operands,
        tuple(strided(x, table_unit, x.stride()) for x in launch.tables or ()),
        optional(*launch.places) if launch.places else (),
        optional(launch.page_table),
        launch.totals,
        *ends[1:],
        launch.tables[0].shape[0] if launch.tables else 0,
        -1.0 if launch.conjugate else 1.0,
        launch.batch,
        *launch.cache_shape,
        *shapes,
        config,
        num_warps=4,
        enable_fp_fusion=False,
    )


def _shape(arch: Architecture, x: spec.Operand, pairs: int) -> Shape:
    size = int(x.source.shape[-1])
    pair_columns, rest_columns = _columns(pairs), _columns(size - 2 * pairs)
    # The interpreter pays per operation, not per element.
    rows = 256 if arch.family is CPU else _TILE_ELEMENTS // max(2 * pair_columns, rest_columns, 16)
    return Shape(rows, size, pairs, pair_columns, rest_columns, _unit(x.source, x.target))


def _columns(count: int) -> int:
    return min(1 << max(count - 1, 0).bit_length(), _MOST_COLUMNS)


def _unit(*tensors: Tensor) -> int:
    for tensor in tensors:
        *outer, inner = tensor.stride()
        if inner != 1 or any(stride % _UNIT for stride in outer):
            return 1
    return _UNIT
