"""Grouped GEMM inputs from random bytes, and an oracle that shares no code with the package."""

import dataclasses
import itertools
import math

import torch
from torch.nn.functional import pad

import dualpath
from dualpath import MXFP8, NVFP4, BlockFP8, QuantizedTensor
from tests.support import DEVICE, ints

E5M2 = torch.float8_e5m2
SQUARES = BlockFP8((128, 128))
FP4_VALUES = [sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def random_bytes(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.uint8, device=DEVICE)


def up(value, multiple):
    return -(-value // multiple) * multiple


def stored_scales(scales, swizzle):
    """Padded with FF, which is NaN in both formats: other libraries leave padding undefined."""
    rows, columns = scales.shape
    padded = pad(scales, (0, up(columns, 4) - columns, 0, up(rows, 128) - rows), value=255)
    if not swizzle:
        return padded
    tiles = padded.view(len(padded) // 128, 4, 32, -1, 4).permute(0, 3, 2, 1, 4)
    return tiles.reshape(padded.shape)


def encoded(fmt, shape, data=None, scales=None):
    """(a QuantizedTensor, its exact values). Bytes that aren't given are random and finite."""
    rows, depth = math.prod(shape[:-1]), shape[-1]
    block = {NVFP4: 16, MXFP8: 32, BlockFP8: 128}[type(fmt)]
    blocks, extra = -(-depth // block), {}
    if isinstance(fmt, NVFP4):
        data = random_bytes(0, 256, rows, (depth + 1) // 2) if data is None else data
        scales = random_bytes(0x60, 0x7F, rows, blocks) if scales is None else scales
        codes = torch.stack([data % 16, data // 16], 2).flatten(1)[:, :depth]
        elements = torch.tensor(FP4_VALUES, device=DEVICE)[codes.long()]
        extra["rowwise_amax"] = torch.tensor(21 / 64, device=DEVICE)
        factors = scales.view(torch.float8_e4m3fn).double() * (21 / 64 / 2688)
    else:
        if data is None:
            data = (torch.randn(rows, depth, device=DEVICE) * 64).clamp(-448, 448).to(fmt.dtype)
        elements = data.view(fmt.dtype).float()
    if isinstance(fmt, MXFP8):
        data = data.view(torch.uint8)
        scales = random_bytes(115, 119, rows, blocks) if scales is None else scales
        factors = torch.tensor(
            [2.0 ** (e - 127) for e in range(255)] + [math.nan], dtype=torch.float64
        )
        factors = factors.to(DEVICE)[scales.long()]
    if isinstance(fmt, BlockFP8):
        height = fmt.block[0]
        scales = (torch.rand(-(-rows // height), blocks, device=DEVICE) + 0.25) / 128
        factors = scales.repeat_interleave(height, 0)[:rows].double()
        stored = scales.T.contiguous().T if height == 1 else pad(scales, (0, -blocks % 4))
    else:
        stored = stored_scales(scales, fmt.swizzle)
    values = elements * factors.repeat_interleave(block, 1)[:, :depth]
    return QuantizedTensor(fmt, torch.Size(shape), data, stored, **extra), values.view(shape)


@dataclasses.dataclass
class Problem:
    a: object
    b: object
    sizes: list
    exact_a: torch.Tensor
    exact_b: torch.Tensor  # (G, K, N)
    dtype: torch.dtype

    @staticmethod
    def of(sizes, depth=96, features=136, weights="rows", dtype=torch.bfloat16, tail=3, a_fmt=None):
        """`weights` is a format, or the axis of (N, K) that is contiguous. The tail holds NaN."""
        used, shape = sum(sizes), (len(sizes), features, depth)
        if isinstance(weights, BlockFP8):
            a, exact_a = encoded(a_fmt or BlockFP8(), (used + tail, depth))
            a.rowwise_data.view(torch.uint8)[used:] = 0x7F
            a.rowwise_scales[used:] = math.nan
        else:
            a = torch.randn(used + tail, depth, device=DEVICE).to(dtype)
            a[used:] = math.nan
            exact_a = a.double()
        if isinstance(weights, str):
            exact = (torch.randn(shape, device=DEVICE) / 8).to(dtype)
            b = exact.mT if weights == "rows" else exact.mT.contiguous()
        else:
            b, exact = encoded(weights, shape)
        return Problem(a, b, list(sizes), exact_a, exact.double().mT, dtype)

    @property
    def offsets(self):
        return ints(list(itertools.accumulate(self.sizes)))

    @property
    def spans(self):
        return list(itertools.starmap(slice, itertools.pairwise([0, *self.offsets.tolist()])))

    def run(self, offsets=None):
        offsets = self.offsets if offsets is None else offsets
        return dualpath.grouped_gemm(self.a, self.b, offsets, out_dtype=self.dtype)

    def oracle(self):
        out = self.exact_a.new_zeros(len(self.exact_a), self.exact_b.shape[2])
        for rows, matrix in zip(self.spans, self.exact_b, strict=True):
            out[rows] = self.exact_a[rows] @ matrix
        return out

    def verify(self, out):
        assert (out.dtype, out.is_contiguous()) == (self.dtype, True)
        assert not out[sum(self.sizes) :].any()
        assert_rounded(out, self.oracle(), short_sums=isinstance(self.a, QuantizedTensor))

    def check(self):
        self.verify(self.run())


def assert_rounded(result, exact, short_sums=False):
    """Half a step, plus a share of the results' typical size for the order of summation.

    FP8 tensor cores add with about 14 bits, and 16-bit ones with 24.
    """
    typical = exact.square().mean().sqrt().item() if exact.numel() else 0
    slack = typical * (2**-8 if short_sums else 2**-15)
    half_step = torch.finfo(result.dtype).eps / 2
    torch.testing.assert_close(result.double(), exact, rtol=half_step, atol=slack)
