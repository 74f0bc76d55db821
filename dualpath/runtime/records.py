"""Walks a record of arguments by name.

A record is a named tuple. Its fields may hold further named tuples, sequences and
`QuantizedTensor`s. A *path* names a value inside it, such as `q`, `outs[1]` or `b.rowwise_data`.
"""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from torch import Tensor

from dualpath.formats import QuantizedTensor

Record = TypeVar("Record")
Function = TypeVar("Function", bound=Callable[..., Any])

_QUANTIZED_FIELDS = tuple(field.name for field in dataclasses.fields(QuantizedTensor))


def field_names(kind: type) -> tuple[str, ...]:
    """Empty for a type that is not a record."""
    return _QUANTIZED_FIELDS if kind is QuantizedTensor else getattr(kind, "_fields", ())


def replace(value: Any, kind: type, change: Callable[[str, Any], Any], path: str = "") -> Any:
    """A copy of `value` in which `change(path, item)` replaces each item of type `kind`."""
    if isinstance(value, kind):
        return change(path, value)
    if isinstance(value, QuantizedTensor):
        fields = [(name, getattr(value, name)) for name in _QUANTIZED_FIELDS]
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        fields = list(zip(value._fields, value, strict=True))
    elif type(value) in (tuple, list):
        return tuple([replace(x, kind, change, f"{path}[{i}]") for i, x in enumerate(value)])
    else:
        return value
    prefix = f"{path}." if path else ""
    items = [x if x is None else replace(x, kind, change, prefix + name) for name, x in fields]
    return type(value)(*items)


def tensors(record: object) -> dict[str, Tensor]:
    """Every tensor in `record`, by its path."""
    found: dict[str, Tensor] = {}

    def note(path: str, tensor: Tensor) -> Tensor:
        found[path] = tensor
        return tensor

    replace(record, Tensor, note)
    return found


def without_index(path: str) -> str:
    return path.partition("[")[0]


def from_arguments(kind: Any, arguments: Mapping[str, object]) -> Any:
    """The record for a function's arguments. A nested record takes those that are left over."""
    rest = dict(arguments)
    nested = _nested_fields(kind)
    own = {name: rest.pop(name) for name in kind._fields if name in rest and name not in nested}
    if not nested:
        return kind(**own, **rest)
    return kind(**own, **{name: from_arguments(inner, rest) for name, inner in nested.items()})


def to_arguments(record: Any) -> dict[str, Any]:
    """The reverse of `from_arguments`. Fields that hold their default are left out."""
    nested, defaults = _nested_fields(type(record)), record._field_defaults
    arguments: dict[str, Any] = {}
    for name, value in record._asdict().items():
        if name in nested:
            arguments |= to_arguments(value)
        elif name not in defaults or isinstance(value, Tensor) or value != defaults[name]:
            arguments[name] = value
    return arguments


def keywords_of(kind: Any, without: Collection[str] = ()) -> Callable[[Function], Function]:
    """Shows a function's `**options` as the record's optional fields, to `help` and `inspect`."""

    def decorate(function: Function) -> Function:
        signature, hints = inspect.signature(function), typing.get_type_hints(kind)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        keywords = [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hints[name]
            )
            for name, default in kind._field_defaults.items()
            if name not in without and name not in signature.parameters
        ]
        function.__signature__ = signature.replace(parameters=own + keywords)  # type: ignore[attr-defined]
        return function

    return decorate


def _nested_fields(kind: Any) -> dict[str, Any]:
    return {name: hint for name, hint in kind.__annotations__.items() if hasattr(hint, "_fields")}
