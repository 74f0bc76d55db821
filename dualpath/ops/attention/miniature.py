"""The small calls on which attention's kernels are tried before their first use."""

import itertools
import math

import torch
from torch import Tensor

from dualpath.ops.quantize.miniature import testing_values
from dualpath.specs.attention import AttentionCall
from dualpath.specs.sequence_scales import SequencesCall

# A prefill of several tiles, a decode long enough to be split, and a sequence without keys.
_QUERIES, _KEYS = (150, 1, 5), (170, 1100, 0)
_LEFT = 1050
_SPARE_ROWS = 3
_LARGEST_PAGE = 256


def miniature(call: AttentionCall) -> AttentionCall:
    """Keeps what picks a kernel: the dtypes, head sizes, grouping, softcap and paging."""
    device, generator = call.q.device, torch.Generator().manual_seed(0)
    group = call.q.shape[-2] // call.k.shape[-2]
    kv_heads = 2 if group <= 8 else 1

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    def prefix(lengths: tuple[int, ...]) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(lengths)], device=device)

    def operand(like: Tensor, lengths: tuple[int, ...], heads: int) -> Tensor:
        values = normal(sum(lengths) + _SPARE_ROWS, heads, like.shape[-1])
        values[-_SPARE_ROWS:] = math.nan
        return values.to(like.dtype).to(device)

    small = call._replace(
        q=operand(call.q, _QUERIES, kv_heads * group),
        k=operand(call.k, _KEYS, kv_heads),
        v=operand(call.v, _KEYS, kv_heads),
        cu_seqlens_q=prefix(_QUERIES),
        cu_seqlens_k=prefix(_KEYS),
        seqlens_q=None,
        seqlens_k=None,
        sinks=normal(kv_heads * group).to(device),
        causal=True,
        align="bottom_right",
        window=(_LEFT, None),
        scale=None,
        softcap=3.0 if call.cap else None,
        return_lse=True,
        deterministic=False,
        out=None,
        out_dtype=call.result_dtype,
    )
    factors = {
        name: torch.tensor(value, dtype=torch.float32, device=device)
        for name, value in dict(q_descale=0.7, k_descale=1.3, v_descale=0.6, out_scale=9.0).items()
        if getattr(call, name) is not None
    }
    small = small._replace(return_amax=bool(factors), **factors)  # type: ignore[arg-type]
    if call.page_table is None:
        return small
    # The sequences share pages, which lie in reverse order.
    page_size = min(call.k.shape[1], _LARGEST_PAGE)
    pages = -(-max(_KEYS) // page_size)
    k, v = (
        normal(pages, page_size, kv_heads, x.shape[-1]).to(x.dtype).to(device)
        for x in (call.k, call.v)
    )
    table = torch.arange(pages, device=device).flip(0).repeat(len(_KEYS), 1)
    return small._replace(
        k=k,
        v=v,
        cu_seqlens_k=None,
        seqlens_k=torch.tensor(_KEYS, device=device),
        page_table=table,
    )


def sequences_miniature(call: SequencesCall) -> SequencesCall:
    rows, heads, size = sum(_QUERIES) + _SPARE_ROWS, 2, call.x.shape[-1]
    x = testing_values(rows, heads * size, call.x).view(rows, heads, size)
    lengths = torch.tensor(_QUERIES, device=x.device)
    return call._replace(x=x, cu_seqlens=None, seqlens=lengths)
