"""The quantization formats and `QuantizedTensor`.

Saved files name these classes by module and name, so they can't move.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from dualpath.specs.buffers import buffers, group_views, laid_out, place_groups
from dualpath.specs.encoding import Encoding

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_FP8_NAMES = dict(zip(FP8_DTYPES, ("e4m3", "e5m2"), strict=True))
_SAVED_VERSION = 3


class _Saved:
    """Pickles a dataclass as its fields and a version, which `weights_only=True` accepts."""

    def __getstate__(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "_source"}
        return {"version": _SAVED_VERSION, **fields}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        _check_version(type(self), fields.pop("version"))
        type(self).__init__(self, **fields)


def _check_version(kind: type, version: int) -> None:
    if version > _SAVED_VERSION:
        raise ValueError(
            f"this {kind.__name__} was saved in format version {version}, and this dualpath reads "
            f"up to {_SAVED_VERSION}; upgrade dualpath"
        )


def _check_format(dtype: torch.dtype, **flags: bool) -> None:
    if dtype not in FP8_DTYPES:
        raise TypeError(f"dtype is {dtype}; it must be {FP8_DTYPES[0]} or {FP8_DTYPES[1]}")
    _check_flags(**flags)


def _check_flags(**flags: bool) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} is {flag!r}; it must be True or False")
    if not (flags["rowwise"] or flags["columnwise"]):
        raise ValueError("the format has no direction; set rowwise, columnwise or both")


@dataclass(frozen=True)
class MXFP8(_Saved):
    """FP8 elements with one power-of-two scale per 32, along rows, columns or both.

    With `swizzle`, scales are in the order that block-scaled GEMMs read.
    """

    dtype: torch.dtype = torch.float8_e4m3fn
    rowwise: bool = True
    columnwise: bool = False
    swizzle: bool = False

    def __post_init__(self) -> None:
        _check_format(
            self.dtype, rowwise=self.rowwise, columnwise=self.columnwise, swizzle=self.swizzle
        )

    def _encoding(self) -> Encoding:
        order = "swizzled" if self.swizzle else "rows"
        return Encoding(_FP8_NAMES[self.dtype], "e8m0", 32, order, transposes=False)


@dataclass(frozen=True)
class BlockFP8(_Saved):
    """FP8 elements with one FP32 scale per `(1, 128)` or `(128, 128)` block.

    The columnwise buffers are the rowwise buffers of the transpose.
    """

    block: tuple[int, int] = (1, 128)
    rowwise: bool = True
    columnwise: bool = False
    dtype: torch.dtype = torch.float8_e4m3fn

    def __post_init__(self) -> None:
        if self.block not in ((1, 128), (128, 128)):
            raise ValueError(f"block is {self.block!r}; it must be (1, 128) or (128, 128)")
        _check_format(self.dtype, rowwise=self.rowwise, columnwise=self.columnwise)

    def _encoding(self) -> Encoding:
        square = self.block[0] == 128
        order = "squares" if square else "strips"
        return Encoding(_FP8_NAMES[self.dtype], "fp32", 128, order, square)


@dataclass(frozen=True)
class NVFP4(_Saved):
    """E2M1 elements with one E4M3 scale per 16, and one FP32 amax per direction.

    An element decodes as `element * ((scale * amax) * (1 / 2688))`. A byte holds two, the even one
    in its low half. The columnwise buffers are the rowwise buffers of the transpose.

    Attributes:
        swizzle: Scales are in the order that block-scaled GEMMs read.
        block_2d: The 16 blocks of a 16 x 16 square share a scale, which is stored for each.
        hadamard: The columnwise direction holds a Hadamard transform of each run of 16 rows.
        stochastic: Elements round up or down at random, so that their mean is right.
    """

    rowwise: bool = True
    columnwise: bool = False
    swizzle: bool = False
    block_2d: bool = False
    hadamard: bool = False
    stochastic: bool = False

    def __post_init__(self) -> None:
        _check_flags(
            rowwise=self.rowwise,
            columnwise=self.columnwise,
            swizzle=self.swizzle,
            block_2d=self.block_2d,
            hadamard=self.hadamard,
            stochastic=self.stochastic,
        )
        if self.hadamard and not self.columnwise:
            raise ValueError("hadamard transforms the columnwise direction; set columnwise too")

    def _encoding(self) -> Encoding:
        order = "swizzled" if self.swizzle else "rows"
        encoding = Encoding("e2m1", "e4m3", 16, order, self.block_2d, tensor_scale=True)
        return encoding._replace(hadamard=self.hadamard, stochastic=self.stochastic)


@dataclass(frozen=True)
class MXFP4(_Saved):
    """E2M1 elements with one power-of-two scale per 32, and no scale for the tensor.

    A byte holds two, the even one in its low half. The columnwise buffers are the rowwise buffers
    of the transpose. With `swizzle`, scales are in the order that block-scaled GEMMs read.
    """

    rowwise: bool = True
    columnwise: bool = False
    swizzle: bool = False

    def __post_init__(self) -> None:
        _check_flags(rowwise=self.rowwise, columnwise=self.columnwise, swizzle=self.swizzle)

    def _encoding(self) -> Encoding:
        return Encoding("e2m1", "e8m0", 32, "swizzled" if self.swizzle else "rows")


Format = MXFP8 | BlockFP8 | NVFP4 | MXFP4
FORMATS = (MXFP8, BlockFP8, NVFP4, MXFP4)
BUFFERS = ("rowwise_data", "rowwise_scales", "columnwise_data", "columnwise_scales")
_TENSORS = (*BUFFERS, "amax", "rowwise_amax", "columnwise_amax", "group_sizes")


def encoding_of(fmt: Format) -> Encoding:
    return fmt._encoding()._replace(rowwise=fmt.rowwise, columnwise=fmt.columnwise)


def to_text(fmt: Format) -> str:
    """The format as an argument of a torch op. Saved `torch.export` programs hold this text."""
    words = [type(fmt).__name__]
    for name in type(fmt).__annotations__:
        value = getattr(fmt, name)
        if isinstance(value, tuple):
            value = "128x128" if value[0] == 128 else "1x128"
        words.append(f"{name}={_FP8_NAMES.get(value, value)}")
    return " ".join(words)


def from_text(text: str) -> Format:
    kinds = {kind.__name__: kind for kind in FORMATS}
    values: dict[str, Any] = {
        "True": True,
        "False": False,
        "1x128": (1, 128),
        "128x128": (128, 128),
    }
    values |= {name: dtype for dtype, name in _FP8_NAMES.items()}
    kind, *fields = text.split()
    return kinds[kind](**{name: values[value] for name, value in (x.split("=") for x in fields)})


Names = str | Sequence[str | Sequence[str]]


class TensorFile(Protocol):
    """What `safetensors.safe_open` returns."""

    def keys(self) -> Iterable[str]: ...

    def get_tensor(self, name: str) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class QuantizedTensor(_Saved):
    """The buffers of a quantized tensor, whose leading dimensions are folded into the rows.

    A direction that the format doesn't have is None, and so is `amax` unless it was asked for.
    Only NVFP4 has `rowwise_amax` and `columnwise_amax`, which it needs to decode. Stacked
    matrices of shape `(G, N, K)` may have a `rowwise_amax` each, as `(G,)`, or one for each of P
    equal runs of a matrix's rows, as `(G, P)`.

    A grouped result has `group_sizes`, as int32 `(G,)`, and each amax is `(G,)` instead of `()`.
    `split` gives each group by itself.
    """

    format: Format
    shape: torch.Size
    rowwise_data: Tensor | None = None
    rowwise_scales: Tensor | None = None
    columnwise_data: Tensor | None = None
    columnwise_scales: Tensor | None = None
    amax: Tensor | None = None
    rowwise_amax: Tensor | None = None
    columnwise_amax: Tensor | None = None
    group_sizes: Tensor | None = None

    _source = None  # This is no field. `ops.cut_gradient` sets it.

    @staticmethod
    def from_checkpoint(
        tensors: Mapping[str, Tensor] | TensorFile, name: Names
    ) -> "QuantizedTensor":
        """A weight of a published checkpoint, with its elements and block scales as they are.

        It reads gpt-oss's MXFP4, DeepSeek's and Qwen's block FP8, and NVFP4 from ModelOpt and
        compressed-tensors. The tensors that are present tell which.

        Args:
            tensors: The checkpoint's tensors by name, or a file opened with `safe_open`.
            name: A weight's name without its suffix. A list of names gives a stack `(E, N, K)`.
                A list of `(gate, up)` pairs gives `(E, 2 * N, K)`. Each half keeps its scales.
        """
        from dualpath import checkpoints  # It imports this module.

        return checkpoints.read(tensors, name)

    def __copy__(self) -> "QuantizedTensor":
        return self._with_my_source(replace(self))

    def split(self) -> list["QuantizedTensor"]:
        """Each group as if it had been quantized alone. It reads `group_sizes` on the host.

        A buffer is a view if the group's share already has that layout, and otherwise a copy.
        """
        if self.group_sizes is None:
            raise ValueError("this QuantizedTensor has no groups; quantize with group_sizes")
        encoding, columns = encoding_of(self.format), self.shape[-1]
        parts = []
        for index, group in enumerate(place_groups(encoding, self.group_sizes.tolist())):
            tensors = {
                name: amax[index]
                for name in ("amax", "rowwise_amax", "columnwise_amax")
                if (amax := getattr(self, name)) is not None
            }
            for columnwise, names in ((False, BUFFERS[:2]), (True, BUFFERS[2:])):
                data, scales = (getattr(self, name) for name in names)
                if data is not None:
                    views = group_views(encoding, group, columns, columnwise, data, scales)
                    alone = buffers(encoding, group.rows, columns, columnwise)
                    tensors |= dict(zip(names, map(laid_out, views, alone), strict=True))
            part = QuantizedTensor(self.format, torch.Size((group.rows, columns)), **tensors)
            parts.append(self._with_my_source(part))
        return parts

    def _with_my_source(self, derived: "QuantizedTensor") -> "QuantizedTensor":
        """Makes a backward pass through `derived` report the gradient that it loses."""
        if self._source is not None:
            object.__setattr__(derived, "_source", self._source)
        return derived


def _flatten_with_keys(qt: QuantizedTensor) -> tuple[list[tuple[Any, Any]], Any]:
    """The context has the format as text, since `torch.export` can't rebuild a dataclass there."""
    names = tuple(name for name in _TENSORS if getattr(qt, name) is not None)
    entries = [(pytree.GetAttrKey(name), getattr(qt, name)) for name in names]
    return entries, (to_text(qt.format), qt.shape, names)


def _flatten(qt: QuantizedTensor) -> tuple[list[Any], Any]:
    entries, context = _flatten_with_keys(qt)
    return [tensor for _, tensor in entries], context


def _unflatten(tensors: Any, context: Any) -> QuantizedTensor:
    fmt, shape, names = context
    return QuantizedTensor(from_text(fmt), shape, **dict(zip(names, tensors, strict=True)))


def _dump_context(context: Any) -> str:
    fmt, shape, names = context
    return json.dumps([_SAVED_VERSION, fmt, [int(size) for size in shape], names])


def _load_context(text: Any) -> Any:
    version, fmt, shape, names = json.loads(text)
    _check_version(QuantizedTensor, version)
    return fmt, torch.Size(shape), tuple(names)


pytree.register_pytree_node(
    QuantizedTensor,
    _flatten,
    _unflatten,
    serialized_type_name="dualpath.formats.QuantizedTensor",
    to_dumpable_context=_dump_context,
    from_dumpable_context=_load_context,
    flatten_with_keys_fn=_flatten_with_keys,
)
torch.serialization.add_safe_globals([*FORMATS, QuantizedTensor])
