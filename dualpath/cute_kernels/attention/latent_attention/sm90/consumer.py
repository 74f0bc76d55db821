"""The two consumer warpgroups. Each accumulates half of the output's features for all 64 rows.

The *leader* also computes the scores and the softmax. Each of its threads sends its part of P, and
the factors that rescale the output, to the same thread of the *follower*.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from dualpath.cute_kernels.attention.common.row_layout import QUADS
from dualpath.cute_kernels.attention.common.softmax import Softmax
from dualpath.cute_kernels.attention.latent_attention import rows
from dualpath.cute_kernels.attention.latent_attention.config import TILE_ROWS
from dualpath.cute_kernels.attention.latent_attention.schedule import Work, for_each_work
from dualpath.cute_kernels.attention.latent_attention.sm90.block import (
    LATENT_PANELS,
    PANELS,
    PROBS_BYTES,
    STAGES,
    Block,
)
from dualpath.cute_kernels.attention.latent_attention.sm90.config import TILE_KEYS
from dualpath.cute_kernels.common import ptx, wgmma
from dualpath.cute_kernels.common.control import either, rarely, when
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.common.panels import PANEL
from dualpath.cute_kernels.common.pipeline import Pipeline
from dualpath.specs.activations import LOG2_E
from dualpath.specs.latent_attention import LATENT_SIZE

_HALF = LATENT_SIZE // 2
_PANEL_ELEMENTS = TILE_KEYS * PANEL
_STAGES = STAGES, PANELS * _PANEL_ELEMENTS


def _warp() -> Int32:
    return cute.arch.make_warp_uniform(cute.arch.warp_idx()) & 3


def _own_row(index: int) -> Int32:
    return 16 * _warp() + cute.arch.lane_idx() // 4 + 8 * index


@dataclass(frozen=True)
class Half:
    """One warpgroup's half of the output."""

    block: Block
    first_feature: int
    pv: cute.TiledMma
    values: cute.Tensor
    probs: cute.Tensor
    acc: cute.Tensor
    messages: Pipeline

    @staticmethod
    def create(block: Block, index: int) -> "Half":
        pv = wgmma.tiled_mma(element_type(block.config.dtype), _HALF, "registers", "columns")
        panels = LATENT_PANELS // 2
        base = block.keys + index * panels * _PANEL_ELEMENTS
        values = wgmma.matrices(base, TILE_KEYS, (panels, _PANEL_ELEMENTS), _STAGES, True)
        return Half(
            block,
            index * _HALF,
            pv,
            wgmma.fragment_b(pv, values),
            wgmma.register_operand(pv, TILE_KEYS),
            wgmma.accumulator(pv),
            block.message_pipeline(_warp()),
        )

    def wait_keys(self, count: Int32) -> None:
        self.block.key_pipeline.consumer_wait(count)
        if not self.block.config.box_rows:
            cute.arch.fence_view_async_shared()

    def accumulate(self, count: Int32, factors: Sequence[Float32]) -> None:
        """Adds P V, and releases the stage."""

        def rescale() -> None:
            for row, factor in enumerate(factors):
                QUADS.scale(self.acc, row, factor)

        pipeline = self.block.key_pipeline
        rarely((factors[0] != 1.0) | (factors[1] != 1.0), rescale)
        values = self.values[None, None, None, pipeline.stage(count)]
        wgmma.gemm(self.pv, self.acc, self.probs, values, TILE_KEYS, True)
        warpgroup.wait_group(0)
        pipeline.consumer_release(count)

    def send(self, count: Int32, factors: Sequence[Float32], with_probs: bool) -> None:
        words, thread = cute.recast_tensor(self.probs, Int32), cute.arch.thread_idx()[0] & 127
        self.messages.producer_acquire(count)
        for i in range(0, cute.size(words) * with_probs, 4):
            address = self.block.message + 16 * thread + 4 * 128 * i
            ptx.store_shared(address, [words[i + j] for j in range(4)])
        address = self.block.message + PROBS_BYTES + 8 * thread
        ptx.store_shared(address, [ptx.reinterpret(factor, Int32) for factor in factors])
        self.messages.producer_commit(count)

    def receive(self, count: Int32, with_probs: bool) -> list[Float32]:
        words, thread = cute.recast_tensor(self.probs, Int32), cute.arch.thread_idx()[0] & 127
        self.messages.consumer_wait(count)
        factors = ptx.load_shared_floats(self.block.message + PROBS_BYTES + 8 * thread, 2)
        for i in range(0, cute.size(words) * with_probs, 4):
            address = self.block.message + 16 * thread + 4 * 128 * i
            for j, word in enumerate(ptx.load_shared(address, 16)):
                words[i + j] = word
        cute.arch.sync_warp()
        self.messages.consumer_release(count)
        return factors

    def store(self, work: Work, factors: Sequence[Float32], lses: Sequence[Float32] = ()) -> None:
        block = self.block
        output = rows.Output(block.args, block.config.dtype, _own_row, self.first_feature, self.acc)
        output.store(work, factors, lses)


@dataclass(frozen=True)
class Leader:
    half: Half
    softmax: Softmax
    qk: cute.TiledMma
    queries: cute.Tensor
    keys: cute.Tensor
    scores: cute.Tensor

    @staticmethod
    def create(block: Block) -> "Leader":
        qk, panels = wgmma.tiled_mma(block.q.dtype, TILE_KEYS), (PANELS, _PANEL_ELEMENTS)
        return Leader(
            Half.create(block, 0),
            Softmax.create(fp8=False),
            qk,
            wgmma.fragment_a(qk, wgmma.matrices(block.q, TILE_ROWS, panels, (1, 0))),
            wgmma.fragment_b(qk, wgmma.matrices(block.keys, TILE_KEYS, panels, _STAGES)),
            wgmma.accumulator(qk),
        )

    def run(self) -> None:
        for_each_work(self.half.block.args, self._attend, (Int32(0), Int32(0), Int32(0)))

    @cute.jit
    def _attend(self, work: Work, counts: tuple[Int32, Int32, Int32]) -> tuple[Int32, Int32, Int32]:
        """The counts are of Q tiles, key tiles and works. Each of the last two sends a message."""
        q_count, count, works = counts
        args = self.half.block.args
        self.half.acc.fill(0.0)
        self.softmax.reset()
        if work.first_key < work.end_key:
            self.half.block.q_pipeline.consumer_wait(q_count)
            cute.arch.fence_view_async_shared()
            edge = rows.first_edge(args, work, TILE_KEYS)
            for key in cutlass.range(work.first_key, work.end_key, TILE_KEYS, unroll=1):
                self._step(work, key, key >= edge, q_count, count, count + works)
                count += 1
            q_count += 1
        self._finish(work, count + works)
        return q_count, count, works + 1

    def _step(
        self,
        work: Work,
        key: Int32,
        at_edge: cutlass.Boolean,
        q_count: Int32,
        count: Int32,
        message: Int32,
    ) -> None:
        half, block, softmax, scores = self.half, self.half.block, self.softmax, self.scores
        scale_log2 = block.args.scale * LOG2_E

        def handle_edge() -> None:
            last = key + TILE_KEYS >= work.end_key
            when(last, lambda: block.q_pipeline.consumer_release(q_count))
            rows.mask(block.args, work, key, scores, _own_row)

        def multiply(stage: int) -> None:
            queries, keys = self.queries[None, None, None, 0], self.keys[None, None, None, stage]
            wgmma.gemm(self.qk, scores, queries, keys, PANELS * PANEL, False)
            warpgroup.wait_group(0)

        half.wait_keys(count)
        # With a constant stage, the descriptors of these short wgmmas stay in uniform registers.
        either(block.key_pipeline.stage(count) == 0, partial(multiply, 0), partial(multiply, 1))
        when(at_edge, handle_edge)
        softmax.row_scale.fill(1.0)
        softmax.update_row_max_by_integers(scores, scale_log2)
        softmax.exponentiate(scores, scale_log2, volatile=False)
        wgmma.acc_to_operand(scores, half.probs)
        factors = [softmax.row_scale[row] for row in softmax.rows]
        half.send(message, factors, with_probs=True)
        half.accumulate(count, factors)

    def _finish(self, work: Work, message: Int32) -> None:
        results = [self.softmax.finalize(row, Float32(-Float32.inf)) for row in self.softmax.rows]
        factors, lses = zip(*results, strict=True)
        self.half.send(message, factors, with_probs=False)
        self.half.store(work, factors, lses)


@dataclass(frozen=True)
class Follower:
    half: Half

    @staticmethod
    def create(block: Block) -> "Follower":
        return Follower(Half.create(block, 1))

    def run(self) -> None:
        for_each_work(self.half.block.args, self._attend, (Int32(0), Int32(0)))

    @cute.jit
    def _attend(self, work: Work, counts: tuple[Int32, Int32]) -> tuple[Int32, Int32]:
        count, works = counts
        self.half.acc.fill(0.0)
        for _ in cutlass.range(work.first_key, work.end_key, TILE_KEYS, unroll=1):
            self.half.wait_keys(count)
            self.half.accumulate(count, self.half.receive(count + works, with_probs=True))
            count += 1
        self.half.store(work, self.half.receive(count + works, with_probs=False))
        return count, works + 1
