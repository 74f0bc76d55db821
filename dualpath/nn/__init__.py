"""Modules that train in low precision."""

from dualpath.nn._convert import convert
from dualpath.nn._linear import Linear

__all__ = ["Linear", "convert"]
