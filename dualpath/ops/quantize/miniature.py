"""The small calls on which a quantizer is tried before its first use."""

import math

import torch
from torch import Tensor

from dualpath.ops.quantize.samples import random_buffer
from dualpath.specs.buffers import buffers, laid_out
from dualpath.specs.quantize import DequantizeCall, FusedCall

# More than one tile each way. A call's own remainders are added, since they pick the kernel.
_ROWS, _COLUMNS = 160, 160
_SIZES = (131, 0, 20)


def testing_values(rows: int, columns: int, like: Tensor) -> Tensor:
    """Values of few bits, so that many are ties, in rows of every size. Some are not finite."""
    generator = torch.Generator().manual_seed(0)
    digits, exponents = (
        torch.randint(*bounds, (rows, columns), generator=generator, device="cpu").float()
        for bounds in ((-64, 65), (-8, -3))
    )
    exponents[:32] -= torch.arange(-4, 156, 5, device="cpu")[:, None]
    values = digits * 2**exponents
    values[40, 0], values[41, 1], values[42] = math.nan, -0.0, 0
    return values.to(like)


def fused(call: FusedCall) -> FusedCall:
    x, activation, rows = call.x, call.activation, _ROWS + call.x.shape[0] % 16
    columns = _COLUMNS
    if activation.gated:
        # Runs must be whole, and as wide as a block.
        run = activation.interleave or 256
        if call.tensor_scale and not activation.interleave and call.run % 128:
            run = 288  # NVFP4 has another kernel for halves that are no whole tiles.
        columns = 2 * run * -(-_COLUMNS // run)
    small = call._replace(x=testing_values(rows, columns, x), leading=None)
    if call.dy is not None:
        small = small._replace(dy=testing_values(rows, columns >> activation.gated, x).flip(0))
    if call.group_sizes is not None:
        small = small._replace(group_sizes=torch.tensor(_SIZES, device=x.device))
    if call.rng_state is not None:
        small = small._replace(rng_state=torch.tensor([1, 2], device=x.device))
    if not call.tensor_scale:
        # One infinity would leave nothing of NVFP4, whose scales follow the whole tensor's amax.
        small.x[-1, -1] = -math.inf
    return small._replace(
        given_amax=None, amax=not (call.tensor_scale or call.fake) and bool(call.encoding)
    )


def dequantize(call: DequantizeCall) -> DequantizeCall:
    device, generator = call.data.device, torch.Generator().manual_seed(0)
    sizes = None if call.group_sizes is None else torch.tensor(_SIZES, device=device)
    # An odd width picks the same kernel as a misaligned address does.
    columns = _COLUMNS + (call.columns | call.data.data_ptr()) % 4
    rows, groups = _ROWS + call.rows % 4, None if sizes is None else len(sizes)
    layouts = buffers(call.encoding, rows, columns, call.columnwise, groups)
    data, scales = (laid_out(random_buffer(x, generator).to(device), x) for x in layouts)
    amax = torch.rand(() if sizes is None else sizes.shape, generator=generator).to(device)
    small = call._replace(data=data, scales=scales, rows=rows, columns=columns, leading=None)
    return small._replace(amax=None if call.amax is None else amax, group_sizes=sizes)
