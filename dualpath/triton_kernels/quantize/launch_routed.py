"""The launch of the Triton kernel for an expert layer's rows. It imports Triton lazily."""

from dualpath.formats import MXFP8, encoding_of
from dualpath.runtime.architectures import HOPPER, Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.groups import Table
from dualpath.specs.routed import TILE_COLUMNS, RoutedCall, RoutedOutputs, run_apart
from dualpath.triton_kernels.common import runtime
from dualpath.triton_kernels.quantize.launch import (
    Tiles,
    as_bytes,
    make_table,
    results_of,
    run_fused,
    shapes_of,
    unit_of,
)

_TALL, _SHORT = Tiles(128, TILE_COLUMNS, 16), Tiles(32, TILE_COLUMNS, 4)


@inlined
def run(arch: Architecture, call: RoutedCall, outputs: RoutedOutputs) -> None:
    if call.companion:
        run_apart(run, run_fused, arch, call, outputs)
        return
    table = None
    if outputs.amax is not None:
        outputs.amax.zero_()
    if call.encoding is not None and call.group_sizes is not None:
        table = make_table(arch, call.encoding, call.rows, call.group_sizes, outputs.group_sizes)
    if call.tensor_scale:
        _launch(arch, call, outputs._replace(dots=None), table, finds_amax=True)
    _launch(arch, call, outputs, table, finds_amax=False)


def _launch(
    arch: Architecture,
    call: RoutedCall,
    outputs: RoutedOutputs,
    table: Table | None,
    finds_amax: bool,
) -> None:
    from dualpath.triton_kernels.quantize.routed import quantize_routed

    x, scales, early = call.x, call.x_scales, table is not None and arch.family is HOPPER
    encoding = call.encoding or encoding_of(MXFP8())  # A call without one doesn't use it.
    tiles = _TALL if encoding.tall_block else _SHORT
    down, across = call.tiles(tiles.rows)
    if down * across == 0:
        return
    dhidden = x if call.dhidden is None else call.dhidden
    pairs = x.shape[1] // 2 if call.tokens is None else 0
    unit = unit_of(call.columns, pairs, x.stride(0), dhidden.stride(0))
    runtime.launch(
        arch,
        quantize_routed,
        down * across,
        *(as_bytes(x), x.stride(0) // unit, x.stride(1), x.shape[0]),
        *((None, 0, 0) if scales is None else (scales, *scales.stride())),
        *(dhidden, dhidden.stride(0) // unit, dhidden.stride(1)),
        *(call.tokens, call.row_weights),
        # Triton can't put None in a tuple, so an input stands in for what isn't written.
        *(dhidden if output is None else as_bytes(output) for output in results_of(outputs.fused)),
        dots=outputs.dots,
        table=table and table.entries,
        capacity=table.padded_rows if table else 0,
        amax=outputs.amax,
        group_count=0 if call.groups is None else call.groups,
        rng_state=call.rng_state,
        rows=call.rows,
        column_units=call.columns // unit,
        pair_units=pairs // unit,
        tiles_across=across,
        ACTIVATION=call.activation,
        ENCODING=encoding,
        **shapes_of(
            arch,
            tiles,
            unit,
            call.activation,
            encoding,
            whole_columns=True,
            early=early,
            backward=call.gradient,
            paired=False,
            quantized=call.encoding is not None,
        ),
        FINDS_AMAX=finds_amax,
        **tiles.options(early),
    )
