"""Philox on int64 tensors that hold 32-bit words. Arguments broadcast."""

import torch
from torch import Tensor

from dualpath.specs import philox as spec

WORD = 0xFFFFFFFF


def words(seed: Tensor, offset: Tensor, third: Tensor, fourth: Tensor) -> list[Tensor]:
    """Philox4x32-10. `offset` is the counter's first two words."""
    a, b, c, d = torch.broadcast_tensors(offset & WORD, offset >> 32 & WORD, third, fourth)
    for step in range(spec.ROUNDS):
        first, second = a * spec.MULTIPLIERS[0], c * spec.MULTIPLIERS[1]
        keys = [(seed >> 32 * i) + step * spec.KEY_STEPS[i] for i in range(2)]
        mixed = (second >> 32 ^ b ^ keys[0], second, first >> 32 ^ d ^ keys[1], first)
        a, b, c, d = (word & WORD for word in mixed)
    return [a, b, c, d]


def narrow_words(
    key: Tensor, a: Tensor, b: Tensor, rounds: int = spec.NARROW_ROUNDS
) -> tuple[Tensor, Tensor]:
    """Philox2x32, for the counter `(a, b)`."""
    for step in range(rounds):
        product = a * spec.NARROW_MULTIPLIER
        a, b = (product >> 32 ^ b ^ key + step * spec.KEY_STEPS[0]) & WORD, product & WORD
    return a, b
