"""Which calls for an expert layer's rows the CuTe kernel takes. It imports the DSL lazily."""

from dualpath.cute_kernels.jit import launcher
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.launcher import address
from dualpath.cute_kernels.jit.support import build_objections, nvidia_objections
from dualpath.cute_kernels.jit.target import target_of
from dualpath.cute_kernels.quantize.config import NVFP4_TILE, choose_routed, choose_routed_nvfp4
from dualpath.cute_kernels.quantize.launch import layout_objections
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.buffers import ceil_div
from dualpath.specs.groups import allocate_table
from dualpath.specs.routed import TILE_COLUMNS, RoutedCall, RoutedOutputs

MODULE = "dualpath.cute_kernels.quantize.routed"
NVFP4 = "dualpath.cute_kernels.quantize.routed_nvfp4"
_WIDTH = 8


def build(arch: Architecture, call: RoutedCall) -> Build:
    rows = call.dtype, call.mode, call.activation, call.row_weights is not None
    if call.encoding is not None and call.tensor_scale:
        config = choose_routed_nvfp4(choose_routed(*rows, None), call.encoding)
        return Build(NVFP4, config, target_of(arch))
    tiles = choose_routed(*rows, call.encoding, call.whole_runs, call.companion)
    return Build(MODULE, tiles, target_of(arch))


def objections(arch: Architecture, call: RoutedCall) -> list[str]:
    return (
        nvidia_objections(arch)
        or _shape_objections(call)
        + layout_objections("x", call.x)
        + layout_objections("dhidden", call.dhidden)
        or build_objections(lambda: build(arch, call))
    )


def _shape_objections(call: RoutedCall) -> list[str]:
    width = call.x.shape[1] if call.mode == "gathered" else call.x.shape[1] // 2
    if width % _WIDTH:
        return [f"a row has {width} values; it needs a multiple of {_WIDTH}"]
    if call.tensor_scale and call.columns % (2 * _WIDTH):
        return [f"the result has {call.columns} columns; NVFP4 needs a multiple of {2 * _WIDTH}"]
    if call.activation.interleave > 1 and call.run % _WIDTH:
        return [f"the gated operands lie {call.run} apart; it needs 1 or a multiple of {_WIDTH}"]
    return []


@inlined
def run(arch: Architecture, call: RoutedCall, outputs: RoutedOutputs) -> None:
    from dualpath.cute_kernels.quantize.arguments import (
        Arguments,
        Grouping,
        Matrix,
        NVFP4Arguments,
        Outputs,
        RoutedArguments,
    )

    chosen = build(arch, call)
    down, across = call.tiles(NVFP4_TILE[0] if call.tensor_scale else chosen.config.tile.tile_rows)
    if down * across == 0:
        return
    if call.gradient and (call.companion or (not call.tensor_scale and chosen.config.paired)):
        across = ceil_div(call.columns // 2, TILE_COLUMNS)
    table = allocate_table(call.encoding, call.rows, call.group_sizes)
    tile = Arguments(
        x=Matrix.of(call.x),
        dy=Matrix.of(call.dhidden),
        outputs=Outputs.of(outputs.fused),
        row_tile_sums=0,
        rows=call.rows,
        columns=call.columns,
        run=call.run,
        row_tiles=down,
        tiles_across=across,
        wave=0,
        grouping=Grouping.of(call.group_sizes, outputs.group_sizes, table),
    )
    arguments = RoutedArguments(
        tile=tile,
        x_rows=call.x.shape[0],
        x_scales=Matrix.of(call.x_scales),
        tokens=address(call.tokens),
        row_weights=address(call.row_weights),
        dots=address(outputs.dots),
        companion_data=address(outputs.companion_data),
        companion_scales=address(outputs.companion_scales),
    )
    if not call.tensor_scale:
        launcher.launch(chosen, call.device, arguments)
        return
    assert table is not None
    blocks = NVFP4Arguments(
        x=Matrix.of(None),
        outputs=tile.outputs,
        given_amax=Matrix.of(None),
        rng_state=address(call.rng_state),
        rows=call.rows,
        columns=call.columns,
        padded_rows=table.padded_rows,
        groups=call.groups,
        grouping=tile.grouping,
    )
    launcher.launch(chosen, call.device, blocks, arguments)
