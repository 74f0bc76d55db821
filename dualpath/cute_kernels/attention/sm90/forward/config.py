"""Tile shapes and pipeline depths of the Hopper forward kernel. Imports no DSL."""

import dataclasses
import functools
import math
from dataclasses import dataclass

import torch

from dualpath.cute_kernels.common.limits import HOPPER_TILE_BYTES
from dualpath.specs import sequence_scales
from dualpath.specs.attention_metadata import head_packs
from dualpath.specs.buffers import round_up

LARGEST_HEAD_DIM = 256  # of one warpgroup
WARPGROUP_ROWS = 64
TRANSPOSED_KEYS = 64  # in a panel of transposed FP8 values
_ROW_BYTES = 128
_NARROW_KEYS = 80
WIDE_WINDOW = 400


@dataclass(frozen=True)
class ForwardConfig:
    """Everything that is fixed at compile time."""

    dtype: torch.dtype
    out_dtype: torch.dtype
    microscaled: bool
    narrow_heads: int  # query heads of one KV head that may share a tile; see `Packing`
    wide_heads: int
    softcap: bool
    head_dim: int  # of one warpgroup, rounded up; TMA pads the true size with zeros
    head_dim_v: int
    live_panels: tuple[int, int]  # of a whole key and value: those that hold any feature
    tile_keys: int
    warpgroups: int = 2
    sharers: int = 1  # warpgroups that have the same rows, and divide the features among them
    q_slots: int = 1  # per warpgroup. With two, a unit starts while the one before it ends.
    held_features: int = 0  # of Q, kept in registers to spare shared memory's bandwidth
    kv_slots: int = 2
    raw_slots: tuple[int, int] = (0, 0)  # for 8-bit K and V tiles that wait to be converted
    staging_panels: int = 1  # of output, that a warp stages at once
    take_turns: bool = True
    page_rows: int = 0  # the most keys that one copy takes from a page; 0: not paged

    @property
    def fp8(self) -> bool:
        """The products are in FP8."""
        return self.dtype.itemsize == 1 and not self.microscaled

    @property
    def decoders(self) -> int:
        """Warpgroups that decode tiles."""
        return 2 * self.microscaled

    @property
    def tile_rows(self) -> int:
        return WARPGROUP_ROWS * self.warpgroups // self.sharers

    @property
    def panels(self) -> int:
        """Of a warpgroup's Q or K, as they are loaded."""
        return _panels(self.head_dim, self.dtype)

    @property
    def panels_v(self) -> int:
        return _panels(self.head_dim_v, self.dtype)

    @property
    def panels_out(self) -> int:
        return _panels(self.head_dim_v, self.out_dtype)

    @property
    def key_alignment(self) -> int:
        return sequence_scales.BLOCK if self.microscaled else self.page_rows or 1

    @property
    def carry_bytes(self) -> int:
        return 2 * self.tile_rows * self.head_dim_v if self.fp8 else 0

    @property
    def exchange_bytes(self) -> int:
        return 4 * WARPGROUP_ROWS * self.tile_keys * self.sharers if self.sharers > 1 else 0

    @property
    def tile_bytes(self) -> int:
        panels = self.panels * (1 + self.microscaled)
        v_row_bytes = round_up(self.tile_keys, TRANSPOSED_KEYS) if self.fp8 else 2 * self.tile_keys
        v_rows = round_up(self.head_dim_v, 64)
        slot = self.tile_keys * panels * _ROW_BYTES + v_rows * v_row_bytes
        rows = self.warpgroups * WARPGROUP_ROWS * (self.q_slots * panels + self.staging_panels)
        rows += self.tile_keys * (
            self.raw_slots[0] * self.panels + self.raw_slots[1] * self.panels_v
        )
        tiles = rows * _ROW_BYTES + self.sharers * self.kv_slots * slot
        return tiles + self.carry_bytes + self.exchange_bytes

    @property
    def piece_warps(self) -> int:
        """A piece has the rows of one warpgroup."""
        return 4 * self.sharers

    @property
    def piece_words(self) -> int:
        """Of a slot: each warp's two counters, and each thread's output, peaks and totals."""
        return self.piece_warps * (2 + 32 * (self.head_dim_v // 2 + 4))


def _panels(columns: int, dtype: torch.dtype) -> int:
    return -(-columns * dtype.itemsize // _ROW_BYTES)


@functools.cache
def choose(
    dtype: torch.dtype,
    head_dim: int,
    head_dim_v: int,
    group: int,
    softcap: bool,
    out_dtype: torch.dtype | None = None,
    microscaled: bool = False,
    page_size: int = 0,
    window: int = WIDE_WINDOW,
) -> ForwardConfig:
    """A query sees up to `window` keys. From `WIDE_WINDOW` on, their number makes no difference."""
    sizes = (round_up(head_dim, 32), round_up(head_dim_v, 64))
    # Between one panel and two, a product narrower than its panels pays.
    if dtype.itemsize == 2 and 64 < max(head_dim, head_dim_v) <= 128:
        sizes = (round_up(head_dim, 16), round_up(max(head_dim_v, 64), 16))
    kind = (dtype, out_dtype or dtype, microscaled, *head_packs(group), softcap)
    live_panels = _panels(head_dim, dtype), _panels(head_dim_v, dtype)
    config = ForwardConfig(*kind, *sizes, live_panels, tile_keys=128)
    config = _for_8_bits(config) if dtype.itemsize == 1 else _for_16_bits(config)
    if dtype.itemsize == 2 and max(sizes) <= 128 and not page_size:
        config = _for_window(config, window)
    page_rows = math.gcd(page_size, config.tile_keys) if page_size else 0
    candidates = (
        dataclasses.replace(config, page_rows=page_rows, staging_panels=panels)
        for panels in range(config.panels_out, 0, -1)
    )
    return next(each for each in candidates if each.tile_bytes <= HOPPER_TILE_BYTES)


def _for_16_bits(config: ForwardConfig) -> ForwardConfig:
    """A third warpgroup fills the softmax's stalls, wherever the registers allow one.

    Beside the output, they hold a tile's scores and the previous tile's weights.
    """
    largest, vary = max(config.head_dim, config.head_dim_v), dataclasses.replace
    if largest > LARGEST_HEAD_DIM:
        half, half_v = (round_up(size, 128) // 2 for size in (config.head_dim, config.head_dim_v))
        config = vary(config, head_dim=half, head_dim_v=half_v, held_features=min(half, 192))
        return vary(config, tile_keys=32, sharers=2, take_turns=False)
    if largest <= 64:
        return vary(config, tile_keys=96, warpgroups=3, q_slots=3, kv_slots=5)
    if largest <= 128:
        return vary(config, tile_keys=96 if largest <= 112 else 80, warpgroups=3, q_slots=2)
    if largest <= 192 and config.head_dim_v <= 128:
        return vary(config, tile_keys=80, warpgroups=3)
    most_keys = {64: 128, 128: 128, 192: 96, 256: 64}[config.head_dim_v]
    candidates = (vary(config, tile_keys=keys) for keys in range(most_keys, 0, -32))
    return next(each for each in candidates if each.tile_bytes <= HOPPER_TILE_BYTES)


def _for_window(config: ForwardConfig, window: int) -> ForwardConfig:
    """Narrower tiles, if a unit's keys take no more of them."""
    keys = window + config.tile_rows // config.wide_heads - 1
    as_few = -(-keys // _NARROW_KEYS) == -(-keys // config.tile_keys)
    return dataclasses.replace(config, tile_keys=_NARROW_KEYS) if as_few else config


def _for_8_bits(config: ForwardConfig) -> ForwardConfig:
    # A decoder's threads divide a tile in powers of two.
    head_dim_v = 1 << (config.head_dim_v - 1).bit_length()
    small, narrow = max(config.head_dim, head_dim_v) <= 128, head_dim_v <= 128
    vary = functools.partial(dataclasses.replace, config, head_dim_v=head_dim_v)
    if config.microscaled:
        keys = 128 if small else 64 if narrow else 32
        return vary(tile_keys=keys, raw_slots=(1, 1), take_turns=small)
    if small:
        return vary(tile_keys=96, warpgroups=3, q_slots=2, raw_slots=(0, 3))
    if narrow:
        return vary(tile_keys=96, warpgroups=3, raw_slots=(0, 2))
    return vary(tile_keys=64, raw_slots=(0, 2))
