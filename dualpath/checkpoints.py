"""Reads quantized weights from the tensors of a published checkpoint.

A weight's tensors tell its format by their names, dtypes and shapes, so no config is read. Every
layout here has dualpath's own order of elements. Only the scales are laid out again.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dualpath.formats import (
    FP8_DTYPES,
    MXFP4,
    MXFP8,
    NVFP4,
    BlockFP8,
    Format,
    Names,
    QuantizedTensor,
    TensorFile,
    encoding_of,
)
from dualpath.ops.checks import FLOATS, check_shape, check_tensor
from dualpath.specs.buffers import buffers, ceil_div, laid_out
from dualpath.specs.nvfp4 import LARGEST_PRODUCT

_FP4_DTYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_E8M0_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
_SCALE_DTYPES = (*_E8M0_DTYPES, *FLOATS, torch.float8_e4m3fn)
_SQUARE = 128


class _Suffixes(NamedTuple):
    """What follows a weight's name in the names of its tensors."""

    data: str
    scales: tuple[str, ...]  # Any one of them.
    tensor_scale: str | None = None  # Only NVFP4 has it.
    divides: bool = False  # Elements are divided by the tensor scale.
    blocked: bool = False  # The data has one more axis, for the 16 bytes of a block.


_LAYOUTS = (
    _Suffixes("_blocks", ("_scales",), blocked=True),  # gpt-oss
    _Suffixes(".weight_packed", (".weight_scale",), ".weight_global_scale", divides=True),
    _Suffixes(".weight", (".weight_scale_inv", ".weight_scale", ".scale"), ".weight_scale_2"),
)
# Each of these changes what the elements mean.
_REFUSED = (".weight_zero_point", ".weight_g_idx")


class _Checkpoint(NamedTuple):
    names: Collection[str]
    load: Callable[[str], Any]

    def tensor(self, name: str, dtypes: tuple[torch.dtype, ...], why: str) -> Tensor:
        if name not in self.names:
            raise KeyError(f"the checkpoint has no {name}, which {why} needs")
        tensor = self.load(name)
        check_tensor(name, tensor, dtypes, None, "")
        return tensor.detach()


class _Weight(NamedTuple):
    """One matrix, or a stack of them. The scales have no padding."""

    name: str
    format: Format
    shape: tuple[int, ...]
    data: Tensor  # It is uint8, with one axis for each of `shape`'s.
    scales: Tensor
    amax: Tensor | None = None

    def is_like(self, other: "_Weight") -> bool:
        same_layout = self.format == other.format and self.shape == other.shape
        return same_layout and self.data.device == other.data.device

    def __str__(self) -> str:
        return f"{self.name} is {self.format} of shape {self.shape} on {self.data.device}"


def read(tensors: Mapping[str, Tensor] | TensorFile, name: Names) -> QuantizedTensor:
    checkpoint = _opened(tensors)
    if isinstance(name, str):
        weight = _weight(checkpoint, name)
        return _assembled([weight], weight.shape, weight.amax)
    experts = _experts(name)
    weights = [_weight(checkpoint, part) for expert in experts for part in expert]
    first, parts = weights[0], len(experts[0])
    for weight in weights:
        if len(weight.shape) != 2:
            raise ValueError(f"{weight}; that is a stack already, so pass its name alone")
        if not weight.is_like(first):
            raise ValueError(f"{weight}, but {first}; stacked weights must be alike")
    amaxes = [weight.amax for weight in weights if weight.amax is not None]
    amax = torch.stack(amaxes).view(len(experts), parts).squeeze(1) if amaxes else None
    return _assembled(weights, (len(experts), parts * first.shape[0], first.shape[1]), amax)


def _opened(tensors: Any) -> _Checkpoint:
    if isinstance(tensors, Mapping):
        return _Checkpoint(tensors, lambda name: tensors[name])
    if not hasattr(tensors, "get_tensor"):
        raise TypeError(
            f"tensors is a {type(tensors).__name__}; it must be a mapping from names to tensors, "
            "or a file opened with safetensors.safe_open"
        )
    return _Checkpoint(set(tensors.keys()), tensors.get_tensor)


def _experts(names: Any) -> list[Sequence[str]]:
    """The names of each expert's parts."""
    listed = names if isinstance(names, Sequence) else ()
    experts = [[each] if isinstance(each, str) else each for each in listed]
    if not experts or not all(
        isinstance(parts, Sequence) and parts and all(isinstance(part, str) for part in parts)
        for parts in experts
    ):
        raise TypeError(
            f"name is {names!r}; it must be a string, a list of them, or a list of (gate, up) pairs"
        )
    for parts in experts:
        if len(parts) != len(experts[0]):
            raise ValueError(f"name has both {experts[0]} and {parts}; their lengths must be equal")
    return experts


def _weight(checkpoint: _Checkpoint, name: str) -> _Weight:
    for layout in _LAYOUTS:
        # People also give the name of the data itself.
        stem = name.removesuffix(layout.data)
        stem = stem.removesuffix(".weight") if layout.divides else stem
        if stem + layout.data in checkpoint.names:
            return _read_layout(checkpoint, stem, layout)
    tried = " or ".join(name.removesuffix(".weight") + layout.data for layout in _LAYOUTS)
    raise KeyError(f"the checkpoint has no {tried}")


def _read_layout(checkpoint: _Checkpoint, name: str, layout: _Suffixes) -> _Weight:
    for suffix in _REFUSED:
        if name + suffix in checkpoint.names:
            raise ValueError(f"the checkpoint has {name + suffix}, which no format here has")
    data_name = name + layout.data
    dtypes = _FP4_DTYPES if layout.blocked else (*_FP4_DTYPES, *FP8_DTYPES)
    data = checkpoint.tensor(data_name, dtypes, name)
    if data.ndim - layout.blocked not in (2, 3) or (layout.blocked and data.shape[-1] != 16):
        needed = "(N, K / 32, 16)" if layout.blocked else "a matrix"
        raise ValueError(
            f"{data_name} has shape {tuple(data.shape)}; it must be {needed}, or a stack of those"
        )
    candidates = [name + suffix for suffix in layout.scales]
    found = [each for each in candidates if each in checkpoint.names]
    if len(found) > 1:
        raise ValueError(f"the checkpoint has both {found[0]} and {found[1]}; only one can apply")
    scales_name = found[0] if found else " or ".join(candidates)
    scales = checkpoint.tensor(scales_name, _SCALE_DTYPES, data_name).to(data.device)
    if data.dtype in FP8_DTYPES:
        return _fp8(name, data, scales_name, scales)

    data = data.view(torch.uint8).flatten(-1 - layout.blocked)
    shape, amax = (*data.shape[:-1], 2 * data.shape[-1]), None
    fmt: Format = MXFP4()
    if layout.tensor_scale is not None and (
        scales.dtype == torch.float8_e4m3fn or name + layout.tensor_scale in checkpoint.names
    ):
        fmt, amax = NVFP4(), _amax(checkpoint, name + layout.tensor_scale, layout.divides, data)
    scale_dtypes = _E8M0_DTYPES if amax is None else (torch.float8_e4m3fn, torch.uint8)
    check_tensor(scales_name, scales, scale_dtypes, None, "")
    block = encoding_of(fmt).block
    why = f"one scale for each {block} elements of {data_name}"
    check_shape(scales_name, scales, _grid(shape, 1, block), why)
    return _Weight(name, fmt, shape, data, scales.view(torch.uint8), amax)


def _amax(checkpoint: _Checkpoint, name: str, divides: bool, data: Tensor) -> Tensor:
    scale = checkpoint.tensor(name, FLOATS, "NVFP4").to(data.device, torch.float32)
    shape = () if scale.numel() == 1 else tuple(data.shape[:-2])
    check_shape(name, scale.squeeze(), shape, "one value, or one for each stacked matrix")
    largest = scale.new_full(shape, LARGEST_PRODUCT)
    return largest / scale.squeeze() if divides else largest * scale.squeeze()


def _fp8(name: str, data: Tensor, scales_name: str, scales: Tensor) -> _Weight:
    check_tensor(scales_name, scales, (*FLOATS, *_E8M0_DTYPES), None, "")
    shape, is_e8m0 = tuple(data.shape), scales.dtype in _E8M0_DTYPES
    blocks = [(_SQUARE, _SQUARE), (1, _SQUARE), *[(1, 32)] * is_e8m0]
    fitting = [block for block in blocks if scales.shape == _grid(shape, *block)]
    if not fitting:
        needed = " or ".join(f"{_grid(shape, *x)} for blocks of {x[0]} x {x[1]}" for x in blocks)
        raise ValueError(f"{scales_name} has shape {tuple(scales.shape)}; it must be {needed}")
    fmt: Format
    if fitting[0] == (1, 32):
        fmt, scales = MXFP8(data.dtype), scales.view(torch.uint8)
    else:
        fmt = BlockFP8(fitting[0], dtype=data.dtype)
        scales = (scales.view(torch.float8_e8m0fnu) if is_e8m0 else scales).float()
    return _Weight(name, fmt, shape, data.view(torch.uint8), scales)


def _grid(shape: tuple[int, ...], height: int, length: int) -> tuple[int, ...]:
    return (*shape[:-2], ceil_div(shape[-2], height), ceil_div(shape[-1], length))


def _assembled(
    weights: list[_Weight], shape: tuple[int, ...], amax: Tensor | None
) -> QuantizedTensor:
    """Folds the weights into one tall matrix."""
    fmt, height = weights[0].format, weights[0].shape[-2]
    scales = [weight.scales for weight in weights]
    if isinstance(fmt, BlockFP8) and fmt.block[0] > 1 and len(shape) > 2 and height % _SQUARE:
        # A square would straddle two matrices, so each row takes its square's scale.
        fmt = BlockFP8((1, _SQUARE), dtype=fmt.dtype)
        scales = [each.repeat_interleave(_SQUARE, -2)[..., :height, :] for each in scales]
    data, unpadded = _folded([weight.data for weight in weights]), _folded(scales)
    data_buffer, scale_buffer = buffers(encoding_of(fmt), len(data), shape[-1], columnwise=False)
    return QuantizedTensor(
        fmt,
        torch.Size(shape),
        rowwise_data=data.contiguous().view(data_buffer.dtype),
        rowwise_scales=laid_out(unpadded, scale_buffer),
        rowwise_amax=amax,
    )


def _folded(tensors: list[Tensor]) -> Tensor:
    """A single tensor is not copied."""
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0].flatten(0, -2)
