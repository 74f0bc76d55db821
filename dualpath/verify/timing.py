"""Times a kernel."""

import functools
import timeit

import torch

from dualpath.runtime.architectures import Architecture
from dualpath.runtime.registry import AnyOp, Kernel, OnDevice

_MILLISECONDS = 50


def microseconds(op: AnyOp, kernel: Kernel, arch: Architecture, call: OnDevice) -> float:
    """The kernel must have run before. On a GPU it is replayed in a graph, without host time."""
    own = op.isolate(call)
    run = functools.partial(kernel.run, arch, own, op.allocate(own))
    if call.device.type != "cuda":
        return 1e6 * timeit.timeit(run, number=1)
    from triton.testing import do_bench

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        run()
    median = do_bench(graph.replay, _MILLISECONDS // 4, _MILLISECONDS, return_mode="median")
    return 1000 * float(median)
