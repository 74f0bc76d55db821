"""Compiles CuTe kernels, and keeps them on disk so that the next process doesn't have to.

An entry is an object file followed by its SHA-256. Loading a damaged object file could crash the
process, so the digest is checked first.
"""

import contextlib
import functools
import hashlib
import importlib
import platform
import tempfile
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dualpath import settings
from dualpath.errors import BuildError
from dualpath.files import published

_PACKAGE = Path(__file__).parent.parent
_DIGEST_BYTES = 32

_lock = threading.Lock()  # the DSL traces through global state
_loaded: dict[Hashable, Callable[..., Any]] = {}
_failed: dict[Hashable, str] = {}
_libraries: list[Any] = []  # a function's code lives as long as the library it came from


@functools.cache
def unavailable() -> str | None:
    """Why the DSL can't be used here, or None."""
    for module, package in (("tvm_ffi", "apache-tvm-ffi"), ("cutlass.cute", "nvidia-cutlass-dsl")):
        try:
            importlib.import_module(module)
        except Exception as error:
            return f"{package} does not import: {_summary(error)}"
    return None


def failures() -> Mapping[Hashable, str]:
    """Why each (module, config, target) that failed to build in this process did."""
    return _failed


def kernel(module: str, config: Hashable, target: str) -> Callable[..., Any]:
    """What `module.entry_point(config)` compiles to for `target`, such as "sm_90a"."""
    key = (module, config, target)
    found = _loaded.get(key)
    if found is not None:
        return found
    with _lock:
        if key in _failed:
            raise BuildError(_failed[key])
        if key not in _loaded:
            with _recording_failure(key, "build"):
                function = _load_or_build(module, config, target)
            _loaded[key] = functools.partial(_first_launch, key, function)
        return _loaded[key]


def _first_launch(key: Hashable, function: Callable[..., Any], *args: Any) -> None:
    """The driver sees the code only now, so this is where one that is too old refuses it."""
    with _recording_failure(key, "load"):
        function(*args)
    _loaded[key] = function


@contextlib.contextmanager
def _recording_failure(key: Hashable, step: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _loaded.pop(key, None)
        _failed[key] = f"it failed to {step}: {_summary(error)}"
        raise BuildError(_failed[key]) from error


def compile_kernel(module: str, config: Hashable, target: str, options: str = "") -> Any:
    from cutlass import cute

    entry_point = importlib.import_module(module).entry_point(config)
    return cute.compile(*entry_point, options=f"--enable-tvm-ffi --gpu-arch {target} {options}")


def entry_path(module: str, config: Hashable, target: str) -> Path:
    """Where a kernel is kept. What is known about it lies beside it, under another suffix."""
    identity = repr((module, config, target, _toolchain(), _source_digest()))
    name = f"dualpath_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    return settings.cache_directory() / f"{name}.o"


def _load_or_build(module: str, config: Hashable, target: str) -> Any:
    path = entry_path(module, config, target)
    name = path.stem
    with contextlib.suppress(Exception):  # whatever is wrong with an entry, it is a miss
        entry = path.read_bytes()
        if hashlib.sha256(entry[:-_DIGEST_BYTES]).digest() == entry[-_DIGEST_BYTES:]:
            return _load(path, name)
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder) / path.name
        compile_kernel(module, config, target).export_to_c(str(built), function_name=name)
        code = built.read_bytes()
        with contextlib.suppress(OSError), published(path) as scratch:
            scratch.write_bytes(code + hashlib.sha256(code).digest())
        return _load(built, name)


def _load(path: Path, name: str) -> Any:
    from cutlass import cute

    _libraries.append(cute.runtime.load_module(str(path), enable_tvm_ffi=True))
    return getattr(_libraries[-1], name)


def _toolchain() -> tuple[str, ...]:
    import cutlass
    import tvm_ffi

    return cutlass.__version__, str(cutlass.CUDA_VERSION), tvm_ffi.__version__, platform.machine()


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for pattern in ("cute_kernels/**/*.py", "specs/*.py", "formats.py"):
        for source in sorted(_PACKAGE.glob(pattern)):
            digest.update(source.read_bytes())
    return digest.hexdigest()


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
