"""When two results agree.

An activation may round either way, which can change a byte. So the two paths' plain rows must be
within a step, and each path's bytes must be those that the other makes of its plain rows.
"""

from typing import Any

import torch
from torch import Tensor

from dualpath.ops.quantize.tolerance import derivative_floor
from dualpath.reference import activations
from dualpath.reference.routed import preactivation
from dualpath.specs.quantize import FusedCall
from dualpath.specs.routed import RoutedCall, RoutedOutputs
from dualpath.verify.comparison import Difference, Result, differences, exact_differences

_BYTES = [name for name in RoutedOutputs._fields if name not in ("values", "dots")]


def routed_differences(call: RoutedCall, first: Result, second: Result) -> list[Difference]:
    if call.tokens is not None:
        return exact_differences(call, first, second)
    if call.companion:
        return _with_companion(call, first, second)
    plain = call._replace(encoding=None, group_sizes=None, rng_state=None)
    a, b = ((x.rerun(plain) if call.encoding else x.outputs).values for x in (first, second))
    x, dhidden, upstream = preactivation(call), call.dhidden, None
    if call.gradient and call.row_weights is not None and dhidden is not None:
        upstream = call.row_weights[:, None] * dhidden
    floor = derivative_floor(FusedCall(x, upstream, call.activation), call.dtype)
    found = differences("values", a, b, floor)
    if dhidden is not None and not call.gradient:
        terms = (activations.apply(call.activation, x, None) * dhidden).abs().sum(1, keepdim=True)
        found += differences("dots", first.outputs.dots, second.outputs.dots, 2**-16 * terms)
    for own, values, other in ((first, a, second), (second, b, first)) if call.encoding else ():
        expected = other.rerun(_only_quantizing(call, values))
        for name in _BYTES:
            pair = getattr(own.outputs, name), getattr(expected, name)
            found += differences(name, *(pair if own is first else pair[::-1]))
    return found


def _with_companion(call: RoutedCall, *results: Result) -> list[Difference]:
    rows = (x._replace(outputs=x.outputs.without_companion) for x in results)
    companions = (x._replace(outputs=x.outputs.of_companion(call)) for x in results)
    other: Any = call.of_companion
    compare = routed_differences if call.gradient else exact_differences
    found = (x._replace(output=f"companion's {x.output}") for x in compare(other, *companions))
    return [*routed_differences(call._replace(companion=False), *rows), *found]


def _only_quantizing(call: RoutedCall, values: Tensor) -> RoutedCall:
    tokens = torch.arange(call.rows, dtype=torch.int32, device=call.device)
    gathered = RoutedCall(values, tokens, encoding=call.encoding, group_sizes=call.group_sizes)
    return gathered._replace(rng_state=call.rng_state)
