"""Elements and block scales, to and from FP32, for each type that an `Encoding` can name."""

import itertools
import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from dualpath.specs.encoding import Encoding

_NAN_BYTE = 0x7F
_E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def encode_elements(scaled: Tensor, encoding: Encoding, noise: Tensor | None = None) -> Tensor:
    """The bytes of each line. `noise` holds a random byte for each element that rounds by it."""
    _, largest, dtype = encoding.element_type
    if encoding.element != "e2m1":
        elements = scaled.clamp(-largest, largest).to(dtype).view(torch.uint8)
        return elements.masked_fill(scaled.isnan(), _NAN_BYTE)
    codes = _e2m1_codes(scaled.masked_fill(scaled.isnan(), largest), noise)
    codes = pad(codes, (0, codes.shape[1] % 2))
    return codes[:, ::2] | codes[:, 1::2] << 4


def _e2m1_codes(scaled: Tensor, noise: Tensor | None) -> Tensor:
    magnitude, codes = scaled.abs(), scaled.signbit().to(torch.uint8) << 3
    for code, (low, high) in enumerate(itertools.pairwise(_E2M1_VALUES)):
        if noise is not None:
            codes += magnitude >= high - noise * ((high - low) / 256)
        else:
            middle = (low + high) / 2
            codes += magnitude >= middle if code % 2 else magnitude > middle
    return codes


def decode_elements(data: Tensor, encoding: Encoding, depth: int) -> Tensor:
    """The first `depth` elements of each line of bytes."""
    if encoding.element != "e2m1":
        return data.view(encoding.element_type.dtype).float()
    codes = torch.stack([data & 15, data >> 4], 2).flatten(1)[:, :depth].int()
    # As FP32, these bits are the value over 2^126.
    return ((codes & 7) << 22 | (codes & 8) << 28).view(torch.float32) * 2.0**126


def decode_scales(scales: Tensor, encoding: Encoding) -> Tensor:
    if encoding.scale == "e8m0":
        return power_of_two(scales).masked_fill(scales == 255, math.nan)
    return scales.view(torch.float8_e4m3fn).float() if encoding.scale == "e4m3" else scales


def power_of_two(biased_exponent: Tensor) -> Tensor:
    """2^(e - 127), built from its bits because pow is not exact on every device."""
    return (biased_exponent.int() << 23).clamp(min=1 << 22).view(torch.float32)
