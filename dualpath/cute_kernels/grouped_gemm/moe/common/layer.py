"""The launches of a layer's forward and backward pass, around an architecture's GEMM kernels.

One host function makes them all, so a pass costs one call from Python.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute

from dualpath.cute_kernels.common.integers import divide_up
from dualpath.cute_kernels.grouped_gemm.moe.common import sums
from dualpath.cute_kernels.grouped_gemm.moe.common.arguments import (
    BackwardArguments,
    ForwardArguments,
    Rows,
)
from dualpath.cute_kernels.grouped_gemm.moe.common.config import BackwardConfig, ForwardConfig
from dualpath.cute_kernels.grouped_gemm.moe.common.routing import route
from dualpath.cute_kernels.jit.entry import entry_point_of

Maker = Callable[[Any], Any]


def entry_point(config: Any, gather: Maker, plain: Maker) -> tuple[Any, ...]:
    """`gather` and `plain` make the GEMM kernels from their configurations."""
    if isinstance(config, ForwardConfig):
        return entry_point_of(_Forward(config, gather, plain), ForwardArguments)
    return entry_point_of(_Backward(config, gather, plain), BackwardArguments)


def _contiguous(address: Int64, columns: Int32) -> Rows:
    return Rows(address, 2 * Int64(columns))


@dataclass(frozen=True)
class _Forward:
    config: ForwardConfig[Any, Any]
    gather: Maker
    plain: Maker

    @cute.jit
    def __call__(self, args: ForwardArguments, stream: CUstream) -> None:
        config, routing, columns = self.config, args.routing, args.down.problem.features
        route(routing, stream)
        self.gather(config.up)(args.up, routing, args.hidden, stream)
        self.plain(config.down)(args.down, stream)
        rows = _contiguous(args.down.out, columns)
        sums.Combine(config.down.dtype, True).launch(routing, rows, args.out, columns, stream)


@dataclass(frozen=True)
class _Backward:
    config: BackwardConfig[Any, Any]
    gather: Maker
    plain: Maker

    @cute.jit
    def __call__(self, args: BackwardArguments, stream: CUstream) -> None:
        config, routing, hidden, first = self.config, args.routing, args.hidden, args.dpreactivation
        dtype, columns = config.dx.dtype, first.problem.columns
        dout = Rows(first.tokens.address, first.tokens.row_stride)
        route(routing, stream)
        self.gather(config.dpreactivation)(first, routing, hidden, stream)
        parts = divide_up(hidden.inner, config.dpreactivation.dot_features)
        sums.RoutingGradient(dtype).launch(
            routing, hidden.dots, parts, dout, columns, args.down_bias, args.dweights, stream
        )
        if args.ddown.out != 0:
            self.gather(config.ddown)(args.ddown, routing, hidden, stream)
        if args.ddown_bias.address != 0:
            sums.BiasGradient(dtype, True).launch(routing, dout, columns, args.ddown_bias, stream)
        if args.dup.out != 0:
            self.gather(config.dup)(args.dup, routing, hidden, stream)
        if args.dup_bias.address != 0:
            width = 2 * hidden.inner
            rows = _contiguous(hidden.dpreactivation, width)
            sums.BiasGradient(dtype, False).launch(routing, rows, width, args.dup_bias, stream)
        if args.summed_dx.address != 0:
            self.plain(config.dx)(args.dx, stream)
            terms = _contiguous(args.dx.out, columns)
            sums.Combine(dtype, False).launch(routing, terms, args.summed_dx, columns, stream)
