"""Records of zeros, for a kernel to fill in."""

from typing import Any


def placeholder(kind: Any) -> Any:
    """A zero of `kind`, which is a DSL number type or a named tuple of such types or tuples."""
    if issubclass(kind, tuple):
        return kind(*map(placeholder, kind.__annotations__.values()))
    return kind(0)
