"""Keeps what the emulator needs of a compiled kernel on disk: its PTX, registers and host code."""

import contextlib
import hashlib
import json
import re
import subprocess
import tempfile
from pathlib import Path

from dualpath.cute_kernels.jit import cache
from dualpath.runtime import settings
from tests.support.offline import tool_output

PTX, REGISTERS, HOST = "kernels.ptx", "registers.json", "host.so"
ENTRY = "entry"
# Line information adds directives that name the Python source, and changes no instruction.
_OPTIONS = "--keep-ptx --keep-cubin --generate-line-info"
_STUB = Path(__file__).with_name("runtime_stub.c")


def folder_of(key):
    digest = hashlib.sha256(repr(key).encode() + _STUB.read_bytes()).hexdigest()[:32]
    return settings.cache_directory() / "emulator" / digest


def cached(key, fill):
    """Returns the folder for `key`. If there is none yet, `fill(folder)` makes its files."""
    folder = folder_of(key)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            built = Path(scratch) / "built"
            built.mkdir()
            fill(built)
            with contextlib.suppress(OSError):  # Another process may have finished first.
                built.rename(folder)
    return folder


def of(build):
    """The folder of one of the package's kernels."""

    def fill(folder):
        keep(cache.compile_kernel(build, f"{_OPTIONS} --dump-dir {folder}"), folder)

    return cached((cache.entry_path(build).stem, _OPTIONS), fill)


def keep(compiled, folder):
    """Completes a folder that the DSL has dumped a function's PTX and cubin into."""
    (ptx,), (cubin,) = (folder.glob(f"*.{suffix}") for suffix in ("ptx", "cubin"))
    ptx.rename(folder / PTX)
    keep_registers(cubin, folder)
    host = folder / "host.o"
    compiled.export_to_c(str(host), function_name=ENTRY)
    # Binding within the library keeps a real CUDA runtime in this process out of it.
    link = ["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", host, _STUB, "-o", folder / HOST]
    subprocess.run(link, check=True)
    host.unlink()


def keep_registers(cubin, folder):
    """Only the assembler knows how many registers a thread starts with."""
    usage = tool_output("cuobjdump", "-res-usage", cubin)
    counts = {name: int(n) for name, n in re.findall(r"Function (\S+):\s+REG:(\d+)", usage)}
    (folder / REGISTERS).write_text(json.dumps(counts))
