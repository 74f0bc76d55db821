"""flash-attn's `qv`: the logits are `scale * (q . k + qv . v)`, as in absorbed MLA."""

from typing import Any

import torch
from torch import Tensor

from dualpath.errors import UnsupportedError
from dualpath.integrations._flash import forward_only, latent, rows
from dualpath.integrations._flash.attend import attend as attend_without_qv
from dualpath.ops.attention.validate_serving import DESCALES, needs_gradient
from dualpath.ops.checks import HALVES, check_shape, check_tensor
from dualpath.specs.attention import MAX_HEAD_DIM
from dualpath.specs.latent_attention import LATENT_SIZE, ROPE_SIZE


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    *,
    qv: Tensor | None = None,
    invariant_by: str | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """`invariant_by` names the argument, if any, that asks for the same bits in every batch."""
    lengths = cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k
    if invariant_by:
        options["deterministic"] = True
    if qv is None:
        return attend_without_qv(q, k, v, *lengths, **options)

    paged = options.get("page_table") is not None
    joins = check(q, k, v, qv, cu_seqlens_q, None if paged else cu_seqlens_k, invariant_by, options)
    if options["scale"] is None:
        options["scale"] = (q.shape[-1] + qv.shape[-1]) ** -0.5
    if joins:
        return attend_without_qv(
            torch.cat([q, qv], -1), torch.cat([k, v], -1), v, *lengths, **options
        )

    # Without a backward pass, `deterministic` asks only for results that repeat, as these do.
    for name in ("softcap", "sinks", "deterministic", *DESCALES):
        options.pop(name, None)
    sources = [x for x in (q, k, v, qv) if needs_gradient(x)]
    if sources:
        q, k, v, qv = q.detach(), k.detach(), v.detach(), qv.detach()
    result = latent.attend(q, k, v, qv, *lengths, **options)
    if sources:
        forward_only.tie(result, sources)
    return result


def attend_4(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor,
    *lengths: Tensor | None,
    qv: Tensor | None,
    seqlen_k_per_split: int | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """In version 4, `qv` may stand alone, and it makes the LSE token-major."""
    options["invariant_by"] = None if seqlen_k_per_split is None else "seqlen_k_per_split"
    if q is not None and k is not None:
        out, lse = attend(q, k, v, *lengths, qv=qv, **options)
    elif q is None and k is None and qv is not None:
        out, lse = attend(qv, v, v, *lengths, **options)
    else:
        raise TypeError("q and k must be tensors, unless both are None and qv is given")
    return out, lse if lse is None or qv is None else lse.mT.contiguous()


def check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    invariant_by: str | None,
    options: dict[str, Any],
) -> bool:
    """Says whether to join `qv` to q and v to k, which makes the call a plain one.

    That copies the keys. A call may read only a few pages, so those are joined as a last resort.
    """
    rows.check_side("q", q, "cu_seqlens_q", cu_seqlens_q)
    for name, x in (("k", k), ("v", v)):
        rows.check_side(name, x, "cu_seqlens_k", cu_seqlens_k)
    if q.itemsize == 1 or k.itemsize == 1:
        raise UnsupportedError("dualpath does not implement flash-attn's qv with FP8 operands")
    check_tensor("q", q, HALVES, None, "q")
    for name, x in (("k", k), ("v", v), ("qv", qv)):
        check_tensor(name, x, (q.dtype,), q.device, "q")
    check_shape("qv", qv, (*q.shape[:-1], v.shape[-1]), "q's, with v's head size")
    check_shape("k", k, (*v.shape[:-1], q.shape[-1]), "v's, with q's head size")
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"q has {q.shape[-2]} heads; that must be a multiple of k's {k.shape[-2]}")
    for name in DESCALES:
        if options.get(name) is not None:
            raise ValueError(f"{name} was given, but q is {q.dtype}; it is only for FP8 inputs")

    size, latent_size = q.shape[-1], v.shape[-1]
    beyond_latent_attention = {
        "softcap": options.get("softcap") is not None,
        "sinks": options.get("sinks") is not None,
        f"{invariant_by}": invariant_by is not None,
        f"q's head size above {ROPE_SIZE}": size > ROPE_SIZE,
        f"v's head size above {LATENT_SIZE}": latent_size > LATENT_SIZE,
    }
    names = [name for name, asked in beyond_latent_attention.items() if asked]
    if size + latent_size <= MAX_HEAD_DIM:
        return bool(names) or options.get("page_table") is None
    if names:
        raise UnsupportedError(
            f"dualpath implements flash-attn's qv with {' and '.join(names)} only if the head "
            f"sizes add up to at most {MAX_HEAD_DIM}, and they are {size} and {latent_size}"
        )
    return False
