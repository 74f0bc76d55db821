"""Finds the package's source files that a kernel is built from, for its cache key."""

import ast
import functools
import hashlib
from pathlib import Path

_ROOT = Path(__file__).parents[3]


@functools.cache
def digest(module: str) -> str:
    """It changes when `module` does, or anything in the package that it imports at any depth."""
    total = hashlib.sha256()
    for source in sorted(used_by(module)):
        total.update(hashlib.sha256(source.read_bytes()).digest())
    return total.hexdigest()


def used_by(module: str) -> set[Path]:
    found: set[Path] = set()
    waiting = [module]
    while waiting:
        source = _source(waiting.pop())
        if source is not None and source not in found:
            found.add(source)
            waiting += _imports(source)
    return found


def _source(module: str) -> Path | None:
    """None for what is not a module of this package. The top `__init__` imports every op."""
    if not module.startswith("dualpath."):
        return None
    path = _ROOT.joinpath(*module.split("."))
    return next((x for x in (path.with_suffix(".py"), path / "__init__.py") if x.is_file()), None)


@functools.cache
def _imports(source: Path) -> list[str]:
    """The names that may be modules. The package has no relative imports."""
    names = []
    for node in ast.walk(ast.parse(source.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return names
