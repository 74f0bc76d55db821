"""Latent attention calls for `dualpath compare` and first-use checks. Unused memory holds NaN."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dualpath.ops.checks import HALVES
from dualpath.specs.buffers import ceil_div
from dualpath.specs.latent_attention import LATENT_SIZE, ROPE_SIZE, LatentCall
from dualpath.verify.draw import Draw

_USUAL = LATENT_SIZE, ROPE_SIZE
# They take each way of loading the keys, and other sizes.
VARIANTS = (
    {"sizes": _USUAL, "page size": 64, "heads": 16, "dtype": torch.bfloat16, "causal": True},
    {"sizes": _USUAL, "page size": 0, "heads": 128, "causal": False},
    {"sizes": _USUAL, "page size": 16, "heads": 5},
    {"sizes": _USUAL, "page size": 1, "heads": 24, "dtype": torch.float16, "causal": True},
    {"sizes": (72, 20)},
)


def typical(device: torch.device) -> dict[str, Any]:
    return _made_up(Draw(0, device), torch.bfloat16, _USUAL, 16, [1, 1], [70, 9], 64)


def sample(draw: Draw) -> dict[str, Any]:
    rng, heads = draw.rng, draw.option("heads", [1, 5, 16, 24, 128])
    batch, longest = (rng.randint(2, 3), 200) if draw.small else (rng.randint(2, 200), 2000)
    most_tokens = 1 if draw.small and heads > 64 else 3
    queries = [rng.randint(0, most_tokens) for _ in range(batch)]
    keys = [rng.choice([0, rng.randint(1, 70), rng.randint(1, longest)]) for _ in range(batch)]
    queries[0], keys[0] = most_tokens, rng.randint(longest, 2 * longest)  # This one is split.
    equal = draw.flag("equal queries")
    given = _made_up(
        draw,
        draw.option("dtype", HALVES),
        draw.option("sizes", [_USUAL, _USUAL, _USUAL, (72, 20)]),
        heads,
        [most_tokens] * batch if equal else [*queries],
        keys,
        draw.option("page size", [0, 1, 16, 48, 64, 128]),
        spare_queries=0 if equal else 2,
    )
    if equal:
        del given["cu_seqlens_q"]
    return given | {"causal": draw.flag("causal"), "return_lse": not draw.flag("no LSE", 4)}


def miniature(call: LatentCall) -> LatentCall:
    return like(call, 24, [3, 1, 1], [700, 0, 70], spare_queries=2)


def like(
    call: LatentCall,
    heads: int,
    queries: Sequence[int],
    keys: Sequence[int],
    spare_queries: int = 0,
) -> LatentCall:
    """It keeps what picks a kernel: the dtype, and the page size's factors of 2."""
    page_size = 0 if call.page_table is None else math.gcd(call.latent.shape[1], 64)
    draw, dtype = Draw(0, call.device), call.latent.dtype
    given = _made_up(draw, dtype, _USUAL, heads, queries, keys, page_size, spare_queries)
    return LatentCall(**given, causal=True, return_lse=True)


def _made_up(
    draw: Draw,
    dtype: torch.dtype,
    sizes: Sequence[int],
    heads: int,
    queries: Sequence[int],
    keys: Sequence[int],
    page_size: int,
    spare_queries: int = 0,
) -> dict[str, Any]:
    def prefix(lengths: Sequence[int]) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)

    q = draw.normal(sum(queries) + spare_queries, heads, sum(sizes))
    q[sum(queries) :] = math.nan
    lengths = {"cu_seqlens_q": prefix(queries)}
    if page_size:
        counts = [ceil_div(length, page_size) for length in keys]
        cache = torch.full((sum(counts) + 1, page_size, sum(sizes)), math.nan, dtype=dtype)
        order = torch.randperm(len(cache), generator=draw.generator)[1:].split(counts)
        table = torch.full((len(keys), max(counts) + 1), -1, dtype=torch.int32)
        for row, pages, length in zip(table, order, keys, strict=True):
            key = torch.arange(length)
            row[: len(pages)] = pages
            cache[pages[key // page_size], key % page_size] = draw.normal(length, sum(sizes)).to(
                dtype
            )
        lengths |= {"page_table": table, "seqlens_k": torch.tensor(keys, dtype=torch.int32)}
    else:
        cache = draw.normal(sum(keys) + 3, sum(sizes))
        cache[-3:] = math.nan
        lengths["cu_seqlens_k"] = prefix(keys)
    operands = [part for x in (q, cache) for part in x.to(draw.device, dtype).split([*sizes], -1)]
    return {
        **dict(zip(LatentCall._fields, operands, strict=False)),
        **{name: x.to(draw.device) for name, x in lengths.items()},
        "scale": 1.7 * sum(sizes) ** -0.5,
    }
