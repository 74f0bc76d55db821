"""Scans that Triton doesn't have."""

import triton
import triton.language as tl


@triton.jit
def _maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def running_maximum(x: tl.tensor) -> tl.tensor:
    return tl.associative_scan(x, 0, _maximum)
