"""What the warps of one backward block share: shared memory and barriers."""

import enum
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute

from dualpath.cute_kernels.attention.common.backward.arguments import BackwardArguments
from dualpath.cute_kernels.attention.common.backward.scheduler import TileScheduler, WorkTile
from dualpath.cute_kernels.attention.common.backward.scratch import Scratch
from dualpath.cute_kernels.attention.sm80.backward.config import (
    GROUP_THREADS,
    STATISTICS_BYTES,
    BackwardConfig,
)
from dualpath.cute_kernels.attention.sm80.config import PANEL_BYTES
from dualpath.cute_kernels.attention.sm80.shared_tile import SharedTile
from dualpath.cute_kernels.attention.sm80.work_tiles import WorkTileBuffer
from dualpath.cute_kernels.common import ptx

LSE, DELTA = range(2)


class Barrier(enum.IntEnum):
    """Warps reach them from different places in the code, which barrier 0 doesn't allow."""

    BLOCK = 1
    SLOTS_FREE = 2  # The key warps have computed the previous step's dQ from the slots.
    PROBS_READY = 3
    VALUE_GROUP = 4
    KEY_GROUP = 5

    def sync(self) -> None:
        groups = 1 if self in (Barrier.VALUE_GROUP, Barrier.KEY_GROUP) else 2
        cute.arch.barrier(barrier_id=int(self), number_of_threads=groups * GROUP_THREADS)

    def arrive(self) -> None:
        cute.arch.barrier_arrive(barrier_id=int(self), number_of_threads=2 * GROUP_THREADS)


@dataclass(frozen=True)
class Block:
    config: BackwardConfig
    args: BackwardArguments
    scheduler: TileScheduler
    scratch: Scratch
    base: Int32  # K, the stages of Q and dO, the statistics, and then the slots over V.
    work_tiles: WorkTileBuffer

    @staticmethod
    def allocate(config: BackwardConfig, args: BackwardArguments) -> "Block":
        shared, panels = cutlass.memory.SmemAllocator(), config.panels + config.panels_v
        tiles = (config.tile_keys + config.stages * config.tile_rows) * panels * PANEL_BYTES
        size = tiles + config.stages * STATISTICS_BYTES + config.v_offset
        return Block(
            config,
            args,
            TileScheduler(config, args, Int32(config.packs)),
            Scratch(config, args),
            Int32(shared.allocate(size, PANEL_BYTES).toint()),
            WorkTileBuffer.allocate(shared, WorkTile, ("keys", "steps", "last_tile")),
        )

    @property
    def k(self) -> SharedTile:
        return SharedTile(self.base, self.config.tile_keys, self.config.panels)

    @property
    def v(self) -> SharedTile:
        config = self.config
        return SharedTile(self.slot(0) + config.v_offset, config.tile_keys, config.panels_v)

    def q(self, stage: Int32 | int) -> SharedTile:
        config = self.config
        first = SharedTile(self.base + self.k.bytes, config.tile_rows, config.panels)
        return first.moved(stage * (config.panels + config.panels_v))

    def dout(self, stage: Int32 | int) -> SharedTile:
        q = self.q(stage)
        return SharedTile(q.base + q.bytes, q.rows, self.config.panels_v)

    def slot(self, index: Int32 | int) -> Int32:
        return self.statistics(self.config.stages) + index * self.config.slot_bytes

    def statistics(self, stage: Int32 | int, kind: Int32 | int = LSE) -> Int32:
        first = self.q(self.config.stages).base + stage * STATISTICS_BYTES
        return first + kind * (STATISTICS_BYTES // 2)

    def read_statistics(self, stage: Int32 | int, kind: int) -> list[Float32]:
        """Returns the LSE or the delta that goes with each of this thread's scores of an M tile."""
        first = self.statistics(stage, kind) + 16 * (cute.arch.lane_idx() & 3)
        rows = self.config.tile_rows
        values = [x for i in range(0, rows, 16) for x in ptx.load_shared_floats(first + 4 * i, 4)]
        return [values[i // 4 * 2 + i % 2] for i in range(rows // 2)]
