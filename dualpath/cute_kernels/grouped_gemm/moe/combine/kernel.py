"""The layer's combining kernel, on a routing that the caller made."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.grouped_gemm.moe.combine.launch import CombineConfig
from dualpath.cute_kernels.grouped_gemm.moe.common.arguments import Routing, Rows
from dualpath.cute_kernels.grouped_gemm.moe.common.routing import word
from dualpath.cute_kernels.grouped_gemm.moe.common.sums import Combine
from dualpath.cute_kernels.jit.entry import entry_point_of


class Arguments(NamedTuple):
    routing: Routing
    terms: Rows
    out: Rows
    columns: Int32


@dataclass(frozen=True)
class CombineKernel(Combine):
    @cute.jit
    def __call__(self, args: Arguments, stream: CUstream) -> None:
        self.launch(args.routing, args.terms, args.out, args.columns, stream)

    def _row(self, routing: Routing, token: Int32, rank: Int32) -> Int32:
        row = super()._row(routing, token, rank)
        (end,) = ptx.load_if(True, word(routing.offsets, routing.experts - 1), 4)
        return ptx.select(row < cutlass.min(end, routing.choices), row, -1)


def entry_point(config: CombineConfig) -> tuple[Any, ...]:
    return entry_point_of(CombineKernel(config.dtype, config.weighted), Arguments)
