"""The Triton scheduler's divisions through floats are exact, on both sides of their limit."""

import pytest
import torch
import triton
import triton.language as tl

from dualpath.runtime import architectures
from dualpath.triton_kernels.attention.division import carried, quotient
from dualpath.triton_kernels.common import runtime
from tests.support import DEVICE, HAS_GPU, Batch, ints

DIVISORS = [*range(1, 130 if HAS_GPU else 8), 41, 1000, 65535, 524287, 524289, 2**24 + 1, 2**29 + 1]
STEPS = 128


@triton.jit
def quotients(dividends, divisors, results):
    at = tl.program_id(0)
    tl.store(results + at, quotient(tl.load(dividends + at), tl.load(divisors + at)))


@triton.jit
def carries(remainders, divisors, results, STEPS: tl.constexpr):
    at, steps = tl.program_id(0), tl.arange(0, STEPS)
    found = carried(tl.load(remainders + at), steps, tl.load(divisors + at))
    tl.store(results + at * STEPS + steps, found)


@pytest.mark.parametrize(("dtype", "largest"), [(torch.int32, 2**31 - 1), (torch.int64, 2**36)])
def test_quotients_beside_every_kind_of_multiple(dtype, largest):
    pairs = [
        (dividend, divisor)
        for divisor in DIVISORS
        for size in (divisor, 2**19 - 1, 2**19 + divisor, 2**24, largest)
        for dividend in (size // divisor * divisor - 1, size // divisor * divisor, size)
        if 0 <= dividend // divisor < 2**31
    ]
    dividends, divisors = ints([x for x, _ in pairs], dtype), ints([x for _, x in pairs])
    results = torch.empty_like(divisors)
    runtime.launch(architectures.of(DEVICE), quotients, len(pairs), dividends, divisors, results)
    assert results.tolist() == [dividend // divisor for dividend, divisor in pairs]


def test_carries_of_any_divisor():
    pairs = [(x, divisor) for divisor in DIVISORS for x in {0, max(0, divisor - 70), divisor - 1}]
    remainders, divisors = (ints(x) for x in zip(*pairs, strict=True))
    results = divisors.new_empty(len(pairs), STEPS)
    arch = architectures.of(DEVICE)
    runtime.launch(arch, carries, len(pairs), remainders, divisors, results, STEPS=STEPS)
    steps = torch.arange(STEPS, device=DEVICE)
    assert torch.equal(results.long(), (remainders[:, None] + steps) // divisors[:, None])


@pytest.mark.gpu
def test_rows_beyond_the_limit_find_their_tokens(path):
    """The pairs of a token and a head pass 2^19 within this sequence."""
    Batch.of([80_000], [40], heads=(7, 1)).check()
