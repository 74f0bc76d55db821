"""Decodes quantized weights in registers, to pairs of 16-bit values.

An MMA wants each of four neighbouring threads to hold two in every eight elements of a row. Here a
thread takes a contiguous quarter of the row instead, so that it loads whole words and needs few
scales. A dot product doesn't care about order, provided that the tokens have the same one: see
`reorder`.
"""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from dualpath.cute_kernels.common import fp8, ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.grouped_gemm.common.arguments import Array
from dualpath.cute_kernels.grouped_gemm.common.config import Tiling
from dualpath.specs.encoding import Encoding
from dualpath.specs.grouped_gemm import Storage

_TWICE_2_TO_126 = 0x7E807E80  # Two BF16 values.
SMALL_EXPONENTS = 128  # E8M0 codes below this are scales of up to 1, as trained weights have.


def reorder(words: list[Int32], weights: Encoding) -> list[Int32]:
    """Pairs eight 16-bit values in the way that decoding pairs eight weights."""
    if weights.per_byte == 1:
        return words
    return [ptx.prmt(words[i // 2], words[i // 2 + 2], (0x5410, 0x7632)[i % 2]) for i in range(4)]


def read_factors(tiling: Tiling, row_scales: Int32, step: Int32, dtype: Any) -> list[Int32]:
    """Reads from shared memory the factors of the blocks in this thread's quarter of a row."""
    length, quarter = tiling.storage.weights.block, tiling.tile_k // 4
    blocks, first = max(quarter // length, 1), (4 * step + cute.arch.lane_idx() % 4) * quarter
    weights = tiling.storage.weights
    byte = divide(first, length) * weights.scale_bytes & (4 * tiling.scale_words - 1)
    scales = ptx.load_shared(row_scales + byte, blocks * weights.scale_bytes)
    return factors_of(weights, scales, blocks, dtype)


def factors_of(encoding: Encoding, scales: Sequence[Int32], blocks: int, dtype: Any) -> list[Int32]:
    """Returns `decode`'s factor for each of the first `blocks` scales in these words."""
    if encoding.scale == "fp32":
        return list(scales)
    if encoding.scale == "e4m3":
        return [factor for word in scales for factor in _nvfp4_factors(word, dtype)]
    dtype = cutlass.BFloat16 if encoding.element == "e2m1" else dtype
    return [_e8m0_factor(scales[i // 4] >> 8 * (i % 4) & 255, dtype) for i in range(blocks)]


def decode(
    storage: Storage, words: Sequence[Int32], factors: Sequence[Int32], dtype: Any
) -> list[Int32]:
    """Decodes a quarter of a row. Each MMA takes the next two pairs."""
    pairs, weights = [], storage.weights
    for i, word in enumerate(words):
        factor = factors[4 * i * weights.per_byte // weights.block]
        if weights.tensor_scale:
            pairs += _e2m1(word, factor, dtype)
        elif weights.element == "e2m1":
            pairs += _mxfp4(word, factor, dtype)
        else:
            pairs += _fp8(word, factor, weights, dtype)
    return pairs


def decode_small_mxfp4(words: Sequence[Int32], exponent: Int32) -> list[Int32]:
    """As `decode` to BF16, for a block whose scale is one of the `SMALL_EXPONENTS`.

    One factor then does the work of `_mxfp4`'s two.
    """
    factor = exponent * 0x00800080 + 126 * 0x00800080
    return [pair for word in words for pair in _e2m1(word, factor, cutlass.BFloat16)]


def nvfp4_shortfall(dtype: Any) -> float:
    """Decoded NVFP4 is exact, but smaller by this factor, and lacks the tensor's scale."""
    return 2.0**8 if dtype is cutlass.BFloat16 else 2.0**7


def load_amax(amax: Array, group: Int32) -> Float32:
    (bits,) = ptx.load_if(True, amax.address + Int64(group) * amax.stride, 4)
    return ptx.reinterpret(bits, Float32)


def _nvfp4_factors(scales: Int32, dtype: Any) -> list[Int32]:
    """Returns `_e2m1`'s factor for each of four E4M3 scales, as large as `dtype` allows."""
    factors = []
    for pair in (scales, scales >> 16):
        halves = fp8.pair_to_halves(pair, False)
        if dtype is cutlass.BFloat16:
            for scale in ptx.unpack_pair(halves, cutlass.Float16):
                bits = ptx.reinterpret(scale * 2.0**118, Int32)
                factors.append(ptx.prmt(bits, bits, 0x3232))
        else:
            both = ptx.multiply_pairs(halves, Int32(0x58005800), dtype)  # This multiplies by 2^7.
            factors += [ptx.prmt(both, both, half) for half in (0x1010, 0x3232)]
    return factors


def _e2m1(word: Int32, factor: Int32, dtype: Any) -> list[Int32]:
    """Decodes eight codes, as the pairs (0, 4), (1, 5), (2, 6) and (3, 7).

    A code's three magnitude bits, placed across the end of a float's exponent field, read as its
    value times a tiny power of two, subnormals included. Its sign has further to go, so the signs
    are first moved that much further, for two codes at a time.
    """
    if dtype is cutlass.BFloat16:
        low = ptx.lop3_select(0x00770077, word, word << 6)
        high = ptx.lop3_select(0x01DC01DC, Int32(Uint32(word) >> 6), word)
        placed, mask = [low << 6, low << 2, high << 4, high], 0x81C081C0
    else:
        even = ptx.lop3_select(0x07070707, word, word << 3)
        odd = ptx.lop3_select(0x0E0E0E0E, Int32(Uint32(word) >> 3), word)
        placed, mask = [even << 9, odd << 8, even << 1, odd], 0x8E008E00
    return [ptx.multiply_pairs(bits & (mask - 2**32), factor, dtype) for bits in placed]


def _mxfp4(word: Int32, factor: Int32, dtype: Any) -> list[Int32]:
    """Decodes as `_e2m1` does, in BF16, which has the range of every scale.

    It multiplies twice, since one factor could undo the 2^-126 only for scales up to 2.
    """
    values = _e2m1(word, Int32(_TWICE_2_TO_126), cutlass.BFloat16)
    pairs = [ptx.multiply_pairs(pair, factor, cutlass.BFloat16) for pair in values]
    if dtype is cutlass.BFloat16:
        return pairs
    floats = (ptx.unpack_pair(pair, cutlass.BFloat16) for pair in pairs)
    return [ptx.pack_pair(low, high, dtype) for low, high in floats]


def _e8m0_factor(exponent: Int32, dtype: Any) -> Int32:
    """Returns an E8M0 scale as a pair in BF16, which has the range, or else in FP32."""
    bits = ptx.select(exponent == 255, Int32(0x7FC00000), cutlass.max(exponent << 23, 1 << 22))
    return ptx.prmt(bits, bits, 0x3232) if dtype is cutlass.BFloat16 else bits


def _fp8(word: Int32, factor: Int32, encoding: Encoding, dtype: Any) -> list[Int32]:
    """Decodes four elements, as the pairs (0, 1) and (2, 3)."""
    pairs = []
    for two in (word, word >> 16):
        low, high = ptx.unpack_pair(fp8.pair_to_halves(two, encoding.e5m2), cutlass.Float16)
        if dtype is cutlass.BFloat16 and encoding.scale == "e8m0":
            exact = ptx.prmt(ptx.reinterpret(low, Int32), ptx.reinterpret(high, Int32), 0x7632)
            pairs.append(ptx.multiply_pairs(exact, factor, dtype))
        else:
            scale = ptx.reinterpret(factor, Float32)
            pairs.append(ptx.pack_pair(low * scale, high * scale, dtype))
    return pairs
