"""A consumer warp. It decodes 16 rows of weights into its part of wgmma's A operand."""

import itertools
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, cute
from cutlass.cute.nvgpu import warpgroup

from dualpath.cute_kernels.common import ptx, wgmma
from dualpath.cute_kernels.common.control import either, repeat, when
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.common.integers import divide, divide_up
from dualpath.cute_kernels.common.panels import PANEL, chunk_offset, swizzled
from dualpath.cute_kernels.grouped_gemm.common import decoding
from dualpath.cute_kernels.grouped_gemm.common.tma import shared_pointer
from dualpath.cute_kernels.grouped_gemm.streaming import schedule
from dualpath.cute_kernels.grouped_gemm.streaming.schedule import Run
from dualpath.cute_kernels.grouped_gemm.streaming.sm90.block import (
    ATOM_BYTES,
    BOX,
    CONSUMER_WARPS,
    HALF,
    STAGES,
    Block,
)
from dualpath.cute_kernels.grouped_gemm.streaming.sums import Sums
from dualpath.cute_kernels.grouped_gemm.streaming.weights import Place
from dualpath.specs.scale_layout import scale_offset

_HALVES = 2


@cute.jit
def run(block: Block, warp: Int32, is_only_tile: Boolean) -> None:
    runs, count = Int32(0), Int32(0)
    if is_only_tile:
        _prefetch(block, schedule.run_of_only_tile(block.weights), warp)
    own = block.receive(runs)
    if not is_only_tile:
        _prefetch(block, own, warp)
    schedule.wait_for_tokens()
    while own.steps > 0:
        _consume(block, warp, own, runs, count, block.config.heights)
        count += own.steps
        runs += 1
        own = block.receive(runs)


def _prefetch(block: Block, run: Run, warp: Int32) -> None:
    """Brings a run's first steps to L2. That is safe even while another kernel writes them."""
    weights, features = block.weights, block.config.features
    feature = 32 * warp + ptx.lane_idx_volatile() & features - 1

    def codes() -> None:
        place = weights.place(run.start + warp)
        BOX.prefetch(block.boxes, (place.step * BOX.row_bytes, place.feature, run.tile.group))

    def scales(step: Int32) -> None:
        place = weights.place(run.start + step)
        address, size = next(weights.scale_words(run.tile.group, place, feature))
        ptx.prefetch_l2_if(size > 0, address)

    steps = cutlass.min(run.steps, block.config.prefetched_steps)
    when(warp < steps, codes)
    repeat(divide(32 * warp, features), steps, 32 * CONSUMER_WARPS // features, scales)


def _consume(
    block: Block, warp: Int32, run: Run, runs: Int32, count: Int32, heights: tuple[int, ...]
) -> None:
    """An MMA's width is part of the instruction, so each height has its own loop."""
    height, *taller = heights

    def stream() -> None:
        _Warp.create(block, warp, run, block.rows(runs), height).stream(count)
        cute.arch.sync_warp()
        block.run_pipeline.consumer_release(runs)

    if taller:
        either(
            run.tile.rows <= height,
            stream,
            lambda: _consume(block, warp, run, runs, count, tuple(taller)),
        )
    else:
        stream()


@dataclass(frozen=True)
class _Warp:
    block: Block
    run: Run
    rows: Int32
    height: int
    feature: Int32  # The thread has this row of a feature tile, and the next.
    acc: cute.Tensor
    scales: cute.Tensor  # These are the next step's, by half and then by row.

    @staticmethod
    def create(block: Block, warp: Int32, run: Run, rows: Int32, height: int) -> "_Warp":
        # With rows in this order, the lanes that read shared memory together share no bank.
        quad = ptx.lane_idx_volatile() >> 2
        feature = 16 * warp + 2 * (quad & 4 | (quad & 1) << 1 | quad >> 1 & 1)
        acc = wgmma.accumulator(_mma(block, height))
        return _Warp(block, run, rows, height, feature, acc, cute.make_rmem_tensor(4, Int32))

    @cute.jit
    def stream(self, first: Int32) -> None:
        """Methods are called through their class, or the DSL would carry the object round."""
        run, k_steps = self.run, self.block.weights.k_steps
        done = Int32(0)
        place = Place(*map(cute.arch.make_warp_uniform, self.block.weights.place(run.start)))
        _Warp._load_scales(self, place)
        while done < run.steps:
            steps = cutlass.min(k_steps - place.step, run.steps - done)
            _Warp._feature_tile(self, place, steps, first + done)
            done += steps
            place = Place(place.feature + self.block.config.features, Int32(0))

    def _feature_tile(self, place: Place, steps: Int32, first: Int32) -> None:
        self.acc.fill(0.0)
        repeat(0, steps, 1, lambda i: self._step(Place(place.feature, place.step + i), first + i))
        self._store(place, self.block.weights.k_steps - place.step - steps)

    def _load_scales(self, place: Place) -> None:
        """They come straight from global memory: their rows are too short and odd for TMA."""
        args, encoding = self.block.weights.args, self.block.config.storage.weights
        size, layout = HALF // 4 // encoding.block, encoding.scale_layout(False)
        feature = place.feature + self.feature
        first = (4 * _HALVES * place.step + (cute.arch.lane_idx() & 3)) * size
        blocks = ptx.select(feature < args.features, divide_up(args.columns, encoding.block), 0)

        def offset(line: Any, block: Any) -> Any:
            return scale_offset(layout, line, block, 0, args.columns)

        line = self.run.tile.group * args.scale_lines + feature
        address = args.scales + offset(Int64(line), Int64(first))
        for half in range(_HALVES):
            for row in range(2):
                own = address + Int64(offset(row, 4 * size * half))
                exists = first + 4 * size * half < blocks
                self.scales[2 * half + row] = _load_scale(exists, own, size)

    def _step(self, place: Place, count: Int32) -> None:
        block, loaded = self.block, [self.scales[i] for i in range(2 * _HALVES)]
        # Each word has the scales of both rows.
        scales = [ptx.prmt(loaded[i], loaded[i + 1], 0x5410) for i in (0, 2)]
        self._load_scales(block.weights.after(place))
        block.pipeline.consumer_wait(count)
        stage = block.pipeline.stage(count)
        left = block.weights.args.columns - place.step * block.config.tile_k
        self._half(stage, 0, scales[0], left)
        when(left > HALF, lambda: self._half(stage, 1, scales[1], left - HALF))
        cute.arch.sync_warp()
        block.pipeline.consumer_release(count)

    def _half(self, stage: Int32, half: int, scales: Int32, left: Int32) -> None:
        """`left` is the number of columns from its start on."""
        block, chunk = self.block, 4 * half + (cute.arch.lane_idx() & 3)
        codes = [
            ptx.load_shared(block.codes.address(stage) + chunk_offset(self.feature + i, chunk), 16)
            for i in range(2)
        ]
        mma = _mma(block, self.height)

        def multiply(panel: int) -> None:
            operand, pairs = wgmma.register_operand(mma, PANEL), range(2 * panel, 2 * panel + 2)
            self._decode(cute.recast_tensor(operand, Int32), codes, scales, pairs)
            b = self._tokens(mma)[None, None, None, (half * HALF // PANEL + panel, stage)]
            wgmma.gemm(mma, self.acc, operand, b, PANEL, True)
            warpgroup.wait_group(0)

        multiply(0)
        # This always holds. Without a branch, ptxas would decode both panels at once, run short of
        # registers, and wait for each MMA in turn.
        when(left > 2, lambda: multiply(1))

    def _tokens(self, mma: cute.TiledMma) -> cute.Tensor:
        """Its last mode picks a panel and a stage."""
        buffers, step = self.block.tokens, self.block.config.tile_k
        base = shared_pointer(mma.op.a_dtype, buffers.base)
        layout = cute.make_layout(
            ((8, self.height // 8), PANEL, (step // PANEL, STAGES)),
            stride=((PANEL, 8 * step), 1, (ATOM_BYTES // 2, buffers.bytes // 2)),
        )
        return wgmma.fragment_b(mma, cute.make_tensor(swizzled(base), layout))

    def _decode(
        self, operand: cute.Tensor, codes: list[list[Int32]], scales: Int32, pairs: range
    ) -> None:
        """Decodes those `pairs` of every word."""
        storage, dtype = self.block.config.storage, element_type(self.block.config.dtype)

        def write(decode: Any) -> None:
            for row in range(2):
                decoded = decode(codes[row], scales >> 16 * row & 0xFFFF)
                for i, (pair, word) in enumerate(itertools.product(pairs, range(4))):
                    operand[2 * i + row] = decoded[4 * word + pair]

        def any_scale(own: list[Int32], scale: Int32) -> list[Int32]:
            factors = decoding.factors_of(storage.weights, [scale], 1, dtype)
            return decoding.decode(storage, own, factors, dtype)

        if storage.weights.tensor_scale or dtype is not cutlass.BFloat16:
            write(any_scale)
        else:
            either(
                cute.arch.vote_all_sync((scales & decoding.SMALL_EXPONENTS * 0x10001) == 0),
                lambda: write(decoding.decode_small_mxfp4),
                lambda: write(any_scale),
            )

    def _store(self, place: Place, steps_left: Int32) -> None:
        run, sums = self.run, Sums(self.block.config, self.block.weights.args)
        lane, is_head = ptx.lane_idx_volatile(), place.step == 0
        feature = place.feature + self.feature
        for first in range(0, self.height, 8):
            for column in range(2):
                token, at = first + 2 * (lane & 3) + column, first // 2 + column
                values, row = [self.acc[at], self.acc[at + 2]], self._row(token)
                sums.store(token < run.tile.rows, is_head, row, token, feature, [values])
        token = ptx.thread_idx_volatile() - self.block.team.threads
        tails = divide_up(steps_left, run.share)
        sums.link(is_head & (token < run.tile.rows), self._row(token), token, place.feature, tails)

    def _row(self, token: Int32) -> Int32:
        return ptx.load_shared(self.rows + 4 * cutlass.min(token, self.run.tile.rows - 1), 4)[0]


def _load_scale(wanted: Boolean, address: Int64, size: int) -> Int32:
    """It brings the whole line to L2, since DRAM is slow on short reads."""
    load = f"setp.ne.b32 p, $1, 0; @p ld.global.L2::128B.u{8 * size} $0, [$2];"
    return ptx.asm_load(1, f"mov.b32 $0, 0; {{ .reg .pred p; {load} }}", Int32(wanted), address)[0]


def _mma(block: Block, height: int) -> cute.TiledMma:
    return wgmma.tiled_mma(element_type(block.config.dtype), height, "registers")
