"""A trained weight's GEMM as one torch op, which a compiler can't look into.

The op takes the plain weight, and looks for a kept copy each time that it runs. So no copy is part
of a graph, where it would go stale, or an op's output, whose buffer Inductor would write over.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.formats import QuantizedTensor
from dualpath.runtime import library
from dualpath.runtime.schema import Schema


class WeightGemm(NamedTuple):
    a: QuantizedTensor  # (M, K), or (M, N) for the input's gradient
    weight: Tensor  # (G, N, K) or (N, K)
    offsets: Tensor
    bias: Tensor | None
    out_dtype: torch.dtype
    recipe: str
    is_input_gradient: bool

    @property
    def features(self) -> int:
        return self.weight.shape[-1 if self.is_input_gradient else -2]


def define(run: Callable[[WeightGemm], Tensor]) -> Callable[[WeightGemm], Tensor]:
    """Returns a function that calls `run` through `torch.ops.dualpath.recipe_weight_gemm`."""
    return library.define_opaque("recipe_weight_gemm", Schema(WeightGemm), run, _allocate, _flops)


def _allocate(args: WeightGemm) -> Tensor:
    return args.weight.new_empty((args.a.shape[0], args.features), dtype=args.out_dtype)


def _flops(args: WeightGemm) -> int:
    return 2 * args.a.shape[0] * args.a.shape[1] * args.features
