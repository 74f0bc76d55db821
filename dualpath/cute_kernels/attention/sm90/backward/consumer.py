"""A maths warpgroup: 64 keys against a stream of query tiles. Scores are keys by queries.

dQ needs both warpgroups' dS. It is computed one step late, when the other's has long arrived, so
the two drift apart and one's softmax falls under the other's products.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from dualpath.cute_kernels.attention.common import mask
from dualpath.cute_kernels.attention.sm90.backward.block import Block
from dualpath.cute_kernels.attention.sm90.backward.config import (
    SUM_ROW_BYTES,
    TILE_ROWS,
    WARPGROUP_KEYS,
)
from dualpath.cute_kernels.attention.sm90.backward.epilogue import store_key_gradients
from dualpath.cute_kernels.attention.sm90.backward.scheduler import Step, Unit
from dualpath.cute_kernels.attention.sm90.backward.scratch import chunk_offset
from dualpath.cute_kernels.attention.sm90.tma import Tiles
from dualpath.cute_kernels.common import ptx, wgmma
from dualpath.cute_kernels.common.panels import PANEL
from dualpath.specs.activations import LOG2_E

_SQUARE = 64 * PANEL  # operands are picked by the 64 x 64 square that they start at


class Sum(NamedTuple):
    """dK or dV: `total += registers @ rows`."""

    product: cute.TiledMma
    rows: cute.Tensor
    total: cute.Tensor

    @staticmethod
    def over(tiles: Tiles) -> "Sum":
        product = wgmma.tiled_mma(tiles.box.dtype, PANEL * tiles.panels, "registers", "columns")
        rows = wgmma.fragment_b(product, _squares(tiles, TILE_ROWS, tiles.panels, transposed=True))
        return Sum(product, rows, wgmma.accumulator(product))


def _squares(tiles: Tiles, rows: int, panels: int, transposed: bool = False) -> cute.Tensor:
    choices = (tiles.count * tiles.panels * tiles.box.elements // _SQUARE, _SQUARE)
    return wgmma.matrices(tiles.base, rows, (panels, tiles.box.elements), choices, transposed)


@dataclass(frozen=True)
class Consumer:
    block: Block
    warp: Int32  # among the maths warps
    first_key: Int32  # of this warp, within the unit
    dk: Sum | None
    dv: Sum | None

    @staticmethod
    def create(block: Block, warp: Int32, with_dk: bool, with_dv: bool) -> "Consumer":
        first_key = 16 * (warp & 3 if block.config.wide else warp)
        dk, dv = Sum.over(block.q) if with_dk else None, Sum.over(block.dout) if with_dv else None
        return Consumer(block, warp, first_key, dk, dv)

    @cute.jit
    def run(self) -> None:
        block = self.block
        # Positions in the rings: of units, of K and V tiles, and of steps.
        item, kv_item, count = Int32(0), Int32(0), Int32(0)
        unit = block.units.receive(item)
        while unit.keys > 0:
            self._clear()
            if unit.steps > 0:
                block.kv_pipeline.consumer_wait(kv_item)
                self._run_steps(unit, kv_item, count)
                block.kv_pipeline.consumer_release(kv_item)
                kv_item += 1
                count += unit.steps
            store_key_gradients(block, block.units.read(item), self.first_key, *self._totals())
            block.units.release(item)
            item += 1
            unit = block.units.receive(item)

    @cute.jit
    def _run_steps(self, unit: Unit, kv_item: Int32, first: Int32) -> None:
        step, end = Step(unit.last_tile, Int32(0)), first + unit.steps
        for count in cutlass.range(first, end, unroll=1):
            if cutlass.const_expr(self.dv is None):
                self._step(unit, step, kv_item, count, with_dq=False)
            elif (count > first) & self._owns_dq(count - 1):
                self._step(unit, step, kv_item, count, with_dq=True)
            else:
                self._step(unit, step, kv_item, count, with_dq=False)
            step = self.block.schedule.following(step)
        if cutlass.const_expr(self.dv is not None):  # noqa: SIM102 - only one test is constant
            if self._owns_dq(end - 1):
                self._finish_dq(self._start_dq(kv_item, end - 1), unit, kv_item, end - 1, later=0)

    def _step(self, unit: Unit, step: Step, kv_item: Int32, count: Int32, with_dq: bool) -> None:
        """Issues S, dP, dV, the previous step's dQ, and dK. A wait names how many may still run."""
        block, dk, dv = self.block, self.dk, self.dv
        block.q_pipeline.consumer_wait(count)
        scores = self._issue_scores(block.k, block.q, kv_item, block.q_pipeline.stage(count))
        block.dout_pipeline.consumer_wait(count)
        if dk:
            dweights = self._issue_scores(
                block.v, block.dout, kv_item, block.dout_pipeline.stage(count)
            )
        warpgroup.wait_group(1 if dk else 0)
        weights = self._weigh(scores, unit, step, count)
        if dv:
            self._issue_sum(dv, weights, block.dout, block.dout_pipeline.stage(count))
        if dk:
            warpgroup.wait_group(1 if dv else 0)
            dscores = self._share_dscores(scores, dweights, count)
        if with_dq:
            dq = self._start_dq(kv_item, count - 1)
        if dk:
            self._issue_sum(dk, dscores, block.q, block.q_pipeline.stage(count))
            cute.arch.fence_view_async_shared()
            block.ds_pipeline.producer_commit(count)
        else:
            cute.arch.sync_warp()
            block.q_pipeline.consumer_release(count)
        warpgroup.wait_group(int(with_dq) + (1 if dk else 0))
        block.dout_pipeline.consumer_release(count)
        if with_dq:
            self._finish_dq(dq, unit, kv_item, count - 1, later=1 if dk else 0)
        if dk:
            warpgroup.wait_group(0)
            block.q_pipeline.consumer_release(count)

    def _issue_scores(self, keys: Tiles, rows: Tiles, kv_item: Int32, slot: Int32) -> cute.Tensor:
        """S from K and Q, or dP from V and dO."""
        product = wgmma.tiled_mma(keys.box.dtype, TILE_ROWS)
        a = wgmma.fragment_a(product, _squares(keys, WARPGROUP_KEYS, keys.panels))
        b = wgmma.fragment_b(product, _squares(rows, TILE_ROWS, rows.panels))
        square = self._key_square(keys, kv_item, 0) + (self.first_key >> 6)
        a, b = a[None, None, None, square], b[None, None, None, slot * rows.panels]
        result = wgmma.accumulator(product)
        wgmma.gemm(product, result, a, b, PANEL * keys.panels, accumulate=False)
        return result

    def _key_square(self, tiles: Tiles, kv_item: Int32, panel: Int32) -> Int32:
        panels_before = self.block.kv_pipeline.stage(kv_item) * tiles.panels + panel
        return panels_before * (tiles.box.elements // _SQUARE)

    def _issue_sum(self, into: Sum, a: cute.Tensor, rows: Tiles, slot: Int32) -> None:
        b = into.rows[None, None, None, slot * rows.panels]
        wgmma.gemm(into.product, into.total, a, b, TILE_ROWS, accumulate=True)

    def _converted(self, values: cute.Tensor) -> cute.Tensor:
        dtype = self.block.q.box.dtype
        shape = wgmma.tiled_mma(dtype, PANEL, "registers").partition_shape_A((64, TILE_ROWS))
        operand = cute.make_rmem_tensor(shape, dtype)
        wgmma.acc_to_operand(values, operand)
        return operand

    def _statistic(self, count: Int32, first: int) -> list[Float32]:
        """The LSE or delta that goes with each of this thread's scores."""
        offset = cute.assume(first + 4 * (cute.arch.lane_idx() % 4), 4)
        layout = cute.make_layout((4, TILE_ROWS // 16), stride=(1, 16))
        values = cute.make_tensor(self.block.tile_statistics(count) + offset, layout).load()
        return [values[i // 4 * 2 + i % 2] for i in range(TILE_ROWS // 2)]

    def _weigh(self, scores: cute.Tensor, unit: Unit, step: Step, count: Int32) -> cute.Tensor:
        """Returns P. Leaves P, times the softcap's derivative, in `scores`."""
        problem, softcap = self.block.args.forward.problem, self.block.config.softcap
        to_base_2 = (problem.softcap if softcap else problem.scale) * LOG2_E
        if softcap:
            cap_scale = problem.scale * ptx.reciprocal(problem.softcap)
            for i in range(cute.size(scores)):
                scores[i] = ptx.tanh(scores[i] * cap_scale)
        self._mask(scores, unit, step)
        weights = cute.make_fragment_like(scores)
        for i, lse in enumerate(self._statistic(count, 0)):
            weights[i] = ptx.exp2(ptx.fma(scores[i], to_base_2, -lse), volatile=False)
            # A masked score is -inf, and its derivative must be 0.
            slope = cute.arch.fmax(ptx.fma(-scores[i], scores[i], 1.0), 0.0) if softcap else None
            scores[i] = weights[i] if slope is None else weights[i] * slope
        return self._converted(weights)

    @cute.jit
    def _mask(self, scores: cute.Tensor, unit: Unit, step: Step) -> None:
        """Queries past the sequence's end need no mask: their LSE is infinite."""
        problem, tokens = self.block.args.forward.problem, self.block.config.tile_tokens
        diagonal = unit.diagonal + self.first_key - step.tile * tokens
        keys = unit.keys - self.first_key
        if (diagonal + 15 > problem.right) | (diagonal + problem.left < tokens - 1) | (keys < 16):
            for row in cutlass.range_constexpr(2):
                key = cute.arch.lane_idx() // 4 + 8 * row
                end = ptx.select(key < keys, diagonal + key + problem.left + 1, 0)
                first = diagonal + key - problem.right
                mask.hide_outside(scores, row, self._column(first), self._column(end))

    def _column(self, token: Int32) -> Int32:
        config = self.block.config
        return cutlass.min(cutlass.max(token, 0), config.tile_tokens) * config.packed_heads

    def _share_dscores(
        self, weights: cute.Tensor, dweights: cute.Tensor, count: Int32
    ) -> cute.Tensor:
        """Returns dS, and writes it to shared memory for dQ."""
        block, pipeline = self.block, self.block.ds_pipeline
        for i, delta in enumerate(self._statistic(count, TILE_ROWS)):
            dweights[i] = weights[i] * (dweights[i] - delta)
        dscores = self._converted(dweights)
        words = cute.recast_tensor(dscores, Int32)
        row = pipeline.stage(count) * block.config.tile_keys + self.first_key
        pipeline.producer_acquire(count)
        wgmma.stmatrix_panel(
            block.dscores + row * PANEL, [words[i] for i in range(cute.size(words))]
        )
        return dscores

    def _owns_dq(self, count: Int32) -> cutlass.Boolean:
        """A single panel goes to the warpgroups in turn."""
        config = self.block.config
        if config.wide or config.panels > 1:
            return cutlass.Boolean(True)
        return (count & 1) == (self.warp >> 2)

    def _dq_panels(self) -> list[Int32]:
        config = self.block.config
        if config.wide or config.panels == 1:
            return [Int32(panel) for panel in range(config.panels)]
        return [self.warp >> 2]

    def _start_dq(self, kv_item: Int32, count: Int32) -> cute.Tensor:
        self.block.ds_pipeline.consumer_wait(count)
        return self._issue_dq(kv_item, count, self._dq_panels()[0])

    def _issue_dq(self, kv_item: Int32, count: Int32, panel: Int32) -> cute.Tensor:
        block, keys = self.block, self.block.config.tile_keys
        product = wgmma.tiled_mma(block.k.box.dtype, PANEL, "columns", "columns")
        slots = (block.config.dscore_slots, keys * PANEL)
        a = wgmma.fragment_a(
            product, wgmma.matrices(block.dscores, keys, (1, 0), slots, transposed=True)
        )
        b = wgmma.fragment_b(product, _squares(block.k, keys, 1, transposed=True))
        a = a[None, None, None, block.ds_pipeline.stage(count)]
        b = b[None, None, None, self._key_square(block.k, kv_item, panel)]
        dq = wgmma.accumulator(product)
        wgmma.gemm(product, dq, a, b, keys, accumulate=False)
        return dq

    def _finish_dq(
        self, dq: cute.Tensor, unit: Unit, kv_item: Int32, count: Int32, later: int
    ) -> None:
        """Hands each panel to a writer. `later` products were issued after the first panel's."""
        block, panels = self.block, self._dq_panels()
        lane = cute.arch.lane_idx()
        row = (self.warp & 3) * 16 + lane // 4
        first_chunk = chunk_offset(unit.q_start * block.config.packed_heads + row, Int32(0))
        offset = row * SUM_ROW_BYTES + first_chunk + lane % 4 * 8
        for index, panel in enumerate(panels):
            if index:
                dq = self._issue_dq(kv_item, count, panel)
            item = count * block.config.panels + panel
            block.dq_pipeline.producer_acquire(item)
            warpgroup.wait_group(later)
            words, target = cute.recast_tensor(dq, Int32), block.staged_panel(item) + offset
            for i in range(0, cute.size(words), 2):
                chunk, lower = i // 4, i // 2 % 2
                address = (target ^ chunk % 4 * 32) + chunk // 4 * 128 + lower * 8 * SUM_ROW_BYTES
                ptx.store_shared(address, [words[i], words[i + 1]])
            cute.arch.fence_view_async_shared()
            block.dq_pipeline.producer_commit(item)
        block.ds_pipeline.consumer_release(count)

    def _clear(self) -> None:
        for gradient in filter(None, (self.dk, self.dv)):
            gradient.total.fill(0.0)

    def _totals(self) -> list[cute.Tensor | None]:
        return [gradient.total if gradient else None for gradient in (self.dk, self.dv)]
