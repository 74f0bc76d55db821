"""Grouped GEMM inputs from random bytes, and an oracle that shares no code with the package."""

import dataclasses
import itertools
import math

import torch
from torch.nn.functional import pad

import dualpath
from dualpath import MXFP4, MXFP8, NVFP4, BlockFP8, QuantizedTensor
from dualpath.ops.grouped_gemm.api import quantized_weight_gradient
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
    block = {NVFP4: 16, MXFP4: 32, MXFP8: 32, BlockFP8: 128}[type(fmt)]
    blocks, extra = -(-depth // block), {}
    if isinstance(fmt, (NVFP4, MXFP4)):
        data = random_bytes(0, 256, rows, (depth + 1) // 2) if data is None else data
        codes = torch.stack([data % 16, data // 16], 2).flatten(1)[:, :depth]
        elements = torch.tensor(FP4_VALUES, device=DEVICE)[codes.long()]
    else:
        if data is None:
            data = (torch.randn(rows, depth, device=DEVICE) * 64).clamp(-448, 448).to(fmt.dtype)
        elements = data.view(fmt.dtype).float()
    if isinstance(fmt, NVFP4):
        scales = random_bytes(0x60, 0x7F, rows, blocks) if scales is None else scales
        extra["rowwise_amax"] = torch.tensor(21 / 64, device=DEVICE)
        factors = scales.view(torch.float8_e4m3fn).double() * (21 / 64 / 2688)
    if isinstance(fmt, (MXFP8, MXFP4)):
        data, least = data.view(torch.uint8), 115 if isinstance(fmt, MXFP8) else 120
        scales = random_bytes(least, least + 4, rows, blocks) if scales is None else scales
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
    bias: object = None

    @staticmethod
    def of(sizes, depth=96, features=136, weights="rows", dtype=torch.bfloat16, tail=3, a_fmt=None):
        """`weights` is a format, or the axis of (N, K) that is contiguous. The tail holds NaN.

        `a` is quantized beside BlockFP8 weights, unless `a_fmt` is "plain".
        """
        used, shape = sum(sizes), (len(sizes), features, depth)
        if isinstance(weights, BlockFP8) and a_fmt != "plain":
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
        if a_fmt == "plain":
            exact = exact.float().to(dtype)
        return Problem(a, b, list(sizes), exact_a, exact.double().mT, dtype)

    def with_bias(self, dtype=None):
        bias = torch.randn(self.exact_b.shape[::2], device=DEVICE).to(dtype or self.dtype)
        return dataclasses.replace(self, bias=bias)

    def with_amax_runs(self, runs):
        """Gives each of `runs` equal parts of every NVFP4 matrix an amax of its own."""
        groups, _, features = self.exact_b.shape
        ratios = torch.rand(groups, runs, device=DEVICE) * 4
        b = dataclasses.replace(self.b, rowwise_amax=self.b.rowwise_amax * ratios)
        exact = self.exact_b * ratios.repeat_interleave(features // runs, 1)[:, None]
        return dataclasses.replace(self, b=b, exact_b=exact)

    @property
    def offsets(self):
        return ints(list(itertools.accumulate(self.sizes)))

    @property
    def spans(self):
        return list(itertools.starmap(slice, itertools.pairwise([0, *self.offsets.tolist()])))

    def run(self, offsets=None, **options):
        offsets = self.offsets if offsets is None else offsets
        options |= {"out_dtype": self.dtype, "bias": self.bias}
        return dualpath.grouped_gemm(self.a, self.b, offsets, **options)

    def oracle(self):
        out = self.exact_a.new_zeros(len(self.exact_a), self.exact_b.shape[2])
        for group, rows in enumerate(self.spans):
            out[rows] = self.exact_a[rows] @ self.exact_b[group]
            out[rows] += 0 if self.bias is None else self.bias[group].detach()
        return out

    def verify(self, out):
        assert (out.dtype, out.is_contiguous()) == (self.dtype, True)
        assert not out[sum(self.sizes) :].any()
        assert_rounded(out, self.oracle(), short_sums=has_short_sums(self.a))

    def check(self):
        self.verify(self.run())


@dataclasses.dataclass
class Step:
    """The three GEMMs of a training step, on what `quantize` gives. `dequantize` is the oracle."""

    x: QuantizedTensor
    dy: QuantizedTensor
    weights: QuantizedTensor
    sizes: list
    dtype: torch.dtype

    @staticmethod
    def of(fmt, sizes, depth=160, features=144, dtype=torch.bfloat16, layout="grouped", tail=3):
        """`layout` is "grouped", "stacked" for weights without groups, or "dense" for no groups."""
        fmt, groups = dataclasses.replace(fmt, columnwise=True), len(sizes)
        rows_fmt = BlockFP8(columnwise=True) if isinstance(fmt, BlockFP8) else fmt
        weights_fmt = dataclasses.replace(fmt, hadamard=False) if isinstance(fmt, NVFP4) else fmt

        def spread(rows, columns):
            """Neighbouring rows and columns differ in size, so that their scales do too."""
            x = torch.randn(rows, columns, device=DEVICE)
            return (x * (x[:, :1].abs() + 0.2) * (x[:1].abs() + 0.2)).bfloat16()

        def activations(columns):
            x = spread(sum(sizes) + tail * (layout != "dense"), columns)
            x[sum(sizes) :] = math.nan
            own = None if layout == "dense" else ints(sizes)
            return dualpath.quantize(x, rows_fmt, group_sizes=own)

        with dualpath.force("reference"):
            weights = spread(groups * features, depth) / 8
            weights = weights.view(groups, features, depth) if layout == "stacked" else weights
            equal = ints([features] * groups) if layout == "grouped" else None
            weights = dualpath.quantize(weights, weights_fmt, group_sizes=equal)
            return Step(activations(depth), activations(features), weights, list(sizes), dtype)

    def problem(self, columnwise):
        a = self.dy if columnwise else self.x
        weights = _exact(self.weights, columnwise).view(len(self.sizes), -1, self.x.shape[1])
        weights = weights if columnwise else weights.mT
        return Problem(a, self.weights, self.sizes, _exact(a, False), weights, self.dtype)

    def check_forward(self):
        self.problem(False).with_bias().check()

    def check_input_gradient(self):
        problem = self.problem(True)
        problem.verify(problem.run(columnwise=True))

    def check_weight_gradient(self):
        out = quantized_weight_gradient(self.dy, self.x, out_dtype=self.dtype)
        dy, x, spans = _exact(self.dy, True), _exact(self.x, True), self.problem(False).spans
        assert (out.dtype, out.is_contiguous()) == (self.dtype, True)
        exact = torch.stack([dy[rows].T @ x[rows] for rows in spans])
        assert_rounded(out, exact, short_sums=has_short_sums(self.x))
        assert not any(out[group].any() for group, size in enumerate(self.sizes) if not size)


def _exact(qt, columnwise):
    with dualpath.force("reference"):
        return dualpath.dequantize(qt, torch.float32, columnwise=columnwise).double()


def check_gradients(problem, offsets=None):
    """The output's gradient is NaN in the tail, as `a` is."""
    used, plain = sum(problem.sizes), isinstance(problem.b, torch.Tensor)
    leaves = [x.requires_grad_() for x in (problem.a, problem.b)[: 1 + plain]]
    out = problem.run(offsets)
    dout = torch.randn_like(out)
    dout[used:] = math.nan
    gradients = torch.autograd.grad(out, leaves, dout)
    matrices = problem.exact_b.to(problem.dtype).double()
    da, db = torch.zeros_like(problem.exact_a), torch.zeros_like(matrices)
    for group, rows in enumerate(problem.spans):
        da[rows] = dout[rows].double() @ matrices[group].T
        db[group] = problem.exact_a[rows].T @ dout[rows].double()
    for gradient, exact in zip(gradients, (da, db), strict=False):
        assert_rounded(gradient, exact)
        assert not gradient[exact == 0].any()
    return gradients


def check_every_code(fmt, dtype, scale_bytes):
    """Each row of weights holds one code, so that a NaN or an infinity stays in its column."""
    fp4 = isinstance(fmt, (NVFP4, MXFP4))
    codes = torch.arange(16) * 17 if fp4 else torch.arange(256)
    pairs = torch.cartesian_prod(codes, torch.tensor([*scale_bytes, 255])).to(DEVICE, torch.uint8)
    data, scales = (
        pairs[:, :1].repeat(1, 16 if fp4 else 32),
        pairs[:, 1:].repeat(1, 2 if isinstance(fmt, NVFP4) else 1),
    )
    b, exact = encoded(fmt, (1, len(pairs), 32), data, scales)
    expected = exact[0, :, 0].to(dtype).double()
    a = torch.full((1, 32), 1 / 32, dtype=dtype, device=DEVICE)
    result = dualpath.grouped_gemm(a, b, ints([1]))[0].double()
    # Tensor cores may flush a subnormal.
    torch.testing.assert_close(result, expected, rtol=0, atol=2.0**-120, equal_nan=True)


def has_short_sums(a):
    return isinstance(a, QuantizedTensor) and isinstance(a.format, BlockFP8)


def assert_rounded(result, exact, short_sums=False):
    """Half a step, plus a share of the results' typical size for the order of summation.

    FP8 tensor cores add with about 14 bits, and 16-bit ones with 24.
    """
    typical = exact.square().mean().sqrt().item() if exact.numel() else 0
    slack = typical * (2**-8 if short_sums else 2**-15)
    half_step = torch.finfo(result.dtype).eps / 2
    torch.testing.assert_close(result.double(), exact, rtol=half_step, atol=slack)
