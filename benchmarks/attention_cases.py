"""The named attention cases of `workloads.json`, as tensors."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch

import benchmarks

WORKLOADS: dict[str, dict[str, Any]] = benchmarks.WORKLOADS["attention"]

_SIZES = ("head_dim", "head_dim_v")


@dataclass(frozen=True)
class Case:
    arguments: dict[str, Any]  # These are for `varlen_attention`.
    flops: int
    least_bytes: int


def build(spec: dict[str, Any]) -> Case:
    q_lengths = spec["q_lens"]
    k_lengths = spec.get("kv_lens", q_lengths)
    head_dim = spec["head_dim"]
    head_dim_v = spec.get("head_dim_v", head_dim)
    generator = torch.Generator("cuda").manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16, generator=generator)

    def prefix(lengths: list[int]) -> torch.Tensor:
        return torch.tensor([0, *itertools.accumulate(lengths)], device="cuda", dtype=torch.int32)

    rows_q, rows_k = (spec.get("capacity", sum(lengths)) for lengths in (q_lengths, k_lengths))
    arguments = {
        "q": normal(rows_q, spec["heads_q"], head_dim),
        "k": normal(rows_k, spec["heads_kv"], head_dim),
        "v": normal(rows_k, spec["heads_kv"], head_dim_v),
        "cu_seqlens_q": prefix(q_lengths),
        "cu_seqlens_k": prefix(k_lengths),
        "max_seqlen_q": spec.get("max_seqlen", max(q_lengths)),
        "max_seqlen_k": spec.get("max_seqlen", max(k_lengths)),
        "causal": spec["causal"],
        "window": tuple(spec.get("window", (None, None))),
        "sinks": normal(spec["heads_q"]) if spec.get("sinks") else None,
        # No peer writes the spare rows, and with out= neither do we.
        "out": normal(rows_q, spec["heads_q"], head_dim_v) if "capacity" in spec else None,
    }
    pairs = sum(
        _visible_pairs(spec, *lengths) for lengths in zip(q_lengths, k_lengths, strict=True)
    )
    rows = sum(q_lengths) * spec["heads_q"] + sum(k_lengths) * spec["heads_kv"]
    features = head_dim + head_dim_v
    return Case(arguments, 2 * pairs * spec["heads_q"] * features, 2 * rows * features)


def describe(spec: dict[str, Any]) -> str:
    """Sequences and their keys, query/KV heads by head size, and the mask."""
    lengths = [length for length in spec.get("kv_lens", spec["q_lens"]) if length]
    keys = " to ".join(map(str, sorted({min(lengths), max(lengths)})))
    sizes = "/".join(map(str, dict.fromkeys(spec.get(x, spec["head_dim"]) for x in _SIZES)))
    mask = "causal" if spec["causal"] else "no mask"
    if "window" in spec:
        mask = f"window {spec['window'][0] + 1}"
    if "kv_lens" in spec:
        longest = max(spec["q_lens"])
        mask = "decodes" + f" and a prefill of {longest}" * (longest > 1)
    return f"{len(lengths)} x {keys}; {spec['heads_q']}/{spec['heads_kv']} x {sizes}; {mask}"


def declared_tightly(spec: dict[str, Any]) -> dict[str, Any]:
    """The same live tokens, without spare capacity or empty sequences."""
    tight = {key: value for key, value in spec.items() if key not in ("capacity", "max_seqlen")}
    return tight | {"q_lens": [length for length in spec["q_lens"] if length]}


def _visible_pairs(spec: dict[str, Any], queries: int, keys: int) -> int:
    left, right = spec.get("window", (keys, queries))
    diagonal = torch.arange(queries) + keys - queries
    end = (diagonal + 1 + (0 if spec["causal"] else right)).clamp(max=keys)
    return int((end - (diagonal - left).clamp(min=0)).clamp(min=0).sum())
