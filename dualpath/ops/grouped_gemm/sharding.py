"""The ways to divide a grouped GEMM among ranks: by experts, rows, features or depth.

`offsets` either count all rows for all experts, or are a plain tensor that counts this rank's own
rows for its own experts, as after an all-to-all. Their length tells which.
"""

from typing import Any

import torch
from torch import Tensor

from dualpath.formats import QuantizedTensor
from dualpath.ops.grouped_gemm.arguments import GemmArguments
from dualpath.ops.quantize.sharding import quantized_inputs, share
from dualpath.runtime import records
from dualpath.runtime.registry import Split


def prepare(args: GemmArguments) -> GemmArguments:
    """A rank's own rows, as a plain tensor, meet its own experts in a plain call."""
    if any(placement.is_shard() for placement in getattr(args.offsets, "placements", ())):
        raise ValueError(
            "offsets is sharded, so it could count either all rows or each rank's own; pass all of "
            "it replicated, or this rank's own as a plain tensor"
        )
    if hasattr(args.a, "placements") or not _has_own_offsets(args):
        return args
    if isinstance(args.b, QuantizedTensor) and quantized_inputs("b", args.b) is None:
        return args
    shares = args.b.shape[0] // args.offsets.shape[0]
    b = records.replace(args.b, Tensor, _own_experts, "b")
    bias = records.replace(args.bias, Tensor, _own_experts, "bias")
    return args._replace(b=share(b, shares) if isinstance(b, QuantizedTensor) else b, bias=bias)


def splits(args: GemmArguments) -> list[Split]:
    a, b = args.a, args.b
    if isinstance(a, QuantizedTensor):
        return []
    experts = {"b": 0} if isinstance(b, Tensor) else quantized_inputs("b", b)
    if experts is not None and isinstance(b, QuantizedTensor):
        experts["b.rowwise_amax"] = 0
    rows = {"a": 0, "out": 0}
    if _has_own_offsets(args):
        own = {**rows, **(experts or {}), "bias": 0}
        return [] if experts is None else [Split(own, {"out": 0}, 1, _with_own_shape)]
    found = [Split(rows, {"out": 0}, localize=_with_own_rows)]
    # Partial sums would each hold the bias, and can't go to a caller's buffer.
    summable = args.bias is None and args.out is None
    if experts is not None and summable and len(b.shape) == 3:
        found.append(Split(experts, {"out": "sum"}, localize=_with_own_experts))
    if isinstance(b, Tensor):
        found.append(Split({"b": 2, "bias": 1, "out": 1}, {"out": 1}))
        found += [Split({"a": 1, "b": 1}, {"out": "sum"})] * summable
    return found


def _has_own_offsets(args: GemmArguments) -> bool:
    offsets = args.offsets
    if not isinstance(offsets, Tensor) or hasattr(offsets, "placements") or offsets.ndim != 1:
        return False
    return len(args.b.shape) == 3 and 0 < offsets.shape[0] < args.b.shape[0]


def _own_experts(path: str, tensor: Any) -> Tensor:
    for placement in getattr(tensor, "placements", ()):
        if not (placement.is_replicate() or placement.is_shard(0) or "columnwise" in path):
            raise ValueError(
                f"{path.partition('.')[0]} has placements {tensor.placements}; beside a rank's own "
                "offsets, it may be sharded only by experts"
            )
    return tensor.to_local() if hasattr(tensor, "placements") else tensor


def _with_own_shape(args: GemmArguments, index: int, shares: int) -> GemmArguments:
    return args._replace(b=share(args.b, shares)) if isinstance(args.b, QuantizedTensor) else args


def _with_own_rows(args: GemmArguments, index: int, shares: int) -> GemmArguments:
    rows = args.a.shape[0]
    return args._replace(offsets=(args.offsets - index * rows).clamp(0, rows))


def _with_own_experts(args: GemmArguments, index: int, shares: int) -> GemmArguments:
    """The first group starts at row 0, so the rows of earlier ranks' experts are zeroed."""
    a, count = args.a, args.offsets.shape[0] // shares
    if index and isinstance(a, Tensor):
        rows = torch.arange(a.shape[0], device=a.device)
        a = a.where(rows[:, None] >= args.offsets[index * count - 1], 0)
    own = args._replace(a=a, offsets=args.offsets[index * count : (index + 1) * count])
    return _with_own_shape(own, index, shares)
