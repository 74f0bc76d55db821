"""Quantization calls for `dualpath info` and `dualpath compare`."""

import math
from typing import Any

import torch
from torch import Tensor

from dualpath.formats import MXFP4, MXFP8, NVFP4, BlockFP8, Format, QuantizedTensor, encoding_of
from dualpath.ops.checks import FLOATS
from dualpath.specs.activations import GATED_KINDS, PLAIN_KINDS
from dualpath.specs.buffers import Buffer, buffers
from dualpath.verify.draw import Draw

_DIRECTIONS = [(True, False), (False, True), (True, True), (True, True)]
_BOTH, _SQUARES = MXFP8(columnwise=True, swizzle=True), BlockFP8((128, 128), columnwise=True)
_RECIPE = NVFP4(columnwise=True, hadamard=True, stochastic=True)


def _variant(
    fmt: Format | None, dtype: torch.dtype = torch.bfloat16, **options: Any
) -> dict[str, Any]:
    whole = {"skipped": 0, "extra_rows": 0, "extra_columns": 0, "interleave": None}
    return whole | {"fmt": fmt, "dtype": dtype, "grouped": False} | options


_RAGGED: dict[str, Any] = {"skipped": 1, "extra_rows": 37, "extra_columns": 8}
_OF_ACTIVATIONS = (
    _variant(_BOTH, dbias=True, extra_rows=37),
    _variant(None, torch.float16, interleave=1),
    _variant(_SQUARES),
    _variant(MXFP8(torch.float8_e5m2), torch.float32),
    _variant(BlockFP8(columnwise=True), torch.float32),
    _variant(MXFP8(columnwise=True), **_RAGGED),
    _variant(_RECIPE, dbias=True),
    _variant(NVFP4(columnwise=True, block_2d=True), torch.float16, **_RAGGED),
)
_OF_QUANTIZERS = (
    _variant(_BOTH, extra_rows=37, columnwise=False),
    _variant(_RECIPE, grouped=True, columnwise=True),
    _variant(BlockFP8(columnwise=True), torch.float16, grouped=True),
    _variant(NVFP4(columnwise=True, swizzle=True, block_2d=True), torch.float32),
    _variant(_SQUARES, **_RAGGED),
    _variant(NVFP4(columnwise=True), **_RAGGED),
    _variant(MXFP4(columnwise=True, swizzle=True), grouped=True),
)


def variants(name: str) -> tuple[dict[str, Any], ...]:
    if name == "amax":
        return tuple(x for x in _OF_QUANTIZERS if isinstance(x["fmt"], NVFP4))
    return _OF_ACTIVATIONS if "activation" in name else _OF_QUANTIZERS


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


def sample(name: str, draw: Draw) -> dict[str, Any]:
    rng, device, sizes = draw.rng, draw.device, None
    rows, columns = _extent(draw, "rows"), _extent(draw, "columns")
    formats: list[Format | None] = [_fp8(draw)] * 3
    formats.append(MXFP4(*draw.option("directions", _DIRECTIONS), draw.flag("swizzle")))
    formats += [None, _nvfp4(draw)] if "activation" in name else [_nvfp4(draw)] * 2
    fmt = draw.option("fmt", [_nvfp4(draw)] if name == "amax" else formats)
    dtype = torch.bfloat16 if getattr(fmt, "hadamard", False) else draw.option("dtype", FLOATS)
    if name in ("quantize", "amax", "dequantize") and draw.flag("grouped", 3):
        ends = sorted(rng.choices(range(rows + 1), k=rng.randint(2, 3 if draw.small else 24)))
        sizes = torch.tensor([0, *ends], device=device).diff()
    if name == "dequantize":
        assert fmt is not None
        directions = [False] * fmt.rowwise + [True] * fmt.columnwise
        qt = random_bytes(fmt, rows, columns, draw.generator, device, sizes)
        return {"qt": qt, "dtype": dtype, "columnwise": draw.option("columnwise", directions)}

    def matrix(width: int) -> Tensor:
        skipped = draw.option("skipped", [0, 0, 0, 8, 1])
        values = draw.normal(rows, width + skipped) * 2.0 ** draw.integers(-6, 4, rows, 1)
        if rng.random() < 0.3:
            for special in (math.nan, math.inf, -0.0, 1e-39):
                values[rng.randrange(rows), rng.randrange(width + skipped)] = special
        return values.to(device, dtype)[:, skipped:]

    given: dict[str, Any] = {"x": matrix(2 * columns if "gated" in name else columns), "fmt": fmt}
    if "activation" in name:
        given["kind"] = draw.option("kind", list(GATED_KINDS) if "gated" in name else PLAIN_KINDS)
    if "gated" in name:
        given["interleave"] = draw.option("interleave", [None, None, 1, math.gcd(columns, 32)])
    if "backward" in name:
        given["dy"] = matrix(columns)
    if name == "activation_backward":
        given["dbias"] = draw.flag("dbias")
    if sizes is not None:
        given["group_sizes"] = sizes
    if isinstance(fmt, NVFP4):
        if name != "amax" and draw.flag("amax", 3):
            shape = (2,) if sizes is None else (2, len(sizes))
            given["amax"] = (64 * draw.uniform(*shape)).to(device)
        if name != "amax" and fmt.stochastic:
            given["rng_state"] = draw.integers(0, 1 << 62, 2).to(device)
    elif name != "fake_quantize" and fmt is not None:
        given["with_amax"] = draw.flag("with_amax", 3)
    return given


def _extent(draw: Draw, axis: str) -> int:
    """What is left over after whole tiles picks a kernel, so it is an option."""
    extra = draw.option(f"extra_{axis}", [0, 0, 1, 6, 8, 32, 80])
    return extra + 128 * draw.rng.randint(0 if extra else 1, 1 if draw.small else 16)


def _fp8(draw: Draw) -> Format:
    dtype = draw.option("fp8", [torch.float8_e4m3fn, torch.float8_e5m2])
    rowwise, columnwise = draw.option("directions", _DIRECTIONS)
    if draw.flag("BlockFP8", 3):
        return BlockFP8((draw.option("block", [1, 128]), 128), rowwise, columnwise, dtype)
    return MXFP8(dtype, rowwise, columnwise, draw.flag("swizzle"))


def _nvfp4(draw: Draw) -> NVFP4:
    rowwise, columnwise = draw.option("directions", _DIRECTIONS)
    flags = ("swizzle", "block_2d", "hadamard", "stochastic")
    swizzle, block_2d, hadamard, stochastic = map(draw.flag, flags)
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
