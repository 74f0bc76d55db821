"""Exceptions and warnings."""


class UnsupportedError(RuntimeError):
    """The input is valid, but the path that was asked for can't take it."""


class CrossCheckError(RuntimeError):
    """Two implementations of an op disagreed in debug mode."""


class FallbackWarning(UserWarning):
    """A GPU call could not take the fast path."""


class BuildError(RuntimeError):
    """A kernel failed to compile or load, before it launched. The dispatcher tries the next one."""
