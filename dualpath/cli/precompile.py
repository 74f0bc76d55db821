"""Fill the cache of CuTe kernels for a GPU, on a machine that needs none."""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table

from dualpath import dispatch
from dualpath.cli import workers
from dualpath.cli.common import default_device, positive
from dualpath.cli.scripts import run_script
from dualpath.cute_kernels.jit import cache
from dualpath.cute_kernels.jit.cache import Build
from dualpath.errors import BuildError, UnsupportedError
from dualpath.runtime import architectures, settings
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.registry import AnyOp, Kernel, OnDevice

_COMMON_CALLS = Path(__file__).with_name("common_calls.py")
_MOST_JOBS = 8  # This limits the default. Each is a process with torch and the DSL in it.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "script",
        nargs="?",
        type=Path,
        default=_COMMON_CALLS,
        help="a Python file that makes the calls to compile for, on small CPU tensors "
        "(default: common BF16 calls)",
    )
    parser.add_argument(
        "--arch", action="append", help="such as sm_90; repeatable (default: the GPU present)"
    )
    parser.add_argument(
        "--jobs",
        type=positive,
        default=workers.default_jobs(_MOST_JOBS),
        help=f"compiles at once (default: one a core, up to {_MOST_JOBS})",
    )


def run(options: argparse.Namespace) -> int:
    console, gpus = Console(markup=False, highlight=False), _architectures(options.arch)
    if missing := cache.unavailable():
        raise UnsupportedError(missing)
    wanted: dict[Build, tuple[str, str]] = {}
    left_out: dict[str, None] = {}

    def want(kernel: Kernel, arch: Architecture, call: OnDevice) -> None:
        wanted.update(dict.fromkeys(kernel.every_build(arch, call), (arch.name, kernel.name)))

    def note(op: AnyOp, args: object) -> None:
        given = op.lower(args)
        for call, arch in itertools.product((given, *op.other_sizes(given)), gpus):
            listed = [k for k in op.kernels if k.path == "cute" and k.is_listed(arch)]
            kernel = next((k for k in listed if not k.objections(arch, call)), None)
            if kernel is None:
                reason = listed[-1].objections(arch, call)[0]
                left_out[f"{op.name} on {arch.name} has no CuTe kernel: {reason}"] = None
            else:
                want(kernel, arch, call)

    def note_fusion(kernel: Kernel, call: OnDevice) -> None:
        for arch in gpus:
            if not kernel.objections(arch, call):
                want(kernel, arch, call)

    # The reference gives the script real results to go on with.
    with dispatch.watching(note, note_fusion), settings.overridden("reference", False):
        run_script(options.script)
    if not wanted:
        why = "\n".join(left_out) or f"{options.script} made no dualpath call"
        raise UnsupportedError(f"there is nothing to compile.\n{why}")
    fresh = _store_all(list(wanted), options.jobs)
    console.print(_table(list(wanted.values()), fresh))
    for line in (*left_out, f"The cache is {settings.cache_directory()}."):
        console.print(line, soft_wrap=True)
    return 0


def _architectures(given: Sequence[str] | None) -> list[Architecture]:
    if given:
        return [architectures.named(settings.parse_architecture("--arch", text)) for text in given]
    device, played = default_device(), settings.architecture()
    if device.type == "cuda":
        return [architectures.of(device)]
    if played is None:
        raise ValueError("there is no GPU here; name one with --arch, such as --arch sm_90")
    return [architectures.named(played)]


def _store_all(builds: list[Build], jobs: int) -> list[bool]:
    """Returns, for each build, whether it had to be compiled."""
    missing = [build for build in builds if not cache.has(build)]
    try:
        workers.run(cache.store, missing, jobs, "Compiling")
    except BuildError as error:
        raise UnsupportedError(str(error)) from error
    return [build in missing for build in builds]


def _table(kernels: list[tuple[str, str]], fresh: list[bool]) -> Table:
    table = Table("GPU", "kernel", "compiled", "already there")
    for row in sorted(set(kernels)):
        mine = [new for kernel, new in zip(kernels, fresh, strict=True) if kernel == row]
        table.add_row(*row, str(mine.count(True)), str(mine.count(False)))
    return table
