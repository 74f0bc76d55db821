"""Two-level accumulation, which keeps a long FP8 PV GEMM accurate.

Hopper's tensor cores truncate each FP8 term about 14 bits below the accumulator's leading one, so a
large accumulator loses small terms. Every few tiles its leading bits are promoted to shared memory
as BF16, and the exact remainder stays. That takes half the room of an FP32 sum, and loses nothing.
"""

from dataclasses import dataclass

import cutlass
from cutlass import BFloat16, Float32, Int32, cute

from dualpath.cute_kernels.common import ptx

# Keys between two promotions, a multiple of every key tile. Values of one sign then lose under 1%.
_PROMOTION_KEYS = 768


def _values(word: Int32) -> tuple[Float32, Float32]:
    """The second keeps the first's bits as its last places, which the remainder makes up for."""
    return ptx.reinterpret(word << 16, Float32), ptx.reinterpret(word, Float32)


def next_promotion(keys_done: Int32) -> Int32:
    """Returns the first count of keys, from this one on, at which `Carry.promote` acts."""
    return (
        Int32(cutlass.Uint32(keys_done + _PROMOTION_KEYS - 1) // _PROMOTION_KEYS) * _PROMOTION_KEYS
    )


@dataclass(frozen=True)
class Carry:
    address: Int32  # The address of this thread's first vector.
    stride: int
    factors: cute.Tensor  # Each row's accumulated `row_scale` since the last promotion.

    def rescale(self, row_scale: cute.Tensor) -> None:
        for row in range(2):
            self.factors[row] *= row_scale[row]

    @cute.jit
    def promote(self, acc_o: cute.Tensor, keys_done: Int32) -> None:
        """Call this after each key tile but a work tile's last."""
        if cutlass.Uint32(keys_done) % _PROMOTION_KEYS == 0:
            if keys_done > _PROMOTION_KEYS:
                self._add_to(acc_o)
            self._take_from(acc_o)

    @cute.jit
    def restore(self, acc_o: cute.Tensor, keys: Int32) -> None:
        """Adds the promoted bits back, after a work tile's last key tile."""
        if keys > _PROMOTION_KEYS:
            self._add_to(acc_o)

    def _add_to(self, acc_o: cute.Tensor) -> None:
        for vector in range(cute.size(acc_o) // 8):
            for i, word in enumerate(ptx.load_shared(self.address + vector * self.stride, 16)):
                for element, value in enumerate(_values(word), 8 * vector + 2 * i):
                    acc_o[element] = ptx.fma(value, self.factors[i % 2], acc_o[element])

    def _take_from(self, acc_o: cute.Tensor) -> None:
        self.factors.fill(1.0)
        for vector in range(cute.size(acc_o) // 8):
            words = []
            for first in range(8 * vector, 8 * vector + 8, 2):
                words.append(ptx.pack_pair(acc_o[first], acc_o[first + 1], BFloat16))
                for element, value in enumerate(_values(words[-1]), first):
                    acc_o[element] -= value
            ptx.store_shared(self.address + vector * self.stride, words)
