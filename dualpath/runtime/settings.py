"""Environment variables, and the per-thread overrides that take precedence over them."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Overrides = tuple[str | None, bool | None]

PATHS = ("cute", "triton", "reference")

_FORCE = {name: name for name in ("auto", *PATHS)}
_ON_FALLBACK = {name: name for name in ("ignore", "warn", "error")}
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)
_VARIABLES = ("DUALPATH_FORCE", "DUALPATH_DEBUG", "DUALPATH_ON_FALLBACK", "DUALPATH_ARCH")
_TABLE_KEYS = tuple(map(os.environ.encodekey, _VARIABLES))
_ARCHITECTURE = re.compile(r"(sm_[1-9][0-9]{1,2})[af]?|(gfx[0-9][0-9a-f]{2,3})")


class _Overrides(threading.local):
    def __init__(self) -> None:
        self.path: str | None = None
        self.cross_check: bool | None = None
        self.cache: Path | None = None


overrides = _Overrides()


def current_overrides() -> Overrides:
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


def snapshot() -> tuple[object, ...]:
    """A cheap value that changes whenever a setting that affects dispatch does."""
    # `os.environ.get` takes 1 us to say that a variable is unset, so this reads its own table.
    table: Any = getattr(os.environ, "_data", None)
    get, keys = (os.environ.get, _VARIABLES) if table is None else (table.get, _TABLE_KEYS)
    force, debug, fallback, arch = keys
    return overrides.path, overrides.cross_check, get(force), get(debug), get(fallback), get(arch)


def forced_path() -> str:
    if overrides.path:
        return overrides.path
    text = _text("DUALPATH_FORCE")
    return _parse("DUALPATH_FORCE", text, _FORCE) if text else "auto"


def cross_checking() -> bool:
    if overrides.cross_check is not None:
        return overrides.cross_check
    text = _text("DUALPATH_DEBUG")
    return _parse("DUALPATH_DEBUG", text, _SWITCH) if text else False


def on_fallback() -> str:
    text = _text("DUALPATH_ON_FALLBACK")
    return _parse("DUALPATH_ON_FALLBACK", text, _ON_FALLBACK) if text else "warn"


def architecture() -> str | None:
    """The GPU that dispatch should behave as on, if not the one present."""
    text = _text("DUALPATH_ARCH")
    return parse_architecture("DUALPATH_ARCH", text) if text else None


def parse_architecture(name: str, text: str) -> str:
    found = _ARCHITECTURE.fullmatch(text.strip().lower())
    if not found:
        raise ValueError(f"{name} is {text!r}; it must name a GPU, as sm_89, sm_120 or gfx942 do")
    return found[1] or found[2]


def dump_directory() -> Path | None:
    return _directory("DUALPATH_DUMP_DIR")


def cache_directory() -> Path:
    caches = _directory("XDG_CACHE_HOME") or Path(os.path.expanduser("~/.cache"))
    return overrides.cache or _directory("DUALPATH_CACHE_DIR") or caches / "dualpath"


@contextlib.contextmanager
def caching_in(folder: Path) -> Iterator[None]:
    """Within the block, this thread keeps compiled kernels in `folder`."""
    before, overrides.cache = overrides.cache, folder
    try:
        yield
    finally:
        overrides.cache = before


def _directory(name: str) -> Path | None:
    text = os.environ.get(name, "").strip()
    return Path(os.path.expanduser(text)) if text else None


def _text(name: str) -> str:
    """A variable's value, or "" if it is unset or blank."""
    text = os.environ.get(name, "")
    return text if text.strip() else ""


def _parse(name: str, text: str, choices: Mapping[str, T]) -> T:
    key = text.strip().lower()
    if key not in choices:
        raise ValueError(f"{name} is {text!r}; it must be one of {', '.join(choices)}")
    return choices[key]
