"""The errors that right attention kernels make in P and dS.

Each result is such weights times vectors: the output is P V, dV is P^T dO, dQ is dS K, and dK is
dS^T Q. Matrices here are `(KV heads, queries * group, keys)`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from dualpath.ops.attention.row_blocks import Block, take
from dualpath.runtime import architectures
from dualpath.specs.attention import AttentionCall
from dualpath.specs.attention_backward import BackwardCall
from dualpath.triton_kernels.attention.launch import has_fp8_scores
from dualpath.verify.comparison import Result

_TANH_ERROR = 2**-16  # The hardware's tanh has this relative error.
_BIAS_ERROR = 2**-22  # ALiBi's slope is rounded to base 2, multiplied, and added.
# Tensor cores truncate as they add, so a sum shrinks by up to this share for each term.
_LOSS_PER_TERM, _FP8_LOSS_PER_TERM = 2**-27, 2**-24
_FP8_SUM_STEP = 2**-13  # In FP8 they keep only this much of each product, against the sum so far.
_FP8_NEIGHBOURS = 256  # P's scale adapts to the keys within two tiles.


def _multiplies_in_fp8(call: AttentionCall, result: Result) -> bool:
    """Other kernels decode to 16 bits. Only Blackwell's has block-scaled MMAs for MXFP8."""
    if call.microscaled:
        return result.kernel == "cute_attention_sm100"
    return call.fp8 and result.path == "cute"


def _has_fp8_logits(call: AttentionCall, result: Result) -> bool:
    """On Hopper, Triton multiplies Q and K in FP8, and P and V in FP16."""
    if result.path == "triton":
        return has_fp8_scores(architectures.of(call.device), call)
    return _multiplies_in_fp8(call, result)


class Precision(NamedTuple):
    """What two results' roundings of a weight add up to. They are independent."""

    relative: float
    absolute: float  # It comes from underflow, and is relative to a weight of 1.
    roundings: int
    fp8: bool  # One of the two multiplies P and V in FP8.
    fp8_logits: bool  # One of them multiplies Q and K in FP8.

    @staticmethod
    def of(call: AttentionCall, results: Sequence[Result]) -> "Precision":
        dtype = torch.bfloat16 if call.microscaled else torch.float16 if call.fp8 else call.q.dtype
        info, fp8 = torch.finfo(dtype), any(_multiplies_in_fp8(call, x) for x in results)
        roundings = 1 if fp8 else sum(result.path != "reference" for result in results)
        half_steps = roundings**0.5 * info.eps / 2
        relative, absolute = 2**-4 if fp8 else half_steps, half_steps * info.tiny
        fp8_logits = any(_has_fp8_logits(call, x) for x in results)
        return Precision(relative, absolute, roundings, fp8, fp8_logits)


class WeightedSum(NamedTuple):
    weights: Tensor
    errors: Tensor
    vectors: Tensor


def by_kv_head(rows: Tensor, kv_heads: int) -> Tensor:
    """Turns `(tokens, heads, size)` into `(KV heads, tokens * group, size)`."""
    return rows.unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2)


def by_token(rows: Tensor, tokens: int) -> Tensor:
    """Turns `(KV heads, tokens * group)` into `(tokens, heads)`."""
    return rows.unflatten(1, (tokens, -1)).transpose(0, 1).flatten(1, 2)


def lse_error(lse: Tensor) -> Tensor:
    """FP32 has this error in a logit less the LSE. It includes the backward pass's margin."""
    return (lse.nan_to_num(0.0, 0.0, 0.0).abs() + 8) * 2**-20


def forward(call: AttentionCall, block: Block, precision: Precision) -> tuple[WeightedSum, Tensor]:
    """The output's terms, and the error of the LSE."""
    kv_heads = block.k.shape[1]
    logits, errors, _ = _logits(call, block, precision)
    lse = logits.logsumexp(-1, keepdim=True)
    if call.sinks is not None:
        sinks = call.sinks.detach().to(lse.dtype).expand(len(block.q), -1)
        lse = torch.logaddexp(lse, by_kv_head(sinks[..., None], kv_heads))
    exponents = (logits - lse).nan_to_num(-math.inf, None, -math.inf)
    probs, terms = exponents.exp(), logits.isfinite().sum(-1, keepdim=True)
    # The sink's share of the denominator has no error.
    shifted = (exponents + errors).logsumexp(-1, keepdim=True)
    sink = (1 - probs.sum(-1, keepdim=True)).clamp(min=0).log()
    denominator_error = torch.logaddexp(shifted, sink).clamp(min=0) + lse_error(lse)

    largest = probs.amax(-1, keepdim=True)
    underflow = _fp8_underflow(probs, largest) if precision.fp8 else precision.absolute * largest
    moved = _moved(exponents, errors + denominator_error)
    errors = _together(_rounded(probs, underflow, terms, precision), moved)
    # FP32 loses the last terms of a long denominator too.
    allowed = 2 * denominator_error + terms * 2**-30
    probs, errors = _dropped(probs, block), _dropped(errors, block)
    return WeightedSum(probs, errors, by_kv_head(block.v, kv_heads)), allowed.squeeze(-1)


def backward(call: BackwardCall, block: Block, precision: Precision) -> dict[str, WeightedSum]:
    """The terms of each gradient. Those of dK and dV have a row for each key."""
    options, kv_heads = call.forward, block.k.shape[1]

    def per_query(tensor: Tensor) -> Tensor:
        return by_kv_head(take(options, tensor, block.q_rows).nan_to_num(0, 0, 0), kv_heads)

    def per_row(lse: Tensor) -> Tensor:
        return per_query((lse if options.lse_token_major else lse.mT)[..., None])

    dout, out, lse = per_query(call.dout), per_query(call.out), per_row(call.lse)
    q, k, v = (by_kv_head(x, kv_heads) for x in (block.q, block.k, block.v))
    logits, errors, slope = _logits(options, block, precision)
    exponents = (logits - lse).clamp_(max=0)
    probs, moved = exponents.exp(), _moved(exponents, errors + lse_error(lse))

    dlse = torch.zeros_like(lse) if call.dlse is None else per_row(call.dlse)
    dprobs = _dropped(dout @ v.mT, block) - ((dout * out).sum(-1, keepdim=True) - dlse)
    sizes = _dropped(v.norm(dim=-1)[:, None, :], block) + out.norm(dim=-1, keepdim=True)
    cancelled = dout.norm(dim=-1, keepdim=True) * sizes * _dot_error(v.shape[-1])
    cancelled += dlse.abs() * 2**-22 + dprobs.abs() * (2 * _TANH_ERROR * bool(options.cap))
    ds, ds_moved = (
        probs * dprobs * slope,
        moved * dprobs.abs() * slope + (probs + moved) * cancelled,
    )

    def terms_of(weights: Tensor, moved: Tensor, vectors: Tensor) -> WeightedSum:
        terms = (weights != 0).sum(-1, keepdim=True)
        rounded = _rounded(weights, precision.absolute, terms, precision)
        return WeightedSum(weights, _together(rounded, moved), vectors)

    # Kernels round dS before they scale it.
    scale = options.softmax_scale
    wanted = {"dq": (ds, ds_moved, k * scale)}
    if block.by_keys:
        probs, moved = _dropped(probs, block), _dropped(moved, block)
        wanted = {"dk": (ds.mT, ds_moved.mT, q * scale), "dv": (probs.mT, moved.mT, dout)}
    return {name: terms_of(*operands) for name, operands in wanted.items()}


def _dropped(matrix: Tensor, block: Block) -> Tensor:
    factors = block.dropout_factors
    return matrix if factors is None else matrix * by_kv_head(factors, block.k.shape[1])


def _logits(
    call: AttentionCall, block: Block, precision: Precision
) -> tuple[Tensor, Tensor, Tensor | float]:
    """The masked logits, their errors, and the softcap's derivative."""
    (_, heads, size), kv_heads = block.q.shape, block.k.shape[1]
    q, k = by_kv_head(block.q, kv_heads) * call.softmax_scale, by_kv_head(block.k, kv_heads)
    # If the products share a sign, the sum so far is on average half the final one. A step is on
    # average less than 2^-13 of that, and many products lose nothing.
    share = size / 8 * _FP8_SUM_STEP if precision.fp8_logits else _dot_error(size)
    logits, errors = q @ k.mT, (q.abs() * share) @ k.abs().mT
    slope: Tensor | float = 1.0
    if call.cap:
        logits = call.cap * torch.tanh(logits / call.cap)
        errors += logits.abs() * _TANH_ERROR
        slope = 1 - (logits.nan_to_num(0, 0, 0) / call.cap) ** 2
    if block.bias is not None:
        bias = by_kv_head(block.bias, kv_heads)
        logits += bias
        errors += bias.abs() * _BIAS_ERROR
    visible = block.visible.repeat_interleave(heads // kv_heads, 0)
    return logits.masked_fill_(~visible, -math.inf), errors, slope


def _dot_error(size: int) -> float:
    """The error of an FP32 dot product, against that of the magnitudes."""
    return (size / 16 + 4) * 2**-23


def _moved(exponents: Tensor, errors: Tensor) -> Tensor:
    """How far probabilities move if their exponents have these errors."""
    return ((exponents + errors).exp() * -torch.expm1(-errors)).nan_to_num(0.0, 1.0).clamp_(max=1)


def _rounded(
    weights: Tensor, underflow: Tensor | float, terms: Tensor, precision: Precision
) -> Tensor:
    loss = terms * (_FP8_LOSS_PER_TERM if precision.fp8 else _LOSS_PER_TERM)
    size = weights.abs()
    return torch.maximum(size * (precision.relative**2 + loss**2).sqrt(), size.clamp(max=underflow))


def _together(first: Tensor, second: Tensor) -> Tensor:
    """Errors with different causes are independent."""
    return torch.hypot(first, second)


def _fp8_underflow(probs: Tensor, largest: Tensor) -> Tensor:
    """P's scale follows the row's largest, unless a tile's mean would then be subnormal."""
    width = 2 * _FP8_NEIGHBOURS + 1
    sums = pad(probs, (_FP8_NEIGHBOURS + 1, _FP8_NEIGHBOURS)).cumsum(-1)
    mean = (sums[..., width:] - sums[..., :-width]) / width
    return torch.minimum(largest * 2**-17, mean / 16 + largest * 2**-40)
