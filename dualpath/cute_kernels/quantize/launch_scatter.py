"""Which tokens the scattering quantizer takes, and its launch. It imports the DSL lazily."""

from dualpath.cute_kernels.jit import launcher
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, hopper_objections
from dualpath.cute_kernels.jit.target import SM90
from dualpath.cute_kernels.quantize.config import SCATTER_WIDTH, ScatterConfig
from dualpath.cute_kernels.quantize.launch import layout_objections
from dualpath.runtime.architectures import Architecture
from dualpath.specs.buffers import ceil_div
from dualpath.specs.routed import ScatterCall, StripOutputs

MODULE = "dualpath.cute_kernels.quantize.scatter"


def objections(arch: Architecture, call: ScatterCall) -> list[str]:
    if reasons := hopper_objections(arch):
        return reasons
    if not all(x.numel() for x in (call.x, call.rows, call.offsets)):
        return ["there is nothing to quantize"]
    if call.x.shape[1] % SCATTER_WIDTH:
        return [f"a row has {call.x.shape[1]} values; it needs a multiple of {SCATTER_WIDTH}"]
    return layout_objections("x", call.x) or build_objections(lambda: build(arch, call))


def build(arch: Architecture, call: ScatterCall) -> Build:
    return Build(MODULE, ScatterConfig(call.x.dtype, call.encoding), SM90)


def run(arch: Architecture, call: ScatterCall, outputs: StripOutputs) -> None:
    from dualpath.cute_kernels.quantize.arguments import Matrix, ScatterArguments

    arguments = ScatterArguments(
        x=Matrix.of(call.x),
        tokens=call.rows.shape[0],
        top_k=call.rows.shape[1],
        columns=call.x.shape[1],
        strips=ceil_div(call.x.shape[1], call.encoding.block),
        rows=call.rows.data_ptr(),
        end=call.offsets.data_ptr() + 4 * (call.offsets.shape[0] - 1),
        data=outputs.data.data_ptr(),
        scales=outputs.scales.data_ptr(),
    )
    launcher.launch(build(arch, call), call.device, arguments)
