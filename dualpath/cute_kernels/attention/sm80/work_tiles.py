"""Hands work tiles to the warps of a block that has barriers and no pipelines."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, cute

from dualpath.cute_kernels.attention.common.arguments import Arguments
from dualpath.cute_kernels.attention.common.metadata import Metadata
from dualpath.cute_kernels.attention.common.scheduler import Cursor, claim
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.jit.placeholders import placeholder
from dualpath.specs.buffers import round_up

# The first field of an idle work tile, during which the next one is claimed.
_IDLE = -1
# A warp is less than two work tiles behind the one that claims, which writes one ahead.
_STAGES = 4


@dataclass(frozen=True)
class WorkTileBuffer:
    """The block's recent work tiles and its cursor, kept in shared memory to spare registers."""

    base: Int32
    record: Any  # A named tuple of Int32, whose first field is 0 when there is no more work.
    loop_fields: tuple[str, ...]  # These control loops, and so are marked as warp-uniform.

    @staticmethod
    def allocate(shared: Any, record: Any, loop_fields: tuple[str, ...]) -> "WorkTileBuffer":
        size = _STAGES * _bytes_of(record) + 4 * len(Cursor._fields)
        return WorkTileBuffer(Int32(shared.allocate(size, 16).toint()), record, loop_fields)

    def begin(self) -> None:
        """One thread calls this, before a block-wide barrier."""
        self._write(Int32(0), self._idle(), Cursor(Int32(0), Int32(0)))

    def read(self, count: Int32) -> Any:
        offsets = range(0, _bytes_of(self.record), 16)
        words = [word for i in offsets for word in ptx.load_shared(self._stage(count) + i, 16)]
        work = self.record._make(words[: len(self.record._fields)])
        uniform = cute.arch.make_warp_uniform
        return work._replace(**{name: uniform(getattr(work, name)) for name in self.loop_fields})

    @cute.jit
    def write_next(
        self,
        count: Int32,
        size: Int32,
        short: cutlass.Constexpr,
        args: Arguments,
        describe: cutlass.Constexpr,
    ) -> None:
        """One warp calls this. It claims now only if the `size` of work tile `count` is `short`.

        After a long one comes an idle one, so that the next can go to a block that frees up sooner.
        """
        work, cursor = self._idle(), Cursor(*ptx.load_shared(self._cursor(), 8))
        if size <= short:
            work, cursor = claim(Metadata.of(args), cursor, self.record, describe)
        cute.arch.sync_warp()
        if cute.arch.lane_idx() == 0:
            self._write(count + 1, work, cursor)

    def _idle(self) -> Any:
        return self.record(Int32(_IDLE), *placeholder(self.record)[1:])

    def _write(self, count: Int32, work: Any, cursor: Cursor) -> None:
        words = [Int32(word) for word in (*work, *[0] * (-len(work) % 4))]
        for i in range(0, len(words), 4):
            ptx.store_shared(self._stage(count) + 4 * i, words[i : i + 4])
        ptx.store_shared(self._cursor(), cursor)

    def _stage(self, count: Int32) -> Int32:
        return self.base + (count & (_STAGES - 1)) * _bytes_of(self.record)

    def _cursor(self) -> Int32:
        return self.base + _STAGES * _bytes_of(self.record)


def _bytes_of(record: Any) -> int:
    return round_up(4 * len(record._fields), 16)
