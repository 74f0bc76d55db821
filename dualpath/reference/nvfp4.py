"""NVFP4's arithmetic, on FP32 rows."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from dualpath.reference import philox
from dualpath.reference.numbers import encode_elements
from dualpath.specs import nvfp4 as spec
from dualpath.specs.activations import FLOAT32_MAX
from dualpath.specs.buffers import round_up
from dualpath.specs.encoding import Encoding


def hadamard(lines: Tensor, inverse: bool = False) -> Tensor:
    """Transforms each whole run of 16, in the kernels' order of sums. A shorter run is kept."""
    count, whole = lines.shape[0], lines.shape[1] // 16
    negated = (spec.HADAMARD_SIGNS >> torch.arange(16, device=lines.device)) & 1
    factors = 0.25 - 0.5 * negated.float()
    runs = lines[:, : 16 * whole].reshape(count, whole, 16)
    runs = runs if inverse else runs * factors
    for distance in (1, 2, 4, 8):
        a, b = runs.reshape(count, whole, 8 // distance, 2, distance).unbind(3)
        runs = torch.stack([a + b, a - b], 3).flatten(2)
    runs = runs * factors if inverse else runs
    return torch.cat([runs.flatten(1), lines[:, 16 * whole :]], 1)


def random_bytes(state: Tensor, group: int, columnwise: bool, lines: int, blocks: int) -> Tensor:
    """Returns values from 0 to 255, with shape (lines, blocks, 16)."""
    line, block = (torch.arange(count, device=state.device) for count in (lines, blocks))
    words = philox.words(state[0], state[1] + group, line[:, None], 2 * block + columnwise)
    shifts = torch.arange(0, 32, 8, device=state.device)
    return (torch.stack(words, 2)[..., None] >> shifts & 0xFF).flatten(2)


def encode(
    values: Tensor, encoding: Encoding, amax: Tensor, noise: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the elements' bytes, and one scale byte for each block of each line."""
    (lines, depth), height = values.shape, 16 if encoding.square else 1
    blocks, tall = round_up(depth, 16) // 16, round_up(lines, height)
    padded = pad(values, (0, 16 * blocks - depth, 0, tall - lines))
    magnitudes = padded.abs().nan_to_num(0.0, math.inf)
    maxima = magnitudes.reshape(tall // height, height, blocks, 16).amax((1, 3))
    # With a Python number as the dividend, torch would multiply by a reciprocal.
    gain = (torch.full_like(amax, spec.LARGEST_PRODUCT) / amax).clamp(max=FLOAT32_MAX)
    gain = gain.where((amax > 0) & (amax < math.inf), 1.0)
    scales = (maxima * (gain * (1 / 6))).clamp(max=448).to(torch.float8_e4m3fn)
    scales = scales.view(torch.uint8).repeat_interleave(height, 0)[:lines]
    factors = (1 / (scales.view(torch.float8_e4m3fn).float() * (1 / gain))).clamp(max=FLOAT32_MAX)
    scaled = padded[:lines].reshape(lines, blocks, 16) * factors[..., None]
    noise = None if noise is None else noise.flatten(1)
    return encode_elements(scaled.flatten(1), encoding, noise)[:, : (depth + 1) // 2], scales
