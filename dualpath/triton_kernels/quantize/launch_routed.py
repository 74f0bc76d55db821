"""The launch of the Triton kernel for an expert layer's rows. It imports Triton lazily."""

from dualpath.formats import MXFP8, encoding_of
from dualpath.runtime.architectures import HOPPER, Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.routed import TILE_COLUMNS, RoutedCall, RoutedOutputs
from dualpath.triton_kernels.common import runtime
from dualpath.triton_kernels.quantize.launch import (
    Shape,
    Tiles,
    _as_bytes,
    _place_groups,
    _results,
    _unit,
)

_TALL, _SHORT = Tiles(128, TILE_COLUMNS, 16), Tiles(32, TILE_COLUMNS, 4)


@inlined
def run(arch: Architecture, call: RoutedCall, outputs: RoutedOutputs) -> None:
    from dualpath.triton_kernels.quantize.routed import quantize_routed

    x, scales, table = call.x, call.x_scales, None
    if call.encoding is not None and call.group_sizes is not None:
        table = _place_groups(arch, call.encoding, call.rows, call.group_sizes, outputs.group_sizes)
    encoding = call.encoding or encoding_of(MXFP8())  # A call without one doesn't use it.
    tiles, early = (
        _TALL if encoding.tall_block else _SHORT,
        table is not None and arch.family is HOPPER,
    )
    down, across = call.tiles(tiles.rows)
    if down * across == 0:
        return
    dhidden, pairs = (x, 0) if call.dhidden is None else (call.dhidden, x.shape[1] // 2)
    unit = _unit(call.columns, pairs, x.stride(0), dhidden.stride(0))
    runtime.launch(
        arch,
        quantize_routed,
        down * across,
        *(_as_bytes(x), x.stride(0) // unit, x.stride(1), x.shape[0]),
        *((None, 0, 0) if scales is None else (scales, *scales.stride())),
        *(dhidden, dhidden.stride(0) // unit, dhidden.stride(1)),
        *(call.tokens, call.row_weights),
        # Triton can't put None in a tuple, so an input stands in for what isn't written.
        *(dhidden if output is None else _as_bytes(output) for output in _results(outputs.fused)),
        dots=outputs.dots,
        table=table and table.entries,
        capacity=table.padded_rows if table else 0,
        rows=call.rows,
        column_units=call.columns // unit,
        pair_units=pairs // unit,
        tiles_across=across,
        ACTIVATION=call.activation,
        ENCODING=encoding,
        SHAPE=Shape(
            rows=tiles.rows,
            columns=tiles.columns,
            unit=unit,
            run_unit=_unit(unit, call.activation.interleave),
            row_unit=1,
            backward=call.gradient,
            paired=False,
            quantized=call.encoding is not None,
            fake=False,
            row_layout=encoding.scale_layout(False),
            column_layout=encoding.scale_layout(True),
            ptx=arch.name.startswith("sm_"),
            fp8_conversion=arch.converts_fp8,
            early=early,
        ),
        **tiles.options(early),
    )
