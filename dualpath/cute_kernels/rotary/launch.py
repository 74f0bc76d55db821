"""Which calls the CuTe kernel takes, and its launch. It imports the DSL lazily."""

from torch import Tensor

from dualpath.cute_kernels.jit import launcher
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, nvidia_objections
from dualpath.cute_kernels.jit.target import target_of
from dualpath.cute_kernels.rotary.config import VECTOR, WARPS, RotaryConfig
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs import rotary as spec
from dualpath.specs.attention import dense_strides, total_rows
from dualpath.specs.buffers import ceil_div
from dualpath.specs.rotary import AppendCall, AppendOutputs, RotaryCall, RotaryOutputs

MODULE = "dualpath.cute_kernels.rotary.kernel"

_READ_IN_VECTORS = {
    RotaryCall: ("x", "out", "cos", "sin"),
    AppendCall: ("k_cache", "v_cache", "k", "v", "q", "cos", "sin"),
}


def objections(arch: Architecture, call: RotaryCall | AppendCall) -> list[str]:
    tensors = {name: getattr(call, name) for name in _READ_IN_VECTORS[type(call)]}
    return (
        nvidia_objections(arch)
        or [why for name, x in tensors.items() if x is not None for why in _layout(name, x)]
        or build_objections(lambda: build(arch, call))
    )


def _layout(name: str, x: Tensor) -> list[str]:
    (*outer, inner), alignment = x.stride(), min(VECTOR * x.itemsize, 16)
    if x.shape[-1] % VECTOR:
        return [f"{name}'s last axis has size {x.shape[-1]}; it needs a multiple of {VECTOR}"]
    if inner != 1 or any(stride * x.itemsize % alignment for stride in outer):
        return [
            f"{name} has strides {x.stride()}; it needs a last stride of 1, and the others "
            f"multiples of {alignment} bytes"
        ]
    return [f"{name} is not aligned to {alignment} bytes"] if x.data_ptr() % alignment else []


def build(arch: Architecture, call: RotaryCall | AppendCall) -> Build:
    tables = spec.tables_of(call)
    config = RotaryConfig(
        call.k.dtype if isinstance(call, AppendCall) else call.x.dtype,
        None if tables is None else tables[0].dtype,
        tables is not None and call.interleaved,
        call.k_cache.dtype if isinstance(call, AppendCall) else None,
    )
    return Build(MODULE, config, target_of(arch))


@inlined
def run(
    arch: Architecture, call: RotaryCall | AppendCall, outputs: RotaryOutputs | AppendOutputs
) -> None:
    from dualpath.cute_kernels.rotary import arguments as records

    launch = spec.launch_of(call, outputs)

    def rows(x: Tensor) -> records.Rows:
        return records.Rows(x.data_ptr(), *(stride * x.itemsize for stride in dense_strides(x)[:3]))

    def matrix(x: Tensor | None, *strides: int) -> records.Matrix:
        if x is None:
            return records.Matrix(0, 0, 0, 0)
        row, column = strides or (0, *x.stride())[-2:]
        size = x.itemsize
        return records.Matrix(x.data_ptr(), row * size, column * size, int(size == 8))

    def indices(given: spec.Indices | None) -> records.Indices:
        tensor, entry_stride, token_stride, step = given or (None, 0, 0, 0)
        return records.Indices(matrix(tensor, entry_stride, token_stride), step)

    operands, warps = list[records.Operand](), 0
    for x in (launch.q, launch.k, launch.v):
        if x is None:
            nothing, absent = records.Rows(0, 0, 0, 0), matrix(None)
            fields = nothing, nothing, absent, indices(None), absent
            operands.append(records.Operand(*fields, 0, 0, 0, 0, end=warps))
            continue
        tokens, heads, size = x.source.shape[-3:]
        warps_per_token = ceil_div(heads * ceil_div(size, 2 * VECTOR), 32)
        warps = warps + total_rows(x.source) * warps_per_token
        operands.append(
            records.Operand(
                source=rows(x.source),
                target=rows(x.target),
                cu_seqlens=matrix(x.cu_seqlens),
                positions=indices(x.positions),
                descale=matrix(x.descale, *x.descale_strides),
                tokens=tokens,
                heads=heads,
                vectors=size // VECTOR,
                warps_per_token=warps_per_token,
                end=warps,
            )
        )
    blocks = ceil_div(warps + ceil_div(launch.batch, 32), WARPS)
    if blocks == 0:
        return
    cos, sin = launch.tables or (None, None)
    rotation = records.Rotation(
        cos=matrix(cos),
        sin=matrix(sin),
        rows=0 if cos is None else cos.shape[0],
        half=launch.pairs // VECTOR,
        sign=-1.0 if launch.conjugate else 1.0,
    )
    cache = records.Cache(
        indices(launch.places),
        matrix(launch.page_table),
        launcher.address(launch.totals),
        *launch.cache_shape,
    )
    q, k, v = operands
    arguments = records.Arguments(q, k, v, rotation, cache, launch.batch, blocks)
    launcher.launch(build(arch, call), call.device, arguments)
