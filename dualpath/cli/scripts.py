"""Runs a user's script, and watches the calls that it makes."""

import contextlib
import dataclasses
import runpy
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from dualpath.runtime import registry
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.registry import Call, Kernel, Op, Outputs


@contextlib.contextmanager
def watching_calls(note: Callable[[Op, Call], None]) -> Iterator[None]:
    """`note` sees each call before a kernel does. Kernels that it runs itself are not watched."""
    noting = threading.local()

    def watched(op: Op, kernel: Kernel) -> Kernel:
        def run(arch: Architecture, call: Call, outputs: Outputs) -> None:
            if not getattr(noting, "busy", False):
                noting.busy = True
                try:
                    note(op, call)
                finally:
                    noting.busy = False
            kernel.run(arch, call, outputs)

        return dataclasses.replace(kernel, run=run)

    with contextlib.ExitStack() as stack:
        for op in registry.OPS.values():
            stack.callback(setattr, op, "kernels", op.kernels)
            op.kernels = [watched(op, kernel) for kernel in op.kernels]
        yield


def run_script(script: Path) -> None:
    """As `python script` would."""
    if not script.is_file():
        raise ValueError(f"script is {script}, which is not a file")
    before = sys.argv, sys.path
    sys.argv, sys.path = [str(script)], [str(script.parent), *sys.path]
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise ValueError(f"{script} exited with {stop.code!r}") from None
    except Exception as error:
        raise ValueError(f"{script} failed.\n{traceback.format_exc()}") from error
    finally:
        sys.argv, sys.path = before
