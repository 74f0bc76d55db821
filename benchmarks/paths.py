"""Runs a call on a forced path."""

from collections.abc import Callable
from typing import Any

import dualpath


def forced(path: str, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    with dualpath.force(path):
        return function(*args, **options)


def available(run: Callable[[], Any]) -> bool:
    """Whether the path that `run` forces takes its call."""
    try:
        run()
    except dualpath.UnsupportedError:
        return False
    return True
