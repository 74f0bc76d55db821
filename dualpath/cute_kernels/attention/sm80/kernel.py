"""Attention forward on warp-wide MMA, for sm_8x and sm_12x: persistent blocks of equal warps."""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from dualpath.cute_kernels.attention.common.arguments import Arguments, Serving
from dualpath.cute_kernels.attention.common.metadata import Metadata, SetupKernel
from dualpath.cute_kernels.attention.common.padding import clear_padding
from dualpath.cute_kernels.attention.common.scheduler import Cursor, Schedule, Unit, claim
from dualpath.cute_kernels.attention.common.split_kv import COUNTERS
from dualpath.cute_kernels.attention.sm80.config import BAND_ROWS, PIECE_BANDS, ForwardConfig
from dualpath.cute_kernels.attention.sm80.mainloop import Warp
from dualpath.cute_kernels.attention.sm80.rows import Band
from dualpath.cute_kernels.attention.sm80.tiles import Queries, Tile, packing_of
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.jit.placeholders import placeholder
from dualpath.cute_kernels.jit.target import traced
from dualpath.specs.attention import SMALLEST_PAGE
from dualpath.specs.attention_metadata import L2_BYTES_IN_USE
from dualpath.specs.buffers import round_up

# The unit after a short one is claimed while that one's operands load. After a long one it is
# claimed late, so that it can go to a block that frees up sooner.
_SHORT_KEYS = 512
# The token count of a unit with nothing to do, during which the next one is claimed.
_PAUSE = -1
# A warp is less than two units behind the one that claims, which writes one unit ahead.
_UNIT_SLOTS = 4
_UNIT_BYTES = round_up(4 * len(Unit._fields), 16)


@dataclass(frozen=True)
class Units:
    """The block's recent units and its cursor. They stay in shared memory, to spare registers."""

    base: Int32

    @staticmethod
    def allocate(shared: Any) -> "Units":
        size = _UNIT_SLOTS * _UNIT_BYTES + 4 * len(Cursor._fields)
        return Units(Int32(shared.allocate(size, 16).toint()))

    def begin(self) -> None:
        """For one thread, before a block-wide barrier."""
        self._write(Int32(0), _pause(), Cursor(Int32(0), Int32(0)))

    def read(self, item: Int32) -> Unit:
        places = range(0, _UNIT_BYTES, 16)
        words = [word for i in places for word in ptx.load_shared(self._slot(item) + i, 16)]
        # Those that steer loops are made known to be uniform.
        return Unit(*map(cute.arch.make_warp_uniform, words[:3]), *words[3 : len(Unit._fields)])

    @cute.jit
    def write_next(self, item: Int32, keys: Int32, schedule: Schedule) -> None:
        """For one warp. `item` is the unit under way, and `keys` are its keys."""
        unit, cursor = _pause(), Cursor(*ptx.load_shared(self._cursor(), 8))
        if keys <= _SHORT_KEYS:
            unit, cursor = claim(Metadata.of(schedule.args), cursor, Unit, schedule.describe)
        cute.arch.sync_warp()
        if cute.arch.lane_idx() == 0:
            self._write(item + 1, unit, cursor)

    def _write(self, item: Int32, unit: Unit, cursor: Cursor) -> None:
        for i in range(0, len(unit), 4):
            ptx.store_shared(self._slot(item) + 4 * i, [Int32(word) for word in unit[i : i + 4]])
        ptx.store_shared(self._cursor(), cursor)

    def _slot(self, item: Int32) -> Int32:
        return self.base + (item & (_UNIT_SLOTS - 1)) * _UNIT_BYTES

    def _cursor(self) -> Int32:
        return self.base + _UNIT_SLOTS * _UNIT_BYTES


def _pause() -> Unit:
    unit: Unit = placeholder(Unit)
    return unit._replace(tokens=Int32(_PAUSE))


@dataclass(frozen=True)
class ForwardKernel:
    config: ForwardConfig

    @cute.jit
    def __call__(self, args: Arguments, serving: Serving, stream: CUstream) -> None:
        config = self.config
        SetupKernel(
            packing_of(config),
            PIECE_BANDS * BAND_ROWS,
            COUNTERS * PIECE_BANDS,
            config.paged,
        ).launch(args, stream, serving)
        self.attention_forward_mma(args, serving).launch(
            grid=[args.blocks, 1, 1],
            block=[32 * config.warps, 1, 1],
            min_blocks_per_mp=config.blocks_per_sm,
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=traced().overlaps_launches,
        )

    @cute.kernel
    def attention_forward_mma(self, args: Arguments, serving: Serving) -> None:
        config, shared = self.config, cutlass.memory.SmemAllocator()
        index = cute.arch.thread_idx()[0] >> 5
        warp, units = self._warp(shared, args, serving, index), Units.allocate(shared)
        schedule = self._schedule(args, serving)
        if cute.arch.thread_idx()[0] == 0:
            units.begin()
        ptx.griddepcontrol_wait()
        cute.arch.sync_threads()

        item = Int32(0)
        unit = units.read(item)
        while unit.tokens != 0:
            if unit.keys > 0:
                warp.keys.start_load(unit, Int32(0))
            warp.queries.load(args, unit, warp.first_row)
            # The last warp is the likeliest to have no rows.
            if index == config.warps - 1:
                units.write_next(item, unit.keys, schedule)
            warp.attend(unit)
            warp.finish(units.read(item))
            item += 1
            unit = units.read(item)
        if index == 0:
            clear_padding(args, Metadata.of(args), config.out_dtype.itemsize)

    def _warp(self, shared: Any, args: Arguments, serving: Serving, index: Int32) -> Warp:
        config, first_band = self.config, index * self.config.bands
        keys, values = (
            Tile.allocate(shared, config, args, serving.table, x) for x in (False, True)
        )
        bands = [Band.create(config, args, serving, first_band + i) for i in range(config.bands)]
        queries = Queries.allocate(shared, config)
        return Warp(config, args, first_band * BAND_ROWS, queries, keys, values, tuple(bands))

    def _schedule(self, args: Arguments, serving: Serving) -> Schedule:
        config = self.config
        return Schedule(
            args,
            packing_of(config),
            L2_BYTES_IN_USE // (config.dtype.itemsize * (config.head_dim + config.head_dim_v)),
            config.tile_keys,
            SMALLEST_PAGE if config.paged else 1,
            serving.scaling if config.fp8 else None,
            False,
        )


def entry_point(config: ForwardConfig) -> tuple[Any, ...]:
    """The function to compile and the arguments to compile it against."""
    arguments = placeholder(Arguments), placeholder(Serving)
    return ForwardKernel(config), *arguments, cute.runtime.make_fake_stream()
