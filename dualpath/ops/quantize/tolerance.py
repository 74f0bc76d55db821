"""Debug mode's checks of values, and when two quantization results agree.

Two kernels must write the same bytes. The reference's activation may round the other way, which
can change a byte, so against it a kernel is judged in two steps: its plain result must be within a
step of the reference's, and its bytes must be the reference's bytes for that plain result.
"""

import torch
from torch import Tensor

from dualpath.specs.activations import Activation
from dualpath.specs.quantize import DequantizeCall, FusedCall, FusedOutputs
from dualpath.verify.comparison import Difference, Result, differences


def check_values(call: FusedCall | DequantizeCall) -> None:
    fused = isinstance(call, FusedCall)
    if call.group_sizes is not None:
        name, sizes = "group_sizes" if fused else "qt.group_sizes", call.group_sizes.tolist()
        rows = call.x.shape[0] if isinstance(call, FusedCall) else call.rows
        for index, size in enumerate(sizes):
            if size < 0:
                raise ValueError(f"{name}[{index}] is {size}; it must not be negative")
        if sum(sizes) > rows:
            raise ValueError(f"{name} sums to {sum(sizes)}; there are only {rows} rows")
    if isinstance(call, FusedCall) and call.given_amax is not None:
        wrong = call.given_amax[~(call.given_amax >= 0)]
        if len(wrong):
            raise ValueError(f"amax holds {wrong[0].item()}; it must not be negative or NaN")


def fused_differences(call: FusedCall, first: Result, second: Result) -> list[Difference]:
    call = call._replace(leading=None)
    plain = call._replace(encoding=None, amax=False, dbias=False)
    found, a, b = [], first.outputs, second.outputs
    if call.dbias:
        # Each path adds the rows in its own order.
        terms = second.rerun(plain).values.float().abs().sum(0)
        found += differences(
            "dbias", a.dbias, b.dbias, 2**-17 * terms + derivative_floor(call, call.x.dtype).sum()
        )
    if "reference" in (first.path, second.path) and call.activation.function != "identity":
        values_a, values_b = (
            result.rerun(plain).values
            if call.encoding
            else result.outputs.values.view(call.x.shape[0], call.columns)
            for result in (first, second)
        )
        found += differences("values", values_a, values_b, derivative_floor(call, call.x.dtype))
        if call.encoding is None:
            return found
        requantize = call._replace(dy=None, activation=Activation(), dbias=False)
        if first.path == "reference":
            a = first.rerun(requantize._replace(x=values_b))
        else:
            b = second.rerun(requantize._replace(x=values_a))
    for name in FusedOutputs._fields:
        if name != "dbias":
            found += differences(name, getattr(a, name), getattr(b, name))
    return found


def derivative_floor(call: FusedCall, dtype: torch.dtype) -> Tensor:
    """Per row, the absolute error of a derivative near its zero, times what multiplies it."""
    if call.dy is None or call.x.numel() == 0:
        return call.x.new_zeros((), dtype=torch.float32)
    dy, x = (t.float().abs().nan_to_num(0.0, 0.0).amax(1, keepdim=True) for t in (call.dy, call.x))
    factor = x + abs(call.activation.offset) if call.activation.gated else 1
    return dy * factor * (2**-28 if dtype == torch.float32 else 2**-18)
