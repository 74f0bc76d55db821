"""Rotary embeddings and the KV cache's append: the public functions and their declarations."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from dualpath.cute_kernels.rotary import launch as cute
from dualpath.ops import kernels
from dualpath.ops.rotary import miniature, samples, tolerance, validate, values
from dualpath.reference import rotary as reference
from dualpath.runtime import frontend, library
from dualpath.runtime.registry import Checks, Gradient, Kernel, Op, Split
from dualpath.specs.rotary import AppendCall, AppendOutputs, RotaryCall, RotaryOutputs
from dualpath.triton_kernels.rotary import launch as triton
from dualpath.verify import comparison


def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    *,
    interleaved: bool = False,
    conjugate: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Applies rotary embeddings: a pair (a, b) becomes (a cos - b sin, b cos + a sin).

    Args:
        x: Packed `(T, H, D)` or dense `(B, S, H, D)`, in FP16, BF16 or FP32. It gets a gradient.
        cos, sin: `(positions, R / 2)`, in FP32, FP16 or BF16. The first R features of each head
            are rotated, and the rest pass through.
        positions: Each token's row of the tables, in int32 or int64. It broadcasts to `(T,)` or
            `(B, S)`. A token whose position is outside the tables passes through.
        interleaved: Pair features 2i and 2i + 1, as GPT-J does, instead of i and i + R / 2.
        conjugate: Rotate by the opposite angle.
        out: A buffer for the result, which may be `x` itself. Such a call has no gradient.
    """
    call = RotaryCall(x, cos, sin, positions, interleaved, conjugate, out)
    return frontend.call(ROTARY, call).out


def append_kv(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor | None = None,
    *,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    seqlens: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    interleaved: bool = False,
    q: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    advance_q: bool = True,
) -> tuple[Tensor | None, Tensor | None]:
    """Writes new keys and values into a cache, rotating and converting them, in one launch.

    Either `slots` or `seqlens` says where they go. A token whose place is outside the cache is
    skipped. There are no gradients.

    Args:
        k_cache, v_cache: `(pages, page size, Hkv, D)` with any strides, in `k`'s dtype or in FP8.
            V may have another head size than K.
        k, v: Packed `(T, Hkv, D)` or dense `(B, S, Hkv, D)`, in FP16 or BF16.
        slots: `page * page size + row` for each token, `(T,)` or `(B, S)`. -1 marks padding.
        k_descale, v_descale: Required for an FP8 cache, which stores `fp8(x / descale)`,
            saturated. FP32: one value, `(Hkv,)` or `(B, Hkv)`.
        seqlens: `(B,)`, how many tokens each sequence has in the cache. New tokens follow them.
        page_table: With `seqlens`, as for `varlen_attention`. Without it, sequence b has page b.
        cu_seqlens: With `seqlens` and packed `k`, sequence b's new tokens are the rows from
            `cu_seqlens[b]` up to `cu_seqlens[b + 1]`.
        cos, sin, interleaved: If the tables are given, `k` and `q` are rotated as by `rotary`.
        positions: With `slots`, each token's position. With `seqlens`, the position of each
            sequence's first new token, which by default is `seqlens`.
        q: Queries to rotate, in `k`'s dtype. With `slots`, they have `k`'s tokens.
        cu_seqlens_q: With `seqlens`, where the sequences of a packed `q` lie. The default is
            `cu_seqlens`.
        advance_q: If false, all of a sequence's queries take its first new position.

    Returns:
        `(q, seqlens)`: the rotated queries, and the int32 lengths with the new tokens counted in.
        Each is a new tensor, or None if that argument was not given.
    """
    call = AppendCall(
        k_cache, v_cache, k, v, slots, k_descale, v_descale, seqlens, page_table, cu_seqlens,
        cos, sin, positions, interleaved, q, cu_seqlens_q, advance_q,
    )  # fmt: skip
    outputs = frontend.call(APPEND, call)
    return outputs.q, outputs.seqlens


def _allocate(call: RotaryCall) -> RotaryOutputs:
    return RotaryOutputs(call.x.new_empty(call.x.shape) if call.out is None else call.out)


def _differentiate(
    call: RotaryCall, _: RotaryOutputs, upstream: RotaryOutputs, paths: Collection[str]
) -> dict[str, Tensor]:
    """A rotation's transpose is the rotation by the opposite angle."""
    dout = upstream.out if upstream.out.stride(-1) == 1 else upstream.out.contiguous()
    opposite = call._replace(x=dout, conjugate=not call.conjugate)
    return {"x": frontend.call(ROTARY, opposite).out}


def _splits(call: RotaryCall) -> list[Split]:
    splits = [Split({"x": -2, "out": -2}, {"out": -2}, multiple=0)]
    for axis in range(-1, 1 - call.x.ndim, -1):
        inputs = dict.fromkeys(("x", "out"), axis - 2)
        if call.positions.ndim >= -axis and call.positions.shape[axis] != 1:
            inputs["positions"] = axis
        splits.append(Split(inputs, {"out": axis - 2}, multiple=0))
    return splits


def _with_defaults(call: AppendCall) -> AppendCall:
    if call.cos is not None and call.positions is None:
        call = call._replace(positions=call.seqlens)
    if call.q is not None and call.q.ndim == 3 and call.cu_seqlens_q is None:
        call = call._replace(cu_seqlens_q=call.cu_seqlens)
    return call


def _allocate_append(call: AppendCall) -> AppendOutputs:
    q, seqlens = call.q, call.seqlens
    return AppendOutputs(
        call.k_cache,
        call.v_cache,
        None if q is None else q.new_empty(q.shape),
        None if seqlens is None else seqlens.new_empty(seqlens.shape, dtype=torch.int32),
    )


def _append_splits(call: AppendCall) -> list[Split]:
    """Every rank holds every slot, so only the heads can be divided."""
    heads = dict.fromkeys(("k_cache", "v_cache", "k", "v", "q"), -2)
    descales = {"k_descale": call.k_descale, "v_descale": call.v_descale}
    per_head = {name: -1 for name, x in descales.items() if x is not None and x.numel() != 1}
    return [Split(heads | per_head, {"q": -2})]


def _kernels(name: str, run_reference: Callable[..., None]) -> tuple[Kernel, ...]:
    return (
        kernels.cute(name, cute, kernels.OF_QUANTIZERS, may_hang=False),
        kernels.triton(name, triton.run),
        kernels.reference(name, run_reference),
    )


ROTARY = library.register(
    Op[RotaryCall, RotaryCall, RotaryOutputs](
        rotary,
        arguments=RotaryCall,
        outputs=RotaryOutputs,
        validate=validate.rotary,
        allocate=_allocate,
        kernels=_kernels("rotary", reference.run),
        writes="out",
        in_place="x",
        gradient=Gradient(("x",), _differentiate, unsaved=("x",)),
        splits=_splits,
        checks=Checks(
            comparison.exact_differences,
            typical=samples.typical,
            sample=samples.sample,
            variants=samples.VARIANTS,
            values=values.check,
            miniature=miniature.rotary,
        ),
    )
)
APPEND = library.register(
    Op[AppendCall, AppendCall, AppendOutputs](
        append_kv,
        arguments=AppendCall,
        outputs=AppendOutputs,
        validate=validate.append,
        lower=_with_defaults,
        allocate=_allocate_append,
        kernels=_kernels("append_kv", reference.run_append),
        updates=("k_cache", "v_cache"),
        autocast=lambda _: ("k", "v", "q"),
        splits=_append_splits,
        checks=Checks(
            tolerance.append_differences,
            typical=samples.typical_append,
            sample=samples.sample_append,
            variants=samples.APPEND_VARIANTS,
            values=values.check_append,
            miniature=miniature.append,
        ),
    )
)
