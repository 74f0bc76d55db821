"""Decides which warp runs next, and when asynchronous work finishes."""

import collections
import random

SCHEDULES = ("eager", "late", "random")
_LONG_TURN = 20_000


class Schedule:
    """Asynchronous work finishes at issue ("eager"), only when no warp can move ("late"), or at
    random. Work in one queue finishes in order.
    """

    def __init__(self, name, seed):
        if name not in SCHEDULES:
            raise ValueError(f"schedule is {name!r}; it must be one of {', '.join(SCHEDULES)}")
        self.name, self._random = name, random.Random(seed)
        self._queues = {}

    def post(self, queue, finish):
        if self.name == "eager":
            finish()
        else:
            self._queues.setdefault(queue, collections.deque()).append(finish)

    def finish_one(self):
        """Returns whether there was any work."""
        if not self._queues:
            return False
        queue = self._random.choice(list(self._queues))
        finish = self._queues[queue].popleft()
        if not self._queues[queue]:
            del self._queues[queue]
        finish()
        return True

    def turns(self, warps):
        """Yields warps, each with the number of instructions that it may run."""
        if self.name != "random":
            for warp in warps.copy() if self.name == "eager" else warps[::-1]:
                yield warp, _LONG_TURN
            return
        # The first few run far ahead of the rest, which is what exposes a missing wait.
        for warp in self._random.sample(warps, len(warps)):
            if self._random.random() < 0.2:
                self.finish_one()
            yield warp, self._random.choice((1, 20, 400, _LONG_TURN))
