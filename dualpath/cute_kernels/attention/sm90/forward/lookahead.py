"""Issues loads ahead of their use, in unrolled code that moves data within shared memory."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Step = TypeVar("Step")
Loaded = TypeVar("Loaded")


def loaded_ahead(
    steps: Sequence[Step], load: Callable[[Step], Loaded], distance: int
) -> Iterator[tuple[Step, Loaded]]:
    """Loads early, because ptxas moves no load above a store that might overlap it."""
    loaded = collections.deque(map(load, steps[:distance]))
    for i, step in enumerate(steps):
        loaded.extend(map(load, steps[i + distance : i + distance + 1]))
        yield step, loaded.popleft()
