"""Keeps a long sum of FP8 products accurate.

Hopper's tensor cores truncate each FP8 product about 14 bits below the accumulator's leading one,
so a large accumulator loses small terms. Every few tiles its leading bits move to shared memory as
BF16, and the exact remainder stays. That takes half the room of an FP32 sum, and loses nothing.
"""

from dataclasses import dataclass

import cutlass
from cutlass import BFloat16, Int32, cute

from dualpath.cute_kernels.common import ptx

# Between two moves; a multiple of every key tile. Values of one sign then lose under 1%.
_KEYS = 768


@dataclass(frozen=True)
class Carry:
    address: Int32  # of this thread's first vector
    stride: int
    factors: cute.Tensor  # the corrections since the last move, by row

    def follow(self, correction: cute.Tensor) -> None:
        for row in range(2):
            self.factors[row] *= correction[row]

    @cute.jit
    def collect(self, output: cute.Tensor, keys_done: Int32) -> None:
        """After each tile but a unit's last."""
        if cutlass.Uint32(keys_done) % _KEYS == 0:
            if keys_done > _KEYS:
                self._add_to(output)
            self._take_from(output)

    @cute.jit
    def give_back(self, output: cute.Tensor, keys: Int32) -> None:
        """After a unit's last tile."""
        if keys > _KEYS:
            self._add_to(output)

    def _add_to(self, output: cute.Tensor) -> None:
        for vector in range(cute.size(output) // 8):
            for i, word in enumerate(ptx.load_shared(self.address + vector * self.stride, 16)):
                for element, value in enumerate(
                    ptx.unpack_pair(word, BFloat16), 8 * vector + 2 * i
                ):
                    output[element] = ptx.fma(value, self.factors[i % 2], output[element])

    def _take_from(self, output: cute.Tensor) -> None:
        self.factors.fill(1.0)
        for vector in range(cute.size(output) // 8):
            words = []
            for first in range(8 * vector, 8 * vector + 8, 2):
                words.append(ptx.pack_pair(output[first], output[first + 1], BFloat16))
                for element, value in enumerate(ptx.unpack_pair(words[-1], BFloat16), first):
                    output[element] -= value
            ptx.store_shared(self.address + vector * self.stride, words)
