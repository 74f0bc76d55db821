"""The words whose products make the dropout mask, as `specs.dropout` defines them."""

from typing import NamedTuple

import triton
import triton.language as tl

from dualpath.specs import dropout as spec
from dualpath.specs import philox

KEY_STREAM = tl.constexpr(spec.KEY_STREAM)
FIRST_QUERY_STREAM = tl.constexpr(spec.FIRST_QUERY_STREAM)
_ROUNDS, _NARROW_ROUNDS = tl.constexpr(philox.ROUNDS), tl.constexpr(philox.NARROW_ROUNDS)
_MULTIPLIER, _KEY_STEP = tl.constexpr(philox.NARROW_MULTIPLIER), tl.constexpr(philox.KEY_STEPS[0])


class Dropout(NamedTuple):
    rng_state: tl.tensor
    threshold: tl.tensor
    keep_scale: tl.tensor


class Generator(NamedTuple):
    """One sequence's."""

    key: tl.tensor
    salt: tl.tensor


@triton.jit
def generator_of(rng_state: tl.tensor, sequence: tl.tensor) -> Generator:
    offset = tl.load(rng_state + 1)
    low, high, place = offset.to(tl.uint32), (offset >> 32).to(tl.uint32), sequence.to(tl.uint32)
    key, salt, _, _ = tl.philox(tl.load(rng_state), low, high, place, place * 0, _ROUNDS)
    return Generator(key, salt)


@triton.jit
def words(generator: Generator, tokens: tl.tensor, stream: tl.tensor) -> tl.tensor:
    a, key = tokens.to(tl.uint32), generator.key
    b = tl.zeros_like(a) + (generator.salt ^ tl.cast(stream, tl.uint32))
    multiplier = tl.full(a.shape, _MULTIPLIER, tl.uint32)
    for _ in tl.static_range(_NARROW_ROUNDS):
        a, b = tl.umulhi(a, multiplier) ^ b ^ key, tl.mul(a, multiplier, sanitize_overflow=False)
        key = tl.add(key, tl.full([], _KEY_STEP, tl.uint32), sanitize_overflow=False)
    return (a | 1).to(tl.int32, bitcast=True)
