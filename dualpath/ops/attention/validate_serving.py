"""Checks the arguments of paged and FP8 attention, without reading any tensor's values."""

import torch
from torch import Tensor

from dualpath.formats import FP8_DTYPES
from dualpath.ops.checks import (
    HALVES,
    check_fixed_dtype,
    check_page_table,
    check_tensor,
    refuse_gradients,
)
from dualpath.specs.attention import MAX_ROWS, AttentionCall
from dualpath.specs.sequence_scales import scales_shape

DESCALES = ("q_descale", "k_descale", "v_descale")

_DESCALE_DTYPES = (torch.float32, torch.uint8, torch.float8_e8m0fnu)
_OUT_DTYPES = (*HALVES, *FP8_DTYPES)


def check(call: AttentionCall) -> None:
    (_check_fp8 if call.fp8 else _check_16_bits)(call)
    if call.page_table is not None:
        _check_pages(call, call.page_table)
    elif call.k.itemsize != 1:
        return
    why = f"{'FP8' if call.page_table is None else 'paged'} attention has no gradients"
    refuse_gradients(call, ("q", "k", "v", "sinks", *DESCALES, "out_scale"), why)


def needs_gradient(tensor: Tensor | None) -> bool:
    return torch.is_grad_enabled() and tensor is not None and tensor.requires_grad


def _check_16_bits(call: AttentionCall) -> None:
    dtype = call.q.dtype
    for name in DESCALES[1:] if call.fp8_cache else ():
        if getattr(call, name) is None:
            raise ValueError(f"{name} is missing; a {call.k.dtype} cache needs both its descales")
        check_fixed_dtype(name, getattr(call, name), torch.float32, call.device, "q")
        _check_descale(call, name)
    for name in (*DESCALES[: 1 if call.fp8_cache else 3], "out_scale", "return_amax"):
        if getattr(call, name) is not None and getattr(call, name) is not False:
            raise ValueError(f"{name} was given, but q is {dtype}; it is only for FP8 inputs")
    if call.result_dtype != dtype:
        raise TypeError(f"out_dtype is {call.out_dtype}; it must be {dtype}, like q")


def _check_fp8(call: AttentionCall) -> None:
    for name in DESCALES:
        descale = getattr(call, name)
        if descale is None:
            raise ValueError(f"{name} is missing; {call.q.dtype} inputs need all three descales")
        check_tensor(name, descale, _DESCALE_DTYPES, call.device, "q")
        if call.q_descale is not None and (descale.dtype != torch.float32) != call.microscaled:
            raise TypeError(
                f"{name} has dtype {descale.dtype}, and q_descale {call.q_descale.dtype}; all "
                "three must be FP32 descales, or all three MXFP8 scales"
            )
    for name in DESCALES:
        (_check_scales if call.microscaled else _check_descale)(call, name)
    out_dtype, out_scale = call.result_dtype, call.out_scale
    if out_dtype not in _OUT_DTYPES:
        raise TypeError(
            f"the output's dtype is {out_dtype}; it must be {' or '.join(map(str, _OUT_DTYPES))}"
        )
    if out_dtype not in FP8_DTYPES:
        if out_scale is not None:
            raise ValueError(f"out_scale was given, but the output is {out_dtype}; it is for FP8")
    elif out_scale is None:
        raise ValueError(f"out_scale is missing; an output in {out_dtype} needs it")
    else:
        check_fixed_dtype("out_scale", out_scale, torch.float32, call.device, "q")
        if out_scale.numel() != 1:
            raise ValueError(f"out_scale has shape {tuple(out_scale.shape)}; it must be one value")


def _check_descale(call: AttentionCall, name: str) -> None:
    descale, per_head = getattr(call, name), (call.batch, call.k.shape[-2])
    if descale.numel() != 1 and descale.shape != per_head:
        raise ValueError(
            f"{name} has shape {tuple(descale.shape)}; it must be one value, or {per_head}: "
            "one per sequence and KV head"
        )


def _check_scales(call: AttentionCall, name: str) -> None:
    if call.page_table is not None:
        raise ValueError(
            "page_table was given with MXFP8 scales, whose layout has no paged form; use FP32 "
            "descales with pages"
        )
    operand, shape = name.removesuffix("_descale"), getattr(call, name).shape
    heads, tiles, size = scales_shape(getattr(call, operand), call.batch)
    if len(shape) != 3 or shape[0] != heads or shape[1] < tiles or shape[2] != size:
        raise ValueError(
            f"{name} has shape {tuple(shape)}; as {operand}'s MXFP8 scales it must be ({heads}, at "
            f"least {tiles}, {size}): heads, tokens // 128 + sequences, 512 per 128 features"
        )


def _check_pages(call: AttentionCall, table: Tensor) -> None:
    batch, page_size = call.batch, call.k.shape[1]
    if call.seqlens_k is None or call.cu_seqlens_k is not None:
        raise ValueError("with page_table, give the keys' lengths as seqlens_k, not cu_seqlens_k")
    check_page_table(table, batch, call.device, "q")
    if page_size == 0:
        raise ValueError("k has 0 tokens a page; it must have at least 1")
    if table.shape[1] * page_size > MAX_ROWS:
        raise ValueError(
            f"page_table has room for {table.shape[1] * page_size} keys a sequence; the most is "
            f"{MAX_ROWS}"
        )
    if call.has_equal_queries and call.default_queries * batch != call.q.shape[0]:
        raise ValueError(
            f"q has {call.q.shape[0]} tokens, which {batch} sequences can't share evenly; give "
            "cu_seqlens_q or seqlens_q"
        )
