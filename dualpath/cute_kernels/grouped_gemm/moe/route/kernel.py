"""The layer's routing kernels, with nothing after them."""

from typing import Any

from dualpath.cute_kernels.grouped_gemm.moe.common.arguments import Routing
from dualpath.cute_kernels.grouped_gemm.moe.common.routing import route
from dualpath.cute_kernels.jit.entry import entry_point_of


def entry_point(config: None) -> tuple[Any, ...]:
    return entry_point_of(route, Routing)
