"""Attention's FLOPs, counted as torch does: every query with every key of its sequence."""

from torch import Tensor
from torch.nn import Parameter

from dualpath.reference.spans import spans
from dualpath.specs.attention import AttentionCall
from dualpath.specs.attention_backward import BackwardCall


def forward(call: AttentionCall) -> int:
    return 2 * _pairs(call) * (call.q.shape[-1] + call.v.shape[-1])


def backward(call: BackwardCall) -> int:
    """The GEMMs for S, dQ and dK run over Q's features, and those for dP and dV over V's."""
    return 2 * _pairs(call.forward) * (3 * call.forward.q.shape[-1] + 2 * call.forward.v.shape[-1])


def _pairs(call: AttentionCall) -> int:
    """The number of scores in all heads."""
    (rows, heads, _), paged = call.q.shape[-3:], call.page_table is not None
    if type(call.q) not in (Tensor, Parameter) or call.q.is_meta:
        # The lengths have no values, so the sequences are taken to share the rows equally.
        if call.dense:
            return heads * call.batch * rows * call.key_rows
        return heads * rows * call.key_rows // (1 if paged else max(call.batch, 1))
    queries = spans(call, call.cu_seqlens_q, call.with_query_lengths().seqlens_q, rows)
    keys = spans(call, call.cu_seqlens_k, call.seqlens_k, call.key_rows, paged)
    return heads * sum(m * n for (_, m), (_, n) in zip(queries, keys, strict=True))
