"""Checks the arguments of `rotary` and `append_kv`, without reading any tensor's values."""

from typing import Any

import torch
from torch import Tensor

from dualpath.formats import FP8_DTYPES
from dualpath.ops.checks import (
    FLOATS,
    HALVES,
    INTEGERS,
    check_fixed_dtype,
    check_out_like,
    check_page_table,
    check_shape,
    check_tensor,
    check_writable,
    refuse_gradients,
)
from dualpath.specs.attention import MAX_ROWS, total_rows
from dualpath.specs.rotary import AppendCall, RotaryCall


def rotary(call: RotaryCall) -> RotaryCall:
    x, out = call.x, call.out
    _check_tokens("x", x, FLOATS, None, "x")
    _check_tables(call.cos, call.sin, "x", x)
    _check_positions(call.positions, "x", x)
    refuse_gradients(call, ("cos", "sin"), "rotary gives the tables no gradient")
    if out is not None:
        check_out_like(out, "x", x)
        refuse_gradients(call, ("x", "out"), "a call with out= records no gradient")
    return call._replace(interleaved=bool(call.interleaved), conjugate=bool(call.conjugate))


def append(call: AppendCall) -> AppendCall:
    k, v = call.k, call.v
    _check_tokens("k", k, HALVES, None, "k")
    _check_tokens("v", v, (k.dtype,), k.device, "k")
    check_shape("v", v, (*k.shape[:-1], v.shape[-1]), "k's, with a head size of its own")
    _check_caches(call)
    if (call.slots is None) == (call.seqlens is None):
        raise ValueError("give exactly one of slots and seqlens, to say where the new tokens go")
    _check_rotation(call)
    (_check_lengths if call.slots is None else _check_slots)(call)
    for name in ("k_descale", "v_descale"):
        _check_descale(call, name)
    floats = "k_cache", "v_cache", "k", "v", "q", "cos", "sin", "k_descale", "v_descale"
    refuse_gradients(call, floats, "append_kv has no gradients")
    return call._replace(interleaved=bool(call.interleaved), advance_q=bool(call.advance_q))


def _check_tokens(
    name: str, x: Any, dtypes: tuple[torch.dtype, ...], device: torch.device | None, like: str
) -> None:
    check_tensor(name, x, dtypes, device, like)
    if x.ndim not in (3, 4):
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}; it must be (tokens, heads, head size), or that "
            "after a batch axis"
        )
    if total_rows(x) > MAX_ROWS:
        raise ValueError(f"{name} has {total_rows(x)} tokens; the most is {MAX_ROWS}")


def _check_tables(cos: Any, sin: Any, name: str, x: Tensor) -> None:
    check_tensor("cos", cos, FLOATS, x.device, name)
    if cos.ndim != 2 or not 0 < 2 * cos.shape[1] <= x.shape[-1]:
        raise ValueError(
            f"cos has shape {tuple(cos.shape)}; it must be (positions, 1 to {x.shape[-1] // 2}): "
            f"one angle for each rotated pair of {name}'s {x.shape[-1]} features"
        )
    if cos.shape[0] > MAX_ROWS:
        raise ValueError(f"cos has {cos.shape[0]} positions; the most is {MAX_ROWS}")
    check_tensor("sin", sin, (cos.dtype,), x.device, "cos")
    check_shape("sin", sin, tuple(cos.shape), "that of cos")


def _check_positions(positions: Any, name: str, x: Tensor) -> None:
    check_tensor("positions", positions, INTEGERS, x.device, name)
    tokens = tuple(x.shape[:-2])
    pairs = zip(reversed(positions.shape), reversed(tokens), strict=False)
    if positions.ndim > len(tokens) or any(size != needed and size != 1 for size, needed in pairs):
        raise ValueError(
            f"positions has shape {tuple(positions.shape)}; it must broadcast to {tokens}: one "
            f"for each token of {name}"
        )


def _check_caches(call: AppendCall) -> None:
    k_cache, v_cache, k = call.k_cache, call.v_cache, call.k
    check_tensor("k_cache", k_cache, (k.dtype, *FP8_DTYPES), k.device, "k")
    check_tensor("v_cache", v_cache, (k_cache.dtype,), k.device, "k_cache")
    if k_cache.ndim != 4 or k_cache.shape[2:] != k.shape[-2:] or k_cache.shape[1] == 0:
        raise ValueError(
            f"k_cache has shape {tuple(k_cache.shape)}; it must be (pages, page size from 1, "
            f"{k.shape[-2]}, {k.shape[-1]}), with k's heads and head size"
        )
    shape = *k_cache.shape[:3], call.v.shape[-1]
    check_shape("v_cache", v_cache, shape, "k_cache's, with v's head size")
    if k_cache.shape[0] * k_cache.shape[1] >= 1 << 31:
        raise ValueError(f"k_cache has shape {tuple(k_cache.shape)}; it must have under 2^31 slots")
    check_writable("k_cache", k_cache)
    check_writable("v_cache", v_cache)


def _check_rotation(call: AppendCall) -> None:
    if call.cos is None and call.sin is None:
        for name in ("q", "positions"):
            if getattr(call, name) is not None:
                raise ValueError(f"{name} was given without cos and sin, which it is for")
        return
    if call.cos is None or call.sin is None:
        raise ValueError("only one of cos and sin was given; give both, or neither")
    _check_tables(call.cos, call.sin, "k", call.k)
    if call.q is not None:
        _check_tokens("q", call.q, (call.k.dtype,), call.device, "k")
        _check_tables(call.cos, call.sin, "q", call.q)


def _check_slots(call: AppendCall) -> None:
    k, q, slots = call.k, call.q, call.slots
    assert slots is not None
    check_tensor("slots", slots, INTEGERS, k.device, "k")
    check_shape("slots", slots, tuple(k.shape[:-2]), "one for each token of k")
    for name in ("page_table", "cu_seqlens", "cu_seqlens_q"):
        if getattr(call, name) is not None:
            raise ValueError(f"{name} was given with slots; it goes with seqlens")
    if not call.advance_q:
        raise ValueError("advance_q=False was given with slots; it goes with seqlens")
    if call.cos is not None:
        if call.positions is None:
            raise ValueError("positions is missing; with slots, rotary embeddings need it")
        _check_positions(call.positions, "k", k)
    if q is not None:
        check_shape("q", q, (*k.shape[:-2], *q.shape[-2:]), "with slots, it has k's tokens")


def _check_lengths(call: AppendCall) -> None:
    seqlens, table, (pages, page_size) = call.seqlens, call.page_table, call.k_cache.shape[:2]
    assert seqlens is not None
    check_tensor("seqlens", seqlens, INTEGERS, call.device, "k")
    if seqlens.ndim != 1:
        raise ValueError(f"seqlens has shape {tuple(seqlens.shape)}; it must be (B,)")
    batch = seqlens.shape[0]
    _check_sequences("k", call.k, "cu_seqlens", call.cu_seqlens, batch)
    if call.q is None:
        if call.cu_seqlens_q is not None:
            raise ValueError("cu_seqlens_q was given without q")
    elif call.q.ndim == 4 or call.cu_seqlens_q is not None or call.cu_seqlens is None:
        _check_sequences("q", call.q, "cu_seqlens_q", call.cu_seqlens_q, batch)
    if call.positions is not None:
        check_tensor("positions", call.positions, INTEGERS, call.device, "k")
        check_shape("positions", call.positions, (batch,), "with seqlens, one for each sequence")
    if table is None:
        if pages < batch:
            raise ValueError(
                f"k_cache has {pages} pages; without page_table, it needs one for each of the "
                f"{batch} sequences"
            )
    else:
        check_page_table(table, batch, call.device, "k")
    room = page_size * (1 if table is None else table.shape[1])
    if room > MAX_ROWS:
        raise ValueError(f"the cache has room for {room} keys a sequence; the most is {MAX_ROWS}")


def _check_sequences(name: str, x: Tensor, prefix_name: str, prefix: Any, batch: int) -> None:
    if x.ndim == 4:
        if prefix is not None:
            raise ValueError(f"{prefix_name} was given, but {name} is dense")
        _check_for_batch(name, x, (batch, *x.shape[1:]), batch)
    elif prefix is None:
        raise ValueError(f"{prefix_name} is missing; with seqlens, a packed {name} needs it")
    else:
        check_tensor(prefix_name, prefix, INTEGERS, x.device, name)
        _check_for_batch(prefix_name, prefix, (batch + 1,), batch)


def _check_for_batch(name: str, x: Tensor, shape: tuple[int, ...], batch: int) -> None:
    if x.shape != shape:  # Formatting a size would tie a compiled graph to its value.
        check_shape(name, x, shape, f"seqlens gives {batch} sequences")


def _check_descale(call: AppendCall, name: str) -> None:
    descale, dtype, heads = getattr(call, name), call.k_cache.dtype, call.k.shape[-2]
    if not call.fp8:
        if descale is not None:
            raise ValueError(f"{name} was given, but k_cache is {dtype}; it is only for FP8")
        return
    if descale is None:
        raise ValueError(f"{name} is missing; a cache in {dtype} needs both descales")
    check_fixed_dtype(name, descale, torch.float32, call.device, "k")
    shapes: list[tuple[int, ...]] = [(heads,)]
    if call.seqlens is not None or call.k.ndim == 4:
        shapes.append(((call.k if call.seqlens is None else call.seqlens).shape[0], heads))
    if descale.numel() != 1 and not any(descale.shape == shape for shape in shapes):
        raise ValueError(
            f"{name} has shape {tuple(descale.shape)}; it must be one value, or "
            f"{' or '.join(map(str, shapes))}"
        )
