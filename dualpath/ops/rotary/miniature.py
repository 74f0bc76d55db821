"""The small calls on which the rotary kernel is tried before its first use.

They keep what picks a kernel: the dtypes, the pairing, and whether anything is rotated.
"""

import torch
from torch import Tensor

from dualpath.ops.rotary.samples import tables
from dualpath.specs.rotary import AppendCall, RotaryCall

_SIZE, _WIDTH, _POSITIONS = 72, 48, 64
_BATCH, _PAGE_SIZE, _COLUMNS = 40, 5, 3  # A warp searches this many sequences in two rounds.


def rotary(call: RotaryCall) -> RotaryCall:
    cos, sin = (x.to(call.device) for x in tables(_POSITIONS, _WIDTH, call.cos.dtype))
    positions = torch.arange(-1, _POSITIONS, device=call.device)
    x = _values(call.x, len(positions), 9, _SIZE)
    return call._replace(x=x, cos=cos, sin=sin, positions=positions, out=None)


def append(call: AppendCall) -> AppendCall:
    device, pages = call.device, _BATCH * _COLUMNS
    sequences = torch.arange(_BATCH + 1, device=device)
    cu_seqlens, seqlens = sequences * 3 // 2, sequences[:-1] % (_PAGE_SIZE * _COLUMNS - 1)
    tokens = _BATCH * 3 // 2 + 1
    k, v = _values(call.k, 2, tokens, 2, _SIZE)
    k_cache, v_cache = _values(call.k_cache, 2, pages, _PAGE_SIZE, 2, _SIZE)
    table = torch.arange(pages, device=device).flip(0).view(_BATCH, _COLUMNS)
    descale = torch.tensor([0.003, 0.7], dtype=torch.float32, device=device) if call.fp8 else None
    made = AppendCall(
        k_cache, v_cache, k, v, None, descale, descale, seqlens, table, cu_seqlens,
        interleaved=call.interleaved,
    )  # fmt: skip
    if call.cos is None:
        return made
    cos, sin = (x.to(device) for x in tables(_POSITIONS, _WIDTH, call.cos.dtype))
    q = _values(call.k, tokens, 9, _SIZE)
    return made._replace(cos=cos, sin=sin, positions=seqlens, q=q, cu_seqlens_q=cu_seqlens)


def _values(like: Tensor, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
    return values.to(like.dtype).to(like.device)
