"""What the warps of one block share: TMA descriptors, shared memory and pipelines.

Q and each of the two stages of keys are nine panels: eight of latent features, and the rotary one.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels.attention.common.tma import Box
from dualpath.cute_kernels.attention.latent_attention.arguments import Arguments
from dualpath.cute_kernels.attention.latent_attention.sm90.config import TILE_KEYS, LatentConfig
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.common.panels import PANEL, ROW_BYTES, Descriptor
from dualpath.cute_kernels.common.pipeline import Pipeline
from dualpath.specs.latent_attention import LATENT_SIZE, ROPE_SIZE

LATENT_PANELS = LATENT_SIZE // PANEL
PANELS = LATENT_PANELS + 1
PANEL_BYTES = TILE_KEYS * ROW_BYTES
TILE_BYTES = PANELS * PANEL_BYTES
STAGES = 2
PROBS_BYTES = 128 * TILE_KEYS  # A thread has two rows' worth of a quarter of the keys.
_MESSAGE_BYTES = PROBS_BYTES + 128 * 8


class Descriptors(NamedTuple):
    latent: Descriptor
    k_rope: Descriptor


def box_of(config: LatentConfig) -> Box:
    return Box(element_type(config.dtype), 1, config.box_rows)


def describe(config: LatentConfig, args: Arguments) -> Descriptors | None:
    if not config.box_rows:
        return None
    pages = cutlass.max(args.table.pages, 1)
    rows = ptx.select(args.table.size == 0, args.keys.rows, args.table.size)
    load, box = cpasync.CopyBulkTensorTileG2SOp(), box_of(config)
    return Descriptors(
        box.describe(load, args.latent, (pages, rows, Int32(1), Int32(LATENT_SIZE))),
        box.describe(load, args.k_rope, (pages, rows, Int32(1), Int32(ROPE_SIZE))),
    )


@dataclass(frozen=True)
class Block:
    config: LatentConfig
    args: Arguments
    descriptors: Descriptors | None
    q: cute.Pointer
    keys: cute.Pointer
    message: Int32  # P and two factors for each thread, in the order of its registers.
    q_pipeline: Pipeline
    key_pipeline: Pipeline
    message_barriers: cute.Pointer

    @staticmethod
    def allocate(config: LatentConfig, args: Arguments, descriptors: Descriptors | None) -> "Block":
        shared, dtype = cutlass.memory.SmemAllocator(), element_type(config.dtype)
        q, keys = (
            cute.recast_ptr(shared.allocate(count * TILE_BYTES, byte_alignment=1024), dtype=dtype)
            for count in (1, STAGES)
        )
        return Block(
            config,
            args,
            descriptors,
            q,
            keys,
            Int32(shared.allocate(_MESSAGE_BYTES, 16).toint()),
            Pipeline.allocate(shared, 1),
            Pipeline.allocate(shared, STAGES),
            shared.allocate_array(Int64, 2 * 4),
        )

    @property
    def boxes(self) -> int:
        """A key tile has this many boxes in each panel, and a producer warp loads each."""
        return TILE_KEYS // self.config.box_rows

    def message_pipeline(self, warp: Int32 | int) -> Pipeline:
        """It joins the warps that have the same rows in the two consumer warpgroups."""
        return Pipeline(self.message_barriers + 2 * warp, 1)

    def initialize(self) -> None:
        """One thread calls this, before a block-wide barrier. Gathering threads arrive singly."""
        self.q_pipeline.initialize(4, 128)
        self.key_pipeline.initialize(8, self.boxes if self.config.box_rows else 128)
        for warp in range(4):
            self.message_pipeline(warp).initialize(1)
        cute.arch.mbarrier_init_fence()
