"""Environment variables, and the per-thread overrides that take precedence over them."""

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

PATHS = ("cute", "triton", "reference")

_FORCE = {name: name for name in ("auto", *PATHS)}
_ON_FALLBACK = {name: name for name in ("ignore", "warn", "error")}
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


class _Overrides(threading.local):
    def __init__(self) -> None:
        self.path: str | None = None
        self.cross_check: bool | None = None


overrides = _Overrides()


def current_overrides() -> tuple[str | None, bool | None]:
    return overrides.path, overrides.cross_check


@contextlib.contextmanager
def overridden(path: str | None, cross_check: bool | None) -> Iterator[None]:
    """None leaves a setting as it is."""
    before = current_overrides()
    if path is not None:
        overrides.path = path
    if cross_check is not None:
        overrides.cross_check = cross_check
    try:
        yield
    finally:
        overrides.path, overrides.cross_check = before


def force(path: str) -> contextlib.AbstractContextManager[None]:
    """Within the block, this thread's calls take `path` or raise `UnsupportedError`.

    `path` is "cute", "triton", "reference" or "auto". It overrides `DUALPATH_FORCE`.
    """
    if not isinstance(path, str):
        raise TypeError(f"path is {path!r}; it must be one of {', '.join(_FORCE)}")
    return overridden(_parse("path", path, _FORCE), None)


def cross_check(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """Within the block, this thread's calls run on two paths and are compared.

    A disagreement raises `CrossCheckError`. It overrides `DUALPATH_DEBUG`.
    """
    return overridden(None, bool(enabled))


def forced_path() -> str:
    return overrides.path or _variable("DUALPATH_FORCE", _FORCE, "auto")


def cross_checking() -> bool:
    override = overrides.cross_check
    return _variable("DUALPATH_DEBUG", _SWITCH, False) if override is None else override


def on_fallback() -> str:
    return _variable("DUALPATH_ON_FALLBACK", _ON_FALLBACK, "warn")


def dump_directory() -> Path | None:
    return _directory("DUALPATH_DUMP_DIR")


def cache_directory() -> Path:
    caches = _directory("XDG_CACHE_HOME") or Path(os.path.expanduser("~/.cache"))
    return _directory("DUALPATH_CACHE_DIR") or caches / "dualpath"


def _directory(name: str) -> Path | None:
    text = os.environ.get(name, "").strip()
    return Path(os.path.expanduser(text)) if text else None


def _variable(name: str, choices: Mapping[str, T], default: T) -> T:
    # Every call reads three variables, mostly unset, and os.environ.get takes 1 us to say so.
    raw: Any = getattr(os.environ, "_data", None)
    if os.supports_bytes_environ and raw is not None and name.encode() not in raw:
        return default
    text = os.environ.get(name, "")
    return _parse(name, text, choices) if text.strip() else default


def _parse(name: str, text: str, choices: Mapping[str, T]) -> T:
    key = text.strip().lower()
    if key not in choices:
        raise ValueError(f"{name} is {text!r}; it must be one of {', '.join(choices)}")
    return choices[key]
