"""An expert layer's rows, made whole and then quantized."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from dualpath.reference import activations, quantize, widest_dtype
from dualpath.runtime.architectures import Architecture
from dualpath.specs.quantize import FusedCall
from dualpath.specs.routed import SAVED_BLOCK, TILE_COLUMNS, RoutedCall, RoutedOutputs, run_apart


@torch.no_grad()
def run(arch: Architecture, call: RoutedCall, outputs: RoutedOutputs) -> None:
    if call.companion:
        run_apart(run, quantize.run_fused, arch, call, outputs)
        return
    wide = widest_dtype(call.device)
    weights = 1.0 if call.row_weights is None else call.row_weights[:, None]
    if call.tokens is not None:
        tokens = call.tokens.where((call.tokens >= 0) & (call.tokens < len(call.x)), len(call.x))
        values = pad(call.x, (0, 0, 0, 1))[tokens].float() * weights
    elif call.dhidden is None:
        values = activations.apply(call.activation, call.x.to(wide), None)
    else:
        dhidden = call.dhidden.to(wide)
        upstream = weights * dhidden if call.gradient else None
        values = activations.apply(call.activation, preactivation(call).to(wide), upstream)
        if outputs.dots is not None:
            terms = pad(values * dhidden, (0, -call.columns % TILE_COLUMNS))
            outputs.dots.copy_(terms.view(*outputs.dots.shape, TILE_COLUMNS).sum(2))
            values = weights * values
    fused = FusedCall(values.to(call.dtype), encoding=call.encoding, group_sizes=call.group_sizes)
    quantize.run_fused(arch, fused._replace(rng_state=call.rng_state), outputs.fused)
    if outputs.dots is not None and outputs.group_sizes is not None:
        outputs.dots[int(outputs.group_sizes.sum()) :] = 0


def preactivation(call: RoutedCall) -> Tensor:
    if call.x_scales is None:
        return call.x.float()
    return call.x.float() * call.x_scales.repeat_interleave(SAVED_BLOCK, 1)[:, : call.x.shape[1]]
