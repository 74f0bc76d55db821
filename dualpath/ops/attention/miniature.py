"""Small calls like a given one, on which attention's kernels are tried or compiled."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dualpath.cute_kernels.attention.decode import launch as decode
from dualpath.cute_kernels.attention.sm80.config import MMA_ROWS
from dualpath.reference import attention as reference
from dualpath.runtime import architectures
from dualpath.specs.attention import AttentionCall, AttentionOutputs
from dualpath.specs.attention_backward import BackwardCall
from dualpath.specs.buffers import ceil_div
from dualpath.specs.sequence_scales import scales_shape

# A prefill of several tiles, a decode long enough to be split, and a sequence without keys.
_QUERIES: tuple[int, ...] = (150, 1, 5)
_KEYS: tuple[int, ...] = (170, 1100, 0)
_DECODE_KEYS = (*_KEYS, 9)
_LEFT = 1050
_SPARE_ROWS = 3
_LARGEST_PAGE = 256
_SCALE_BYTES = (125, 129)  # In E8M0, this range is from 1/4 to 2.


def miniature(call: AttentionCall) -> AttentionCall:
    queries, keys = _QUERIES, _KEYS
    if not decode.call_objections(call):
        # The decode kernel is compiled for whether a mean sequence's rows outgrow one MMA.
        mean = min(decode.mean_queries(call), MMA_ROWS + 1)
        # The spare rows must not take the call past that kernel's limit.
        last = mean - _SPARE_ROWS if mean == decode.MOST_QUERIES else mean
        queries, keys = (mean, mean, mean, last), _DECODE_KEYS
    return made_up(call, queries, keys, torch.device("cpu"))._replace(window=(_LEFT, None))


def backward_miniature(call: BackwardCall) -> BackwardCall:
    """The forward results are the reference's, so no forward kernel is compiled or trusted."""
    forward = partial_tiles(call.forward)._replace(deterministic=call.forward.deterministic)
    out = forward.q.new_empty(forward.out_shape)
    lse = forward.q.new_empty(forward.lse_shape, dtype=torch.float32)
    reference.run(architectures.real(call.device), forward, AttentionOutputs(out, lse))
    return with_upstream(forward, out, lse)


def partial_tiles(call: AttentionCall) -> AttentionCall:
    """Several key tiles add to one query tile. One sequence has no keys, and one no queries."""
    return made_up(call, (150, 1, 5, 0), (170, 300, 0, 9), call.device)._replace(window=(140, None))


def with_upstream(forward: AttentionCall, out: Tensor, lse: Tensor) -> BackwardCall:
    """The backward call for random gradients of these results."""
    generator = torch.Generator(forward.device).manual_seed(0)
    dout, dlse = (torch.empty_like(x).normal_(generator=generator) for x in (out, lse))
    return BackwardCall(dout, out, lse, forward, dlse)


def other_sizes(call: AttentionCall) -> list[AttentionCall]:
    """One sequence as a prefill and, unless it trains, as decodes. Only the shapes are valid."""

    def resized(x: Tensor, rows: int) -> Tensor:
        return x.new_empty((1,) * (x.ndim - 3) + (rows, *x.shape[-2:]))

    one = call._replace(cu_seqlens_q=None, seqlens_q=call.q.new_ones(1, dtype=torch.int32))
    if call.page_table is None:
        one = one._replace(k=resized(call.k, _LARGEST_PAGE), v=resized(call.v, _LARGEST_PAGE))
    else:
        one = one._replace(page_table=call.page_table.new_zeros(1, _LARGEST_PAGE))
    counts = _QUERIES[:1] if call.q.requires_grad else (_QUERIES[0], 1, decode.MOST_QUERIES)
    return [one._replace(q=resized(call.q, count)) for count in counts]


def kv_heads_for(call: AttentionCall) -> int:
    return 2 if call.group <= 8 else 1


def made_up(
    call: AttentionCall, queries: Sequence[int], keys: Sequence[int], source: torch.device
) -> AttentionCall:
    """A causal call with these lengths, whose random values are drawn on the device `source`.

    It keeps what picks a kernel: the dtypes, head sizes, grouping, features, scaling and paging.
    """
    device, generator = call.device, torch.Generator(source).manual_seed(0)
    kv_heads = kv_heads_for(call)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device=source)

    def prefix(lengths: Sequence[int]) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(lengths)], device=device)

    def operand(like: Tensor, lengths: Sequence[int], heads: int) -> Tensor:
        values = normal(sum(lengths) + _SPARE_ROWS, heads, like.shape[-1])
        values[-_SPARE_ROWS:] = math.nan
        return values.to(like.dtype).to(device)

    def scales(of: Tensor) -> Tensor:
        shape = scales_shape(of, len(keys))
        drawn = torch.randint(*_SCALE_BYTES, shape, generator=generator, device=source)
        return drawn.to(device, torch.uint8)

    made = call._replace(
        q=operand(call.q, queries, kv_heads * call.group),
        cu_seqlens_q=prefix(queries),
        seqlens_q=None,
        sinks=normal(kv_heads * call.group).to(device),
        causal=True,
        align="bottom_right",
        window=(None, None),
        scale=None,
        softcap=3.0 if call.cap else None,
        return_lse=True,
        return_amax=call.fp8,
        deterministic=False,
        out=None,
        out_dtype=call.result_dtype,
    )
    if call.features.alibi:
        made = made._replace(alibi_slopes=normal(kv_heads * call.group).abs().to(device) / 256)
    if call.features.dropout:
        made = made._replace(dropout=0.25, rng_state=torch.tensor([1, 2], device=device))
    if call.features.key_ranges:
        # Each query loses a few keys at either end.
        rows = torch.arange(len(made.q), device=device)
        ends = torch.tensor([*keys, 0]).repeat_interleave(torch.tensor([*queries, _SPARE_ROWS]))
        ranges = torch.stack([rows % 13, ends.to(device) - rows % 7], 1)
        made = made._replace(key_ranges=ranges.int())
    if call.page_table is None:
        k, v = (operand(x, keys, kv_heads) for x in (call.k, call.v))
        made = made._replace(k=k, v=v, cu_seqlens_k=prefix(keys), seqlens_k=None)
    else:
        page_size = call.page_size
        if page_size > _LARGEST_PAGE:
            page_size = math.gcd(page_size, _LARGEST_PAGE)
        counts = [ceil_div(length, page_size) for length in keys]
        k, v = (
            normal(sum(counts), page_size, kv_heads, x.shape[-1]).to(x.dtype).to(device)
            for x in (call.k, call.v)
        )
        # The pages lie in reverse order.
        places = prefix(counts)[:-1, None] + torch.arange(max(counts), device=device)
        table, lengths = (len(k) - 1 - places).clamp(min=0), torch.tensor(keys, device=device)
        made = made._replace(k=k, v=v, cu_seqlens_k=None, seqlens_k=lengths, page_table=table)
    factors = {
        name: torch.tensor(value, dtype=torch.float32, device=device)
        for name, value in dict(q_descale=0.7, k_descale=1.3, v_descale=0.6, out_scale=9.0).items()
        if getattr(call, name) is not None
    }
    if call.microscaled:
        factors |= {f"{name}_descale": scales(getattr(made, name)) for name in "qkv"}
    return made._replace(**factors)  # type: ignore[arg-type]
