"""The warp that issues every MMA.

A *step* is one warpgroup's rows against one key tile. Steps alternate between the two buffers of
scores, and between the warpgroups if both have rows. The order is QK 0, QK 1, PV 0, QK 2, PV 1 and
so on, so the tensor cores work on one step while the next is in its softmax. They run MMAs in the
order of issue, which is what lets QK 2 overwrite the P that PV 0 reads.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, cute

from dualpath.cute_kernels.attention.common.scheduler import WorkTile
from dualpath.cute_kernels.attention.sm100.block import (
    OUTPUT_COLUMN,
    PROBS_BYTES,
    REGION_COLUMNS,
    SCALE_COLUMN,
    Block,
    Stages,
)
from dualpath.cute_kernels.attention.sm100.config import SCORE_BUFFERS
from dualpath.cute_kernels.common import ptx, tcgen05
from dualpath.cute_kernels.common.control import when
from dualpath.cute_kernels.common.integers import divide_up
from dualpath.cute_kernels.common.tcgen05 import Gemm, Panels, Scales


class Counts(NamedTuple):
    """How many Q tiles and key tiles have gone by. The first warpgroup has had all of them."""

    q_tiles: Int32
    key_tiles: Int32
    second_key_tiles: Int32  # The second warpgroup has had this many.


class Step(NamedTuple):
    warpgroup: Int32
    buffer: Int32
    tile: Int32  # The key tile's number in the pass.
    q_count: Int32
    kv_count: Int32
    score_count: Int32
    releases_kv: Boolean  # No other warpgroup has yet to use the key tile.


def _step(index: Int32, last_warpgroup: Int32, counts: Counts) -> Step:
    warpgroup, tile = index & last_warpgroup, index >> last_warpgroup
    return Step(
        warpgroup=warpgroup,
        buffer=index & (SCORE_BUFFERS - 1),
        tile=tile,
        q_count=counts.q_tiles + warpgroup,
        kv_count=counts.key_tiles + tile,
        score_count=ptx.select(warpgroup == 0, counts.key_tiles, counts.second_key_tiles) + tile,
        releases_kv=warpgroup == last_warpgroup,
    )


@dataclass(frozen=True)
class MmaWarp:
    block: Block
    memory: Int32  # The address of tensor memory.

    def run(self) -> None:
        self.block.work_tiles.for_each(self._process, Counts(Int32(0), Int32(0), Int32(0)))

    @cute.jit
    def _process(self, work: WorkTile, counts: Counts) -> Counts:
        config, last_warpgroup = self.block.config, self.block.last_warpgroup(work)
        q_tiles, key_tiles, second_key_tiles = counts
        tiles = divide_up(work.keys, config.tile_keys)
        steps = tiles << last_warpgroup
        for value_pass in cutlass.range(config.passes, unroll=1):
            before = Counts(q_tiles, key_tiles, second_key_tiles)
            for index in cutlass.range(steps + SCORE_BUFFERS, unroll=1):
                if index >= SCORE_BUFFERS:
                    self._issue_pv(_step(index - SCORE_BUFFERS, last_warpgroup, before))
                if index < steps:
                    step = _step(index, last_warpgroup, before)
                    self._issue_qk(
                        step,
                        first=(step.tile == 0) & (value_pass == 0),
                        last=(step.tile == tiles - 1) & (value_pass == config.passes - 1),
                    )
            key_tiles += tiles
            second_key_tiles += tiles * last_warpgroup
        q_tiles += ptx.select(tiles > 0, last_warpgroup + 1, 0)
        return Counts(q_tiles, key_tiles, second_key_tiles)

    def _issue_qk(self, step: Step, first: Boolean, last: Boolean) -> None:
        block, config = self.block, self.block.config
        q, k, gemm = block.q, block.k, Gemm(config.dtype, config.dtype, config.tile_keys)
        when(first, lambda: self._wait_q(step.q_count))
        for i, panels in enumerate(config.k_chunks):
            count = step.kv_count * len(config.k_chunks) + i
            features = range(config.head_dim)[panels.start * config.panel_features :]
            queries = q.address(step.q_count) + panels.start * q.tiles.panel_bytes
            k.pipeline.consumer_wait(count)
            with cute.arch.elect_one():
                gemm.issue(
                    self.memory + step.buffer * REGION_COLUMNS,
                    Panels(queries, q.tiles.panel_bytes),
                    Panels(k.address(count), k.tiles.panel_bytes),
                    min(len(features), len(panels) * config.panel_features),
                    accumulate=i > 0,
                    scales=self._scales(q.atom(step.q_count), k, count),
                )
                self._release_if(step.releases_kv, k, count)
        with cute.arch.elect_one():
            self._release_if(last, q, step.q_count)
            tcgen05.commit(block.scores(step.warpgroup).full_barrier(step.score_count))

    def _issue_pv(self, step: Step) -> None:
        block, config = self.block, self.block.config
        v, gemm = block.v, Gemm(config.probs_dtype, config.dtype, config.slice_features)
        probs: Panels | Int32 = self.memory + step.buffer * REGION_COLUMNS
        if config.microscaled:
            probs = Panels(block.probs + step.buffer * PROBS_BYTES, PROBS_BYTES)
        for i in range(config.slices_per_pass):
            count = step.kv_count * config.slices_per_pass + i
            v.pipeline.consumer_wait(count)
            if i == 0:  # P usually comes after V, so it is waited for last.
                self._wait_probs(step)
            with cute.arch.elect_one():
                gemm.issue(
                    self.memory + OUTPUT_COLUMN + (step.warpgroup + i) * REGION_COLUMNS,
                    probs,
                    Panels(v.address(count), v.tiles.panel_bytes, mn_major=True),
                    config.tile_keys,
                    accumulate=step.tile > 0,
                    scales=self._scales(Int32(0), v, count),
                )
                self._release_if(step.releases_kv, v, count)
        with cute.arch.elect_one():
            tcgen05.commit(block.output_barriers + step.warpgroup)

    def _wait_probs(self, step: Step) -> None:
        """Waits for the step's release, as acquiring its stage for a later step would."""
        self.block.scores(step.warpgroup).producer_acquire(step.score_count + SCORE_BUFFERS)
        tcgen05.fence_after_sync()

    def _wait_q(self, count: Int32) -> None:
        q = self.block.q
        q.pipeline.consumer_wait(count)
        if self.block.config.microscaled:
            with cute.arch.elect_one():
                self._copy_scales(q.atom(count), q.tiles.panels)
                # P's scales wait until now, or a block without work would end with a copy pending.
                when(count == 0, lambda: self._copy_scales(Int32(0), 1))

    def _release_if(self, condition: Boolean, stages: Stages, count: Int32) -> None:
        when(condition, lambda: tcgen05.commit(stages.pipeline.empty_barrier(count)))

    def _scales(self, a_atom: Int32, b: Stages, count: Int32) -> Scales | None:
        """Copies B's scales to tensor memory. A's are there already."""
        if not self.block.config.microscaled:
            return None
        self._copy_scales(b.atom(count), b.tiles.panels)
        return Scales(self._atom_columns(a_atom), self._atom_columns(b.atom(count)))

    def _copy_scales(self, first: Int32, atoms: int) -> None:
        for i in range(atoms):
            tcgen05.copy_scales(self._atom_columns(first + i), self.block.atom_address(first + i))

    def _atom_columns(self, atom: Int32) -> Int32:
        """Each atom has columns of its own, so they are free whenever its stage is."""
        return self.memory + SCALE_COLUMN + atom * tcgen05.SCALE_COLUMNS
