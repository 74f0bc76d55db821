"""Tile shapes and pipeline depths of the Blackwell forward kernel. Imports no DSL."""

import dataclasses
import functools
from dataclasses import dataclass

import torch

from dualpath.cute_kernels.attention.common.page_rows import GATHERED, page_rows_of
from dualpath.cute_kernels.common.limits import BLACKWELL_TILE_BYTES, ROW_BYTES
from dualpath.specs import sequence_scales
from dualpath.specs.attention import PLAIN, Features
from dualpath.specs.attention_metadata import head_packs
from dualpath.specs.buffers import ceil_div, round_up

WARP_ROWS, WARPGROUP_ROWS = 32, 128
SPLIT_WARPS = 2  # A KV split has only the rows of this many warps.
SCORE_BUFFERS = 2

# Spare shared memory goes to these, in this order, wherever one more fits.
_EXTRAS = (
    *("staging_panels", "k_stages", "v_stages", "q_stages", "q_stages"),
    *("staging_panels", "k_stages", "v_stages"),
)


@dataclass(frozen=True)
class ForwardConfig:
    """Everything that is fixed at compile time.

    A *slice* is as many of V's features as one MMA takes. Tensor memory holds two slices of output.
    With more than that, a work tile goes over its keys in several *passes*.
    """

    dtype: torch.dtype
    out_dtype: torch.dtype
    microscaled: bool
    narrow_heads: int  # Query heads of one KV head that may share a tile. See `Packing`.
    wide_heads: int
    softcap: bool
    head_dim: int  # It is rounded up. TMA pads the true size with zeros.
    panels_v: int
    tile_keys: int = 128
    q_stages: int = 1  # A stage holds one warpgroup's rows.
    k_stages: int = 2
    v_stages: int = 2  # A stage holds one slice.
    staging_panels: int = 0  # Panels of output that a warp stages at once. 0 stores from registers.
    page_rows: int = 0  # See `page_rows_of`.
    features: Features = PLAIN

    @property
    def box_keys(self) -> int:
        """The keys in one TMA box of K or V."""
        return self.page_rows if self.page_rows > GATHERED else self.tile_keys

    @property
    def fp8(self) -> bool:
        """Says whether the operands are FP8 with FP32 descales."""
        return self.dtype.itemsize == 1 and not self.microscaled

    @property
    def probs_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.dtype.itemsize == 1 else self.dtype

    @property
    def panel_features(self) -> int:
        return ROW_BYTES // self.dtype.itemsize

    @property
    def panels(self) -> int:
        return ceil_div(self.head_dim, self.panel_features)

    @property
    def slice_panels(self) -> int:
        return min(self.panels_v, self.dtype.itemsize)

    @property
    def slice_features(self) -> int:
        return self.slice_panels * self.panel_features

    @property
    def slices_per_pass(self) -> int:
        """MXFP8's scales take the place of a second slice."""
        return 2 if self.panels_v > self.slice_panels and not self.microscaled else 1

    @property
    def passes(self) -> int:
        return ceil_div(self.panels_v, self.slice_panels * self.slices_per_pass)

    @property
    def warpgroups(self) -> int:
        """Softmax warpgroups. A second needs room for its output, and for its Q."""
        return 2 if self.slices_per_pass == 1 and not self.microscaled and self.panels <= 3 else 1

    @property
    def tile_rows(self) -> int:
        return WARPGROUP_ROWS * self.warpgroups

    @property
    def k_stage_panels(self) -> int:
        """Two warpgroups use a key tile in turn, so it must then fit one stage."""
        return self.panels if self.warpgroups == 2 else min(self.panels, 2)

    @property
    def k_chunks(self) -> list[range]:
        """The panels of a key tile that each stage takes."""
        panels, size = range(self.panels), self.k_stage_panels
        return [panels[first : first + size] for first in panels[::size]]

    @property
    def key_alignment(self) -> int:
        return sequence_scales.TILE if self.microscaled else self.page_rows or 1

    @property
    def scale_atoms(self) -> int:
        """MXFP8 has an atom of scales for each panel of each stage, and one for P."""
        return self.microscaled * (
            (self.q_stages + self.k_stages) * self.panels + self.v_stages + 1
        )

    @property
    def tile_bytes(self) -> int:
        rows = WARPGROUP_ROWS * (self.q_stages * self.panels + SCORE_BUFFERS * self.microscaled)
        rows += self.tile_rows * self.staging_panels
        rows += self.tile_keys * (
            self.k_stages * self.k_stage_panels + self.v_stages * self.slice_panels
        )
        return rows * ROW_BYTES + self.scale_atoms * sequence_scales.ATOM_BYTES

    @property
    def split_warps(self) -> int:
        """Each slice of a warp's rows is merged on its own."""
        return SPLIT_WARPS * self.passes * self.slices_per_pass

    @property
    def split_slot_words(self) -> int:
        """Words per split-KV slot: each warp's counters, and each thread's output and state."""
        return self.split_warps * (2 + 32 * (self.slice_features + 4))


@functools.cache
def choose(
    dtype: torch.dtype,
    head_dim: int,
    head_dim_v: int,
    group: int,
    softcap: bool,
    out_dtype: torch.dtype,
    microscaled: bool,
    page_size: int,
    features: Features = PLAIN,
) -> ForwardConfig:
    sizes = round_up(head_dim, 32), ceil_div(head_dim_v * dtype.itemsize, ROW_BYTES)
    config = ForwardConfig(dtype, out_dtype, microscaled, *head_packs(group), softcap, *sizes)
    config = dataclasses.replace(config, q_stages=config.warpgroups)
    if config.tile_bytes > BLACKWELL_TILE_BYTES:
        config = dataclasses.replace(config, tile_keys=96)
    out_panels = config.slice_features * out_dtype.itemsize // ROW_BYTES
    for name in _EXTRAS:
        larger = dataclasses.replace(config, **{name: getattr(config, name) + 1})
        if larger.tile_bytes <= BLACKWELL_TILE_BYTES and larger.staging_panels <= out_panels:
            config = larger
    page_rows = page_rows_of(page_size, config.tile_keys, features)
    return dataclasses.replace(config, page_rows=page_rows, features=features)
