"""Latent attention: the public function and its declaration."""

from typing import Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from dualpath.cute_kernels.attention.latent_attention.sm80 import launch as sm80
from dualpath.cute_kernels.attention.latent_attention.sm90 import launch as sm90
from dualpath.ops import kernels
from dualpath.ops.attention import flops, tolerance, values
from dualpath.ops.latent_attention import samples, validate
from dualpath.ops.latent_attention.workloads import WORKLOADS
from dualpath.reference import latent_attention as reference
from dualpath.runtime import frontend, library
from dualpath.runtime.records import keywords_of
from dualpath.runtime.registry import Checks, Op, Split
from dualpath.specs.latent_attention import LatentCall, LatentOutputs
from dualpath.triton_kernels.attention.latent_attention import launch as triton
from dualpath.verify.comparison import Difference, Result


class LatentOptions(TypedDict, total=False):
    """The record's optional fields, for type checkers alone. A test keeps the two in step."""

    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seqlens_q: Tensor | None
    seqlens_k: Tensor | None
    rebase: bool
    page_table: Tensor | None
    causal: bool
    out: Tensor | None


@overload
def latent_attention(
    q_latent: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, *, scale: float,
    return_lse: Literal[False] = False, **options: Unpack[LatentOptions],
) -> Tensor: ...  # fmt: skip
@overload
def latent_attention(
    q_latent: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, *, scale: float,
    return_lse: Literal[True], **options: Unpack[LatentOptions],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def latent_attention(
    q_latent: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, *, scale: float,
    return_lse: bool = False, **options: Unpack[LatentOptions],
) -> Tensor | tuple[Tensor, Tensor]: ...  # fmt: skip
@keywords_of(LatentCall)
def latent_attention(
    q_latent: Tensor, q_rope: Tensor, latent: Tensor, k_rope: Tensor, *, scale: float,
    return_lse: bool = False, **options: Unpack[LatentOptions],
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """Multi-head latent attention in its absorbed form, for decoding. It has no gradients.

    All heads share one cache. A logit is `scale * (q_latent . latent + q_rope . k_rope)`, and the
    values are `latent`.

    Args:
        q_latent, q_rope: `(Tq, H, 512)` and `(Tq, H, 64)`, in FP16 or BF16. Smaller sizes work too.
        latent, k_rope: `(Tk, 512)` and `(Tk, 64)`. Either pair may be views of one tensor.
        scale: The model's own, which the absorbed sizes don't tell. It must be positive.
        cu_seqlens_q, cu_seqlens_k, seqlens_q, seqlens_k, rebase: As for `varlen_attention`. The
            keys need lengths. If the queries have none, each sequence has `Tq / B` of them.
        page_table: `(B, pages per sequence)` indices into `latent` and `k_rope`, which are then
            `(pages, page size, ...)`. It needs `seqlens_k`.
        causal: Query i sees the keys up to `i + Sk - Sq`.
        return_lse: Also return the FP32 natural log of each softmax denominator, as `(H, Tq)`.
        out: Where to write. Its rows that are in no sequence are left as they are.

    Returns:
        `out` of `q_latent`'s shape, followed by the LSE if asked for. A row that sees no key has
        output 0.
    """
    call = LatentCall(q_latent, q_rope, latent, k_rope, scale, return_lse=return_lse, **options)
    out, lse = frontend.call(OP, call)
    return out if lse is None else (out, lse)


def _allocate(call: LatentCall) -> LatentOutputs:
    q, (tokens, heads, _) = call.q_latent, call.q_latent.shape
    return LatentOutputs(
        q.new_empty(q.shape) if call.out is None else call.out,
        q.new_empty((heads, tokens), dtype=torch.float32) if call.return_lse else None,
    )


def _differences(call: LatentCall, first: Result, second: Result) -> list[Difference]:
    return tolerance.differences(call.as_attention(), first, second)


def _flops(call: LatentCall) -> int:
    without_rope, size = flops.forward(call.as_attention(joined=False)), call.latent.shape[-1]
    return without_rope + without_rope // (2 * size) * call.k_rope.shape[-1]


OP = library.register(
    Op[LatentCall, LatentCall, LatentOutputs](
        latent_attention,
        arguments=LatentCall,
        outputs=LatentOutputs,
        validate=validate.check,
        allocate=_allocate,
        kernels=(
            kernels.cute("latent_attention_sm90", sm90, kernels.ON_HOPPER),
            kernels.cute("latent_attention_sm80", sm80, kernels.OF_WARP_MMA, workloads=WORKLOADS),
            kernels.triton("latent_attention", triton.run),
            kernels.reference("latent_attention", reference.run),
        ),
        writes="out",
        autocast=lambda _: ("q_latent", "q_rope", "latent", "k_rope"),
        flops=_flops,
        splits=lambda _: [
            Split(dict.fromkeys(("q_latent", "q_rope", "out"), 1), {"out": 1, "lse": 0}, multiple=0)
        ],
        checks=Checks(
            _differences,
            typical=samples.typical,
            sample=samples.sample,
            variants=samples.VARIANTS,
            values=lambda call: values.check(call.as_attention(joined=False)),
            miniature=samples.miniature,
        ),
    )
)
