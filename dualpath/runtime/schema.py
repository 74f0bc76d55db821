"""A torch schema, and the conversions to and from its flat arguments, from a record's fields.

Each field becomes parameters that carry its name. A field with a default becomes optional ones. A
saved `torch.export` program holds arguments by name, so it still loads after a field is added.
"""

import functools
import operator
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dualpath import formats
from dualpath.formats import QuantizedTensor
from dualpath.runtime import records
from dualpath.specs.fields import Hint, Runtime

_SIMPLE = {
    Tensor: "Tensor",
    bool: "bool",
    int: "SymInt",
    float: "float",
    str: "str",
    torch.dtype: "ScalarType",
    torch.Size: "SymInt[]",
}
_format_of = functools.cache(formats.from_text)
_OPTIONS = {bool, str, torch.dtype, *formats.FORMATS}


class Parameter(NamedTuple):
    type: str
    name: str
    nullable: bool = False
    has_default: bool = False

    def __str__(self) -> str:
        nullable = self.nullable or self.has_default
        return f"{self.type}{'?' * nullable} {self.name}{'=None' * self.has_default}"


class SymbolicFloat(NamedTuple):
    """A `Runtime` float while torch traces it. Its value is in a CPU tensor."""

    tensor: Tensor


class _Field:
    """One parameter, passed as it is. Subclasses convert other kinds of field."""

    def __init__(self, *parameters: Parameter) -> None:
        self.parameters = list(parameters)

    def flatten(self, value: Any) -> list[Any]:
        return [value]

    def unflatten(self, values: Iterator[Any]) -> Any:
        return next(values)


class _Hint(_Field):
    def flatten(self, value: Any) -> list[Any]:
        return []

    def unflatten(self, values: Iterator[Any]) -> Any:
        return None


class _Format(_Field):
    def flatten(self, value: Any) -> list[Any]:
        return [None if value is None else formats.to_text(value)]

    def unflatten(self, values: Iterator[Any]) -> Any:
        text = next(values)
        return None if text is None else _format_of(text)


class _RuntimeFloat(_Field):
    """torch compiles again for each value of an op's `float`, but not of its tensors."""

    def flatten(self, value: Any) -> list[Any]:
        if isinstance(value, SymbolicFloat):
            return [None, value.tensor]
        if is_symbolic(value):
            return [None, torch.ones((), dtype=torch.float64, device="cpu") * value]
        return [value, None]

    def unflatten(self, values: Iterator[Any]) -> Any:
        value, tensor = next(values), next(values)
        if tensor is None:
            return value
        return tensor.item() if type(tensor) is Tensor else SymbolicFloat(tensor)


class _Group(_Field):
    """The fields of a record, or the items of a fixed-length tuple."""

    def __init__(self, kind: Any, fields: dict[str, _Field]) -> None:
        super().__init__(*(each for field in fields.values() for each in field.parameters))
        self.kind, self.fields = kind, fields
        self.defaults = getattr(kind, "_field_defaults", {})

    def flatten(self, value: Any) -> list[Any]:
        items = value if isinstance(value, tuple) else [getattr(value, x) for x in self.fields]
        pairs = zip(self.fields.values(), items, strict=True)
        return [flat for field, item in pairs for flat in field.flatten(item)]

    def unflatten(self, values: Iterator[Any]) -> Any:
        items = [(name, field.unflatten(values)) for name, field in self.fields.items()]
        filled = [self.defaults.get(name) if item is None else item for name, item in items]
        return tuple(filled) if self.kind is tuple else self.kind(*filled)


class _PlainOrQuantized(_Field):
    def __init__(self, plain: Parameter, quantized: _Field) -> None:
        super().__init__(*(x._replace(nullable=True) for x in (plain, *quantized.parameters)))
        self.quantized = quantized

    def flatten(self, value: Any) -> list[Any]:
        if isinstance(value, QuantizedTensor):
            return [None, *self.quantized.flatten(value)]
        return [value] + [None] * len(self.quantized.parameters)

    def unflatten(self, values: Iterator[Any]) -> Any:
        plain, quantized = next(values), self.quantized.unflatten(values)
        return quantized if plain is None else plain


def is_symbolic(value: object) -> bool:
    """Whether `torch.compile` is tracing this number without fixing its value."""
    if value is None or not torch.compiler.is_dynamo_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(value)  # type: ignore[arg-type]


def _members(hint: Any) -> set[Any]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return set(typing.get_args(hint) if is_union else [hint])


def _field(name: str, hint: Any, has_default: bool) -> _Field:
    marks = typing.get_args(hint)[1:] if typing.get_origin(hint) is typing.Annotated else ()
    kinds = _members(typing.get_args(hint)[0] if marks else hint)
    nullable, kinds = type(None) in kinds, kinds - {type(None)}

    def parameter(kind: str, suffix: str = "") -> Parameter:
        return Parameter(kind, name + suffix, nullable, has_default)

    if Hint in marks:
        return _Hint()
    if Runtime in marks:
        return _RuntimeFloat(parameter("float"), parameter("Tensor", "_tensor"))
    if kinds <= set(formats.FORMATS):
        return _Format(parameter("str"))
    if kinds == {Tensor, QuantizedTensor}:
        return _PlainOrQuantized(parameter("Tensor"), _record(QuantizedTensor, f"{name}_"))
    if Sequence[Tensor] in kinds:
        return _Field(parameter("Tensor[]"))
    (kind,) = kinds
    if typing.get_origin(kind) is tuple:
        items = enumerate(typing.get_args(kind))
        return _Group(tuple, {f"{i}": _field(f"{name}_{i}", x, has_default) for i, x in items})
    return (
        _record(kind, f"{name}_") if records.field_names(kind) else _Field(parameter(_SIMPLE[kind]))
    )


def _record(kind: Any, prefix: str = "") -> _Group:
    hints = typing.get_type_hints(kind, include_extras=True)
    defaults = getattr(kind, "_field_defaults", {})
    return _Group(kind, {x: _field(prefix + x, hint, x in defaults) for x, hint in hints.items()})


class Schema:
    """What follows from the fields of an op's record."""

    def __init__(self, record: type) -> None:
        self._record = _record(record)
        self.parameters = self._record.parameters
        hints = enumerate(typing.get_type_hints(record).values())
        # Options have few values, so a plan's key holds them.
        self.option_fields = [i for i, hint in hints if _members(hint) - {type(None)} <= _OPTIONS]
        self.options: Callable[[Any], Any] = (
            operator.itemgetter(*self.option_fields) if self.option_fields else len
        )

    def flatten(self, args: Any) -> list[Any]:
        return self._record.flatten(args)

    def unflatten(self, values: Sequence[Any]) -> Any:
        """torch leaves out trailing arguments that hold their default."""
        return self._record.unflatten(iter([*values, *[None] * len(self.parameters)]))
