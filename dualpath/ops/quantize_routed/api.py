"""The op that makes an expert layer's rows and quantizes them in one pass. It is not public."""

from typing import Any

import torch
from torch import Tensor

from dualpath.cute_kernels.quantize import launch_routed as cute
from dualpath.ops import kernels
from dualpath.ops.quantize.declare import with_rng_state
from dualpath.ops.quantize.lower import empty_direction
from dualpath.ops.quantize_routed import samples, tolerance
from dualpath.ops.quantize_routed.arguments import RoutedArguments, lower, validate
from dualpath.reference import routed as reference
from dualpath.runtime import frontend, library
from dualpath.runtime.registry import Checks, Op
from dualpath.specs.buffers import ceil_div
from dualpath.specs.routed import TILE_COLUMNS, RoutedCall, RoutedOutputs
from dualpath.triton_kernels.quantize import launch_routed as triton


def quantize_routed(x: Tensor, **arguments: Any) -> RoutedOutputs:
    """Takes the fields of `RoutedArguments`. Without a format, the result is plain values."""
    return frontend.call(OP, RoutedArguments(x, **arguments))


def _allocate(call: RoutedCall) -> RoutedOutputs:
    x, rows, columns, groups = call.x, call.rows, call.columns, call.groups
    (rowwise_data, rowwise_scales), (columnwise_data, columnwise_scales) = (
        empty_direction(x, call.encoding, rows, columns, columnwise, groups)
        for columnwise in (False, True)
    )
    companion_data = companion_scales = None
    if call.companion:
        other = call.of_companion
        companion_data, companion_scales = empty_direction(
            x, other.encoding, rows, other.columns, call.gradient, groups
        )
    has_dots = call.mode == "hidden" or (call.companion and call.gradient)
    parts = rows, ceil_div(x.shape[1] // 2, TILE_COLUMNS)
    return RoutedOutputs(
        values=x.new_empty((rows, columns), dtype=call.dtype) if call.encoding is None else None,
        rowwise_data=rowwise_data,
        rowwise_scales=rowwise_scales,
        columnwise_data=columnwise_data,
        columnwise_scales=columnwise_scales,
        amax=x.new_empty((2, groups or 0), dtype=torch.float32) if call.tensor_scale else None,
        group_sizes=None if groups is None else x.new_empty((groups,), dtype=torch.int32),
        dots=x.new_empty(parts, dtype=torch.float32) if has_dots else None,
        companion_data=companion_data,
        companion_scales=companion_scales,
    )


OP = library.register(
    Op[RoutedArguments, RoutedCall, RoutedOutputs](
        quantize_routed,
        arguments=RoutedArguments,
        outputs=RoutedOutputs,
        validate=validate,
        prepare=with_rng_state,
        lower=lower,
        allocate=_allocate,
        kernels=(
            kernels.cute("quantize_routed", cute, kernels.OF_QUANTIZERS, may_hang=False),
            kernels.triton("quantize_routed", triton.run),
            kernels.reference("quantize_routed", reference.run),
        ),
        checks=Checks(
            tolerance.routed_differences,
            typical=samples.typical,
            sample=samples.sample,
            variants=samples.VARIANTS,
            miniature=samples.miniature,
        ),
    )
)
