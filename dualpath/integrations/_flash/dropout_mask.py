"""flash-attn 2's `S_dmask`, in plain PyTorch. It is for tests, and takes quadratic memory."""

import math

import torch
from torch import Tensor

from dualpath.reference.dropout import kept
from dualpath.specs.attention import AttentionCall
from dualpath.specs.buffers import round_up

_ROUNDING = 128  # flash-attn rounds both lengths up to this.


@torch.no_grad()
def signed_probabilities(call: AttentionCall, most_queries: int, most_keys: int) -> Tensor:
    """`exp(logit - the row's largest)` as `(B, H, Sq, Sk)`, negated where dropout removed it."""
    assert call.rng_state is not None
    q, k, heads = call.q, call.k, call.q.shape[-2]
    result = q.new_zeros(
        call.batch, heads, round_up(most_queries, _ROUNDING), round_up(most_keys, _ROUNDING)
    )
    if 0 in (q.numel(), k.numel(), result.numel()):
        return result
    h, i, j = (torch.arange(n, device=q.device) for n in (heads, most_queries, most_keys))
    # A probability that rounded to 0 would lose its sign.
    smallest = torch.finfo(q.dtype).tiny * torch.finfo(q.dtype).eps
    for b in range(call.batch):
        q_rows, queries = _sequence(q, call.cu_seqlens_q, None, b, i)
        k_rows, keys = _sequence(k, call.cu_seqlens_k, call.seqlens_k, b, j)
        logits = q_rows @ k_rows.repeat_interleave(call.group, 0).mT * call.softmax_scale
        if call.cap:
            logits = (logits / call.cap).tanh() * call.cap
        offset = j - (i[:, None] + keys - queries)
        if call.alibi_slopes is not None:
            logits -= call.alibi_slopes.expand(call.batch, heads)[b, :, None, None] * offset.abs()
        seen = (i[:, None] < queries) & (j < keys) & (offset >= -call.left) & (offset <= call.right)
        logits.masked_fill_(~seen, -math.inf)
        sizes = (logits - logits.amax(-1, keepdim=True)).exp_().clamp_(min=smallest)
        stays = kept(call.rng_state, call.dropout, b, h, i, j).transpose(0, 1)
        result[b, :, :most_queries, :most_keys] = sizes.where(stays, -sizes).where(seen, 0)
    return result


def _sequence(
    x: Tensor, prefix: Tensor | None, used: Tensor | None, b: int, positions: Tensor
) -> tuple[Tensor, Tensor | int]:
    """Sequence b as FP32 `(H, positions, D)`, with other rows after its end, and its length."""
    if prefix is None:
        return x[b].transpose(0, 1).float(), x.shape[1]
    padded = x[(prefix[b] + positions).clamp(0, x.shape[0] - 1)]
    return padded.transpose(0, 1).float(), prefix[b + 1] - prefix[b] if used is None else used[b]
