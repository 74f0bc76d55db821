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
