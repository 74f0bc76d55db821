"""Tile shapes and pipeline depths of the Hopper forward kernel. Imports no DSL."""

import dataclasses
import functools
from dataclasses import dataclass

import torch

from dualpath.cute_kernels.attention.common.page_rows import GATHERED, page_rows_of
from dualpath.cute_kernels.common.limits import HOPPER_TILE_BYTES, ROW_BYTES
from dualpath.specs import sequence_scales
from dualpath.specs.attention import PLAIN, Features
from dualpath.specs.attention_metadata import head_packs
from dualpath.specs.buffers import round_up

LARGEST_HEAD_DIM = 256  # The most features that one warpgroup can take.
WARPGROUP_ROWS = 64
TRANSPOSED_KEYS = 64  # Keys per panel of transposed FP8 values.
_NARROW_KEYS = 80
WIDE_WINDOW = 400


@dataclass(frozen=True)
class ForwardConfig:
    """Everything that is fixed at compile time."""

    dtype: torch.dtype
    out_dtype: torch.dtype
    microscaled: bool
    narrow_heads: int  # Query heads of one KV head that may share a tile. See `Packing`.
    wide_heads: int
    softcap: bool
    head_dim: int  # Features per warpgroup, rounded up. TMA pads the true size with zeros.
    head_dim_v: int
    live_panels_k: int  # Panels of a whole key that hold any feature.
    live_panels_v: int
    tile_keys: int
    warpgroups: int = 2
    feature_splits: int = 1  # Warpgroups that share their rows and divide the features among them.
    # Stages per warpgroup. With two, a work tile starts while the previous one ends.
    q_stages: int = 1
    # Features of Q kept in registers, to spare shared memory's bandwidth.
    q_register_features: int = 0
    kv_stages: int = 2
    raw_k_stages: int = 0  # Stages for 8-bit tiles that wait to be converted.
    raw_v_stages: int = 0
    staging_panels: int = 1  # Panels of output that a warp stages at once.
    ping_pong: bool = True
    page_rows: int = 0  # See `page_rows_of`.
    features: Features = PLAIN

    @property
    def box_keys(self) -> int:
        """The keys in one TMA box of K or V."""
        return self.page_rows if self.page_rows > GATHERED else self.tile_keys

    @property
    def fp8(self) -> bool:
        """Says whether the MMAs are in FP8."""
        return self.dtype.itemsize == 1 and not self.microscaled

    @property
    def transposers(self) -> int:
        """The number of producer warps that transpose V. One alone would keep the MMAs waiting."""
        return 2 * self.fp8

    @property
    def decoders(self) -> int:
        """The number of warpgroups that decode MXFP8 tiles."""
        return 2 * self.microscaled

    @property
    def tile_rows(self) -> int:
        return WARPGROUP_ROWS * self.warpgroups // self.feature_splits

    @property
    def panels(self) -> int:
        """Panels in a warpgroup's Q or K, as they are loaded."""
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
        if self.feature_splits == 1:
            return 0
        return 4 * WARPGROUP_ROWS * self.tile_keys * self.feature_splits

    @property
    def tile_bytes(self) -> int:
        panels = self.panels * (1 + self.microscaled)
        v_row_bytes = round_up(self.tile_keys, TRANSPOSED_KEYS) if self.fp8 else 2 * self.tile_keys
        v_rows = round_up(self.head_dim_v, 64)
        stage = self.tile_keys * panels * ROW_BYTES + v_rows * v_row_bytes
        rows = self.warpgroups * WARPGROUP_ROWS * (self.q_stages * panels + self.staging_panels)
        rows += self.tile_keys * (
            self.raw_k_stages * self.panels + self.raw_v_stages * self.panels_v
        )
        tiles = rows * ROW_BYTES + self.feature_splits * self.kv_stages * stage
        return tiles + self.carry_bytes + self.exchange_bytes

    @property
    def split_warps(self) -> int:
        """A KV split has only the rows of one warpgroup."""
        return 4 * self.feature_splits

    @property
    def split_slot_words(self) -> int:
        """Words per split-KV slot: each warp's counters, and each thread's output and state."""
        return self.split_warps * (2 + 32 * (self.head_dim_v // 2 + 4))


def _panels(columns: int, dtype: torch.dtype) -> int:
    return -(-columns * dtype.itemsize // ROW_BYTES)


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
    features: Features = PLAIN,
) -> ForwardConfig:
    """A query sees up to `window` keys. From `WIDE_WINDOW` on, their number makes no difference."""
    sizes = (round_up(head_dim, 32), round_up(head_dim_v, 64))
    # Between one panel and two, it pays to make the MMAs narrower than their panels.
    if dtype.itemsize == 2 and 64 < max(head_dim, head_dim_v) <= 128:
        sizes = (round_up(head_dim, 16), round_up(max(head_dim_v, 64), 16))
    kind = (dtype, out_dtype or dtype, microscaled, *head_packs(group), softcap)
    live_panels = _panels(head_dim, dtype), _panels(head_dim_v, dtype)
    config = ForwardConfig(*kind, *sizes, *live_panels, tile_keys=128, features=features)
    config = _for_8_bits(config) if dtype.itemsize == 1 else _for_16_bits(config)
    if dtype.itemsize == 2 and max(sizes) <= 128 and not page_size:
        config = _for_window(config, window)
    page_rows = page_rows_of(page_size, config.tile_keys, features)
    candidates = (
        dataclasses.replace(config, page_rows=page_rows, staging_panels=panels)
        for panels in range(config.panels_out, 0, -1)
    )
    return next(each for each in candidates if each.tile_bytes <= HOPPER_TILE_BYTES)


def _for_16_bits(config: ForwardConfig) -> ForwardConfig:
    """A third warpgroup fills the softmax's stalls, wherever the registers allow one.

    Beside the output, they must hold a tile's scores and the previous tile's P.
    """
    largest, vary = max(config.head_dim, config.head_dim_v), dataclasses.replace
    if largest > LARGEST_HEAD_DIM:
        half, half_v = (round_up(size, 128) // 2 for size in (config.head_dim, config.head_dim_v))
        config = vary(config, head_dim=half, head_dim_v=half_v, q_register_features=min(half, 192))
        return vary(config, tile_keys=32, feature_splits=2, ping_pong=False)
    if largest <= 64:
        return vary(config, tile_keys=96, warpgroups=3, q_stages=3, kv_stages=5)
    if largest <= 128:
        return vary(config, tile_keys=96 if largest <= 112 else 80, warpgroups=3, q_stages=2)
    if largest <= 192 and config.head_dim_v <= 128:
        return vary(config, tile_keys=80, warpgroups=3)
    most_keys = {64: 128, 128: 128, 192: 96, 256: 64}[config.head_dim_v]
    candidates = (vary(config, tile_keys=keys) for keys in range(most_keys, 0, -32))
    return next(each for each in candidates if each.tile_bytes <= HOPPER_TILE_BYTES)


def _for_window(config: ForwardConfig, window: int) -> ForwardConfig:
    """Picks narrower key tiles if a work tile's keys need no more of them."""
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
        return vary(tile_keys=keys, raw_k_stages=1, raw_v_stages=1, ping_pong=small)
    if small:
        return vary(tile_keys=96, warpgroups=3, q_stages=2, raw_v_stages=3)
    if narrow:
        return vary(tile_keys=96, warpgroups=3, raw_v_stages=2)
    return vary(tile_keys=64, raw_v_stages=2)
