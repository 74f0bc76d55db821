"""Validates the arguments of paged and FP8 attention. Reads no tensor's values."""

from typing import Any

import torch
from torch import Tensor

from dualpath.formats import FP8_DTYPES
from dualpath.ops.checks import check_tensor
from dualpath.ops.tensors import records_gradients
from dualpath.specs.attention import MAX_ROWS, SMALLEST_PAGE, Serving
from dualpath.specs.sequence_scales import scales_shape

DESCALES = ("q_descale", "k_descale", "v_descale")
DEFAULTS: dict[str, Any] = dict.fromkeys(Serving._fields) | {"return_amax": False}

_SCALE_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
_OUT_DTYPES = (torch.bfloat16, torch.float16, *FP8_DTYPES)


def prepare(given: dict[str, Any], batch: int) -> Serving | None:
    """None for a call on 16-bit operands without pages, which is what can be trained."""
    q, page_table, out_dtype = given["q"], given["page_table"], given["out_dtype"]
    if q.dtype in FP8_DTYPES:
        out_dtype = _check_fp8(given, batch)
    else:
        for name in (*DESCALES, "out_scale"):
            if given[name] is not None:
                raise ValueError(f"{name} was given, but q is {q.dtype}; it is only for FP8 inputs")
        if given["return_amax"]:
            raise ValueError(
                f"return_amax was given, but q is {q.dtype}; it is only for FP8 inputs"
            )
        if out_dtype is not None and out_dtype != q.dtype:
            raise TypeError(f"out_dtype is {out_dtype}; it must be {q.dtype}, like q")
        if page_table is None:
            return None
        out_dtype = q.dtype
    if page_table is not None:
        _check_pages(given, batch)
    for name in ("q", "k", "v", "sinks", *DESCALES, "out_scale"):
        if records_gradients(given[name]):
            raise ValueError(
                f"{name} requires grad, but {'FP8' if page_table is None else 'paged'} attention "
                "has no gradients; detach it, or call under torch.no_grad()"
            )
    descales = [given[name] for name in DESCALES]
    if q.dtype in FP8_DTYPES:
        descales = [x.view(torch.uint8) if x.dtype == _SCALE_DTYPES[1] else x for x in descales]
    results = (given["out_scale"], out_dtype, bool(given["return_amax"]))
    return Serving._make((page_table, *descales, *results))


def _check_fp8(given: dict[str, Any], batch: int) -> torch.dtype:
    """Returns the output's dtype."""
    q, out, out_dtype, out_scale = (given[x] for x in ("q", "out", "out_dtype", "out_scale"))
    for name in DESCALES:
        descale = given[name]
        if descale is None:
            raise ValueError(f"{name} is missing; {q.dtype} inputs need all three descales")
        check_tensor(name, descale, (torch.float32, *_SCALE_DTYPES), q.device, "q")
        if (descale.dtype == torch.float32) != (given["q_descale"].dtype == torch.float32):
            raise TypeError(
                f"{name} has dtype {descale.dtype}, and q_descale {given['q_descale'].dtype}; all "
                "three must be FP32 descales, or all three MXFP8 scales"
            )
    check = _check_descale if given["q_descale"].dtype == torch.float32 else _check_scales
    for name in DESCALES:
        check(given, name, batch)
    if out_dtype is None:
        out_dtype = out.dtype if isinstance(out, Tensor) else torch.bfloat16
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
        check_tensor("out_scale", out_scale, (torch.float32,), q.device, "q")
        if out_scale.numel() != 1:
            raise ValueError(f"out_scale has shape {tuple(out_scale.shape)}; it must be one value")
    return out_dtype


def _check_descale(given: dict[str, Any], name: str, batch: int) -> None:
    descale, per_head = given[name], (batch, given["k"].shape[-2])
    if descale.numel() != 1 and descale.shape != per_head:
        raise ValueError(
            f"{name} has shape {tuple(descale.shape)}; it must be one value, or {per_head}: "
            "one per sequence and KV head"
        )


def _check_scales(given: dict[str, Any], name: str, batch: int) -> None:
    if given["page_table"] is not None:
        raise ValueError(
            "page_table was given with MXFP8 scales, whose layout has no paged form; use FP32 "
            "descales with pages"
        )
    shape, (heads, tiles, size) = given[name].shape, scales_shape(given[name[0]], batch)
    if len(shape) != 3 or shape[0] != heads or shape[1] < tiles or shape[2] != size:
        raise ValueError(
            f"{name} has shape {tuple(shape)}; as {name[0]}'s MXFP8 scales it must be ({heads}, at "
            f"least {tiles}, {size}): heads, tokens // 128 + sequences, 512 per 128 features"
        )


def _check_pages(given: dict[str, Any], batch: int) -> None:
    table, page_size = given["page_table"], given["k"].shape[1]
    check_tensor("page_table", table, (torch.int32, torch.int64), given["q"].device, "q")
    if table.ndim != 2 or table.shape[0] != batch:
        raise ValueError(
            f"page_table has shape {tuple(table.shape)}; it must be ({batch}, pages per sequence)"
        )
    if page_size < SMALLEST_PAGE or page_size & (page_size - 1):
        raise ValueError(
            f"k has {page_size} tokens a page; it must be a power of two from {SMALLEST_PAGE}"
        )
    if table.shape[1] * page_size > MAX_ROWS:
        raise ValueError(
            f"page_table has room for {table.shape[1] * page_size} keys a sequence; the most is "
            f"{MAX_ROWS}"
        )
    if given["seqlens_k"] is None or given["cu_seqlens_k"] is not None:
        raise ValueError("with page_table, give the keys' lengths as seqlens_k, not cu_seqlens_k")
