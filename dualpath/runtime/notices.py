"""What dualpath tells a user who is kept waiting, or whose call takes another way than usual."""

import functools
import logging
import re
import sys
import warnings

logger = logging.getLogger("dualpath")

_warned: set[str] = set()


@functools.cache
def compiling() -> None:
    """Says it once in a process."""
    logger.warning(
        "dualpath compiles each kernel on its first call, which takes a few seconds, and keeps it "
        "on disk for later runs. `dualpath precompile` compiles the CuTe kernels beforehand."
    )


@functools.cache
def checking() -> None:
    """Says it once in a process."""
    logger.warning(
        "dualpath is testing and timing a kernel that has only run on an emulator of this GPU. "
        "That happens in a child process, can take a minute, and is kept on disk for later "
        "runs. DUALPATH_FORCE=triton avoids the wait."
    )


def warn_once(message: str, category: type[Warning]) -> None:
    # Reasons quote strides, which may change with every batch.
    kind = re.sub(r"\d+", "", message)
    if kind not in _warned:
        warnings.warn(message, category, stacklevel=_levels_to_caller())
        _warned.add(kind)


def _levels_to_caller() -> int:
    """The stack level of the first frame outside this package, seen from the calling function."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("dualpath."):
        frame, level = frame.f_back, level + 1
    return level
