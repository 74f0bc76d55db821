"""Quantization calls for `dualpath info` and `dualpath compare`."""

import math
import random
from typing import Any

import torch
from torch import Tensor

from dualpath.formats import MXFP8, NVFP4, BlockFP8, Format, QuantizedTensor, encoding_of
from dualpath.ops.quantize.validate import DTYPES
from dualpath.specs.activations import GATED_KINDS, PLAIN_KINDS
from dualpath.specs.buffers import Buffer, buffers


def typical(name: str, device: torch.device) -> dict[str, Any]:
    if name == "dequantize":
        return {"qt": random_bytes(MXFP8(), 32, 256, torch.Generator(), device)}
    x = torch.ones(32, 256, dtype=torch.bfloat16, device=device)
    given: dict[str, Any] = {"x": x, "fmt": NVFP4() if name == "amax" else MXFP8()}
    if "activation" in name:
        given["kind"] = "swiglu" if "gated" in name else "gelu"
    if "backward" in name:
        given["dy"] = x[:, :128] if "gated" in name else x
    return given


def sample(name: str, rng: random.Random, device: torch.device) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    scale = 1 if device.type == "cpu" else 8  # On a CPU, Triton's interpreter has to keep up.
    rows, columns = (rng.choice([1, 8, 32, 128]) * rng.randint(1, 2 * scale) for _ in range(2))
    dtype, fmt, sizes = rng.choice(DTYPES), _format(rng), None
    if name == "amax" or ("activation" not in name and rng.random() < 0.4):
        fmt = _nvfp4(rng)
        dtype = torch.bfloat16 if fmt.hadamard else dtype
    if name in ("quantize", "amax", "dequantize") and rng.random() < 0.4:
        ends = sorted(rng.choices(range(rows + 1), k=rng.randint(1, 3 * scale)))
        sizes = torch.tensor([0, *ends], device=device).diff()
    if name == "dequantize":
        qt = random_bytes(fmt, rows, columns, generator, device, sizes)
        return {
            "qt": qt,
            "dtype": dtype,
            "columnwise": rng.choice([False] * fmt.rowwise + [True] * fmt.columnwise),
        }

    def matrix(width: int) -> Tensor:
        skipped = rng.choice([0, 0, 0, 8, 1])
        values = torch.randn(rows, width + skipped, generator=generator)
        values *= 2.0 ** torch.randint(-6, 4, (rows, 1), generator=generator)
        if rng.random() < 0.3:
            for special in (math.nan, math.inf, -0.0, 1e-39):
                values[rng.randrange(rows), rng.randrange(width + skipped)] = special
        return values.to(device, dtype)[:, skipped:]

    given: dict[str, Any] = {"x": matrix(2 * columns if "gated" in name else columns), "fmt": fmt}
    if "activation" in name:
        given["kind"] = rng.choice(list(GATED_KINDS) if "gated" in name else PLAIN_KINDS)
        given["fmt"] = None if rng.random() < 0.25 else fmt
    if "gated" in name:
        given["interleave"] = rng.choice([None, None, 1, math.gcd(columns, 32)])
    if "backward" in name:
        given["dy"] = matrix(columns)
    if name == "activation_backward":
        given["dbias"] = rng.random() < 0.6
    if sizes is not None:
        given["group_sizes"] = sizes
    if isinstance(fmt, NVFP4):
        if name != "amax" and rng.random() < 0.3:
            shape = (2,) if sizes is None else (2, len(sizes))
            given["amax"] = (64 * torch.rand(shape, generator=generator)).to(device)
        if name != "amax" and fmt.stochastic:
            given["rng_state"] = torch.randint(1 << 62, (2,), generator=generator).to(device)
    elif name != "fake_quantize" and given["fmt"] is not None:
        given["with_amax"] = rng.random() < 0.3
    return given


def _format(rng: random.Random) -> Format:
    dtype = rng.choice([torch.float8_e4m3fn, torch.float8_e5m2])
    rowwise, columnwise = rng.choice([(True, False), (False, True), (True, True), (True, True)])
    if rng.random() < 0.65:
        return MXFP8(dtype, rowwise, columnwise, swizzle=rng.random() < 0.5)
    return BlockFP8((rng.choice([1, 128]), 128), rowwise, columnwise, dtype)


def _nvfp4(rng: random.Random) -> NVFP4:
    rowwise, columnwise = rng.choice([(True, False), (False, True), (True, True), (True, True)])
    swizzle, block_2d, hadamard, stochastic = (rng.random() < 0.4 for _ in range(4))
    return NVFP4(rowwise, columnwise, swizzle, block_2d, hadamard and columnwise, stochastic)


def random_buffer(buffer: Buffer, generator: torch.Generator) -> Tensor:
    if buffer.dtype == torch.float32:
        return torch.rand(buffer.shape, generator=generator)
    return torch.randint(256, buffer.shape, generator=generator, dtype=torch.uint8).view(
        buffer.dtype
    )


def random_bytes(
    fmt: Format,
    rows: int,
    columns: int,
    generator: torch.Generator,
    device: torch.device,
    sizes: Tensor | None = None,
) -> QuantizedTensor:
    tensors: list[Tensor | None] = []
    groups = None if sizes is None else len(sizes)
    for wanted, columnwise in ((fmt.rowwise, False), (fmt.columnwise, True)):
        for buffer in buffers(encoding_of(fmt), rows, columns, columnwise, groups):
            tensor = random_buffer(buffer, generator)
            tensors.append(tensor.to(device) if wanted else None)
    tensors.append(None)
    for wanted in (fmt.rowwise, fmt.columnwise):
        amax = torch.rand(() if sizes is None else sizes.shape, generator=generator)
        tensors.append(amax.to(device) if wanted and isinstance(fmt, NVFP4) else None)
    tensors.append(sizes)
    return QuantizedTensor(fmt, torch.Size((rows, columns)), *tensors)
