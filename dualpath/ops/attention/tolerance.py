"""When two attention results agree.

A row is one head of one token. It passes at once if its error is a small share of its own norm.
Any other row may be ill-conditioned, so its terms are worked out, and it gets the tolerance that
they call for.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dualpath.ops.attention import rounding, row_blocks
from dualpath.ops.attention.rounding import Precision, WeightedSum
from dualpath.reference import attention as reference
from dualpath.reference import widest_dtype
from dualpath.specs.attention import AttentionCall
from dualpath.specs.attention_backward import BackwardCall
from dualpath.verify import comparison, rounded_sums
from dualpath.verify.comparison import Difference, Result

# A row passes at once if its relative error is at most this share of that of one rounded weight.
_AT_ONCE = 0.75


class _Rows:
    """One output of two results, with the error and the tolerance of each row."""

    def __init__(self, name: str, results: Sequence[Result], precision: Precision) -> None:
        self.name, self.thorough = name, any(result.thorough for result in results)
        self.roundings = precision.roundings
        self.a, self.b = (getattr(result.outputs, name) for result in results)
        apart = comparison.beyond_rounding(self.a, self.b).flatten(0, -3)
        # Whether it is wrong for just one result to be finite is decided apart from the rest.
        self.one_finite = apart.isinf().any(-1)
        self.error = apart.nan_to_num_(0.0, 0.0).norm(dim=-1).nan_to_num_(0.0)
        size = self.b.float().nan_to_num(0.0, 0.0, 0.0).norm(dim=-1).flatten(0, -2)
        self.allowed = size.nan_to_num_(0.0, 0.0) * (_AT_ONCE * precision.relative)

    def doubtful_tokens(self) -> Tensor:
        return ((self.error > (0 if self.thorough else self.allowed)) | self.one_finite).any(-1)

    def examine(self, call: AttentionCall, rows: Tensor, terms: WeightedSum) -> None:
        """Gives these tokens' rows the tolerance that their terms call for."""
        a, b = (row_blocks.take(call, x, rows) for x in (self.a, self.b))
        beyond = comparison.beyond_rounding(a.to(self.a.dtype), b.to(self.b.dtype))
        apart = beyond.to(a.dtype).copysign(a - b).nan_to_num(0.0, 0.0, 0.0)
        apart = rounding.by_kv_head(apart, len(terms.weights))
        allowed = rounded_sums.tolerance(*terms, apart, self.roundings, self.thorough)
        allowed = rounding.by_token(allowed, len(rows)).float()
        self.allowed[rows] = torch.maximum(self.allowed[rows], allowed)
        if self.one_finite[rows].any():
            # A weight or a partial sum may overflow in one kernel and not in another.
            size = terms.weights.abs() + terms.errors
            largest = torch.maximum(size.amax(-1), (size @ terms.vectors.abs()).amax(-1))
            fits = largest < torch.finfo(self.b.dtype).max
            self.one_finite[rows] &= rounding.by_token(fits | (self.b.itemsize == 1), len(rows))

    def excuse(self, tokens: Tensor) -> None:
        self.one_finite[tokens] = False

    def difference(self) -> Difference:
        used = comparison.shares(self.error, self.allowed).masked_fill(self.one_finite, math.inf)
        return comparison.summary(self.name, self.a, self.b, used.view(self.a.shape[:-1]))


@torch.no_grad()
def differences(call: AttentionCall, first: Result, second: Result) -> list[Difference]:
    precision = Precision.of(call, (first, second))
    out = _Rows("out", (first, second), precision)
    if out.one_finite.any():
        out.excuse(_in_tainted_sequences(call, (), of_keys=False))
    doubtful, lses = out.doubtful_tokens(), [first.outputs.lse, second.outputs.lse]
    if call.return_lse:
        lses = [lse if call.lse_token_major else lse.mT for lse in lses]
        quick = 4 * rounding.lse_error(lses[1]) * (8 if call.cap else 1)
        quick += precision.fp8_logits * 2**-7
        lse_allowed = quick.flatten(0, -2)
        lse_apart = comparison.distance(*lses).flatten(0, -2)
        doubtful |= (lse_apart > (0 if out.thorough else lse_allowed)).any(-1)

    for block in row_blocks.blocks(call, doubtful, by_keys=False):
        terms, allowed = rounding.forward(call, block, precision)
        if call.out_scale is not None:
            terms = terms._replace(vectors=terms.vectors * call.out_scale.reshape(()))
        out.examine(call, block.q_rows, terms)
        if call.return_lse:
            allowed = rounding.by_token(allowed, len(block.q_rows)).float()
            lse_allowed[block.q_rows] = torch.maximum(lse_allowed[block.q_rows], allowed)

    found = [out.difference()]
    if call.return_lse:
        allowed = lse_allowed.view(quick.shape)
        allowed = allowed if call.lse_token_major else allowed.mT
        found += comparison.differences("lse", first.outputs.lse, second.outputs.lse, allowed)
    if call.return_amax:
        allowed = _amax_error(call, out, second.outputs.amax, precision)
        found += comparison.differences("amax", first.outputs.amax, second.outputs.amax, allowed)
    return found


def _amax_error(call: AttentionCall, out: _Rows, amax: Tensor, precision: Precision) -> Tensor:
    """The amax is taken before the output is rounded, so an FP8 output's steps don't excuse it."""
    apart = comparison.beyond_rounding(out.a, out.b).nan_to_num(0.0, 0.0)
    largest = (apart.max() if apart.numel() else 0.0) + torch.finfo(out.b.dtype).tiny / 4
    scale = 1.0 if call.out_scale is None else call.out_scale.abs()
    return (3 * largest / scale + amax * (2**-6 + 2 * precision.relative)).reshape(())


@torch.no_grad()
def gradient_differences(call: BackwardCall, first: Result, second: Result) -> list[Difference]:
    forward, found = call.forward, []
    precision = Precision.of(forward, (first, second))
    for names, by_keys in ((["dq"], False), (["dk", "dv"], True)):
        gradients = [_Rows(name, (first, second), precision) for name in names]
        for gradient in gradients:
            if gradient.one_finite.any():
                gradient.excuse(_in_tainted_sequences(forward, (call.dout, call.out), by_keys))
        doubtful = torch.stack([gradient.doubtful_tokens() for gradient in gradients]).any(0)
        for block in row_blocks.blocks(forward, doubtful, by_keys):
            terms = rounding.backward(call, block, precision)
            for gradient in gradients:
                rows = block.k_rows if by_keys else block.q_rows
                gradient.examine(forward, rows, terms[gradient.name])
        found += [gradient.difference() for gradient in gradients]
    if forward.sinks is None:
        return found
    dsinks = first.outputs.dsinks, second.outputs.dsinks
    return found + comparison.differences("dsinks", *dsinks, _sink_error(call, forward.sinks))


def _sink_error(call: BackwardCall, sinks: Tensor) -> Tensor:
    lse, dlse = call.lse, torch.zeros_like(call.lse) if call.dlse is None else call.dlse
    if not call.forward.lse_token_major:
        lse, dlse = lse.mT, dlse.mT
    products = call.dout.float() * call.out
    delta, magnitude = products.sum(-1) - dlse, products.abs().sum(-1) + dlse.abs()
    errors = (sinks - lse).exp() * (magnitude * 2**-21 + delta.abs() * rounding.lse_error(lse))
    return errors.nan_to_num(0.0, 0.0).flatten(0, -2).sum(0)


def _in_tainted_sequences(call: AttentionCall, more: Sequence[Tensor], of_keys: bool) -> Tensor:
    """Marks the tokens of sequences with an input that is not finite.

    Which of their rows it reaches depends on the kernel's tiles. `more` are laid out as Q is.
    """
    tokens = torch.zeros((call.k if of_keys else call.q).shape[:-2].numel(), dtype=torch.bool)
    for sequence in reference.sequences(call):
        inputs = [reference.read(call, x, sequence, widest_dtype(call.device)) for x in "qkv"]
        inputs += [x[reference.query_rows(call, sequence)] for x in more]
        if not all(x.isfinite().all() for x in inputs):
            first = row_blocks.first_row(call, sequence, of_keys)
            tokens[first : first + (sequence.keys if of_keys else sequence.queries)] = True
    return tokens.to(call.device)
