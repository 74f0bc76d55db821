"""The cases of `attention_cases` in FP8, in MXFP8 and in pages, and two pure decodes."""

from typing import Any

import torch
from torch import Tensor

import dualpath
from benchmarks import attention_cases
from benchmarks.attention_peers import Arguments

_DECODE = {"heads_q": 32, "heads_kv": 8, "head_dim": 128, "causal": True}
WORKLOADS: dict[str, dict[str, Any]] = attention_cases.WORKLOADS | {
    "decode-64": _DECODE | {"q_lens": [1] * 64, "kv_lens": [4096] * 64},
    "decode-1": _DECODE | {"q_lens": [1], "kv_lens": [131_072]},
}


def in_bf16(name: str) -> Arguments:
    return attention_cases.build(WORKLOADS[name]).arguments


def prefix_of(given: Arguments, operand: str) -> Tensor:
    prefix: Tensor = given["cu_seqlens_q" if operand == "q" else "cu_seqlens_k"]
    return prefix


def in_fp8(given: Arguments) -> Arguments:
    given = dict(given)
    for name in "qkv":
        given[f"{name}_descale"] = descale = given[name].abs().max().float() / 448
        given[name] = (given[name] / descale).clamp(-448, 448).to(torch.float8_e4m3fn)
    return given


def in_mxfp8(given: Arguments) -> Arguments:
    given = dict(given)
    for name in "qkv":
        given[name], given[f"{name}_descale"] = dualpath.quantize_sequences(
            given[name], name, cu_seqlens=prefix_of(given, name)
        )
    return given


def in_pages(given: Arguments, page_size: int) -> Arguments:
    """Pages lie in a random order."""
    prefix = given["cu_seqlens_k"].long()
    lengths = prefix.diff()
    counts = (lengths + page_size - 1) // page_size
    used = torch.arange(int(counts.max()), device="cuda") < counts[:, None]
    order = torch.randperm(int(counts.sum()), generator=torch.Generator().manual_seed(0))
    table = torch.zeros_like(used, dtype=torch.int64).masked_scatter(used, order.cuda())
    sequence = torch.repeat_interleave(lengths)
    key = torch.arange(len(sequence), device="cuda") - prefix[sequence]
    paged = {"page_table": table.int(), "seqlens_k": lengths.int(), "cu_seqlens_k": None}
    for name in "kv":
        paged[name] = cache = given[name].new_zeros(len(order), page_size, *given[name].shape[1:])
        cache[table[sequence, key // page_size], key % page_size] = given[name]
    return given | paged


def with_capacity(paged: Arguments, keys: int) -> Arguments:
    """The same call, with a page table that has room for `keys` keys a sequence."""
    table = paged["page_table"]
    spare = keys // paged["k"].shape[1] - table.shape[1]
    return paged | {"page_table": torch.nn.functional.pad(table, (0, spare))}
