"""What dualpath tells a user who is kept waiting."""

import functools
import logging

logger = logging.getLogger("dualpath")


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
