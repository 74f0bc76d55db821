"""Decodes a tile of quantized lines, whose blocks run along its second axis."""

import triton
import triton.language as tl

from dualpath.triton_kernels.common import encoding

_FP4_BITS = tl.constexpr(0x81C00000 - 2**32)


@triton.jit
def _from_fp4(shifted: tl.tensor) -> tl.tensor:
    """Returns 2^-126 of a code whose magnitude is in bits 22 to 24 and whose sign is in bit 31."""
    return (shifted & _FP4_BITS).to(tl.float32, bitcast=True)


@triton.jit
def _from_fp8(codes: tl.tensor, E5M2: tl.constexpr) -> tl.tensor:
    """FP8 tensors are passed as bytes where the GPU has no such type."""
    return encoding.from_fp8(codes, E5M2) if codes.dtype == tl.uint8 else codes.to(tl.float32)


@triton.jit
def decode(
    data: tl.tensor, scales: tl.tensor, ELEMENT: tl.constexpr, TENSOR_SCALE: tl.constexpr
) -> tl.tensor:
    """Returns FP32. NVFP4 comes out times 2^-8, and without its tensor scale."""
    if ELEMENT == "e2m1":
        codes = data.to(tl.int8, bitcast=True).to(tl.int32)
        values = tl.interleave(_from_fp4(codes << 28 >> 6), _from_fp4(codes << 18))
    else:
        values = _from_fp8(data, ELEMENT == "e5m2")
    if TENSOR_SCALE:
        factor = encoding.from_fp8(scales, False) * 2.0**118
    else:
        factor = encoding.decoding_factor(scales)
        if ELEMENT == "e2m1":
            values *= 2.0**126  # Folded into the factor, this would overflow for scales above 2.
    LINES: tl.constexpr = values.shape[0]
    DEPTH: tl.constexpr = values.shape[1]
    BLOCKS: tl.constexpr = scales.shape[1]
    blocks = values.reshape(LINES, BLOCKS, DEPTH // BLOCKS) * factor[:, :, None]
    return blocks.reshape(LINES, DEPTH)
