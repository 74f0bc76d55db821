"""A warp of the warp-MMA kernel: its query rows against a unit's key tiles.

V loads beneath the QK product, and the next K beneath the softmax and the PV product. So each needs
one buffer, and a tile takes two barriers.
"""

import functools
import operator
from dataclasses import dataclass

import cutlass
import torch
from cutlass import Float32, Int32, cute

from dualpath.cute_kernels.attention.common.arguments import Arguments
from dualpath.cute_kernels.attention.common.mask import visible_keys
from dualpath.cute_kernels.attention.common.scheduler import Unit
from dualpath.cute_kernels.attention.common.softmax import row_maxima
from dualpath.cute_kernels.attention.sm80.config import BAND_ROWS, ForwardConfig
from dualpath.cute_kernels.attention.sm80.rows import Band
from dualpath.cute_kernels.attention.sm80.tiles import Queries, Tile, packing_of
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.control import rarely, when
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.common.mma import mma_sync

# Warps meet from different places in the code, which the block's own barrier 0 doesn't allow.
_BARRIER = 1


def _four(fragment: cute.Tensor, index: int) -> list[Float32]:
    return [fragment[4 * index + i] for i in range(4)]


def _set_four(fragment: cute.Tensor, index: int, values: list[Float32]) -> None:
    for i, value in enumerate(values, 4 * index):
        fragment[i] = value


@dataclass(frozen=True)
class Warp:
    config: ForwardConfig
    args: Arguments
    first_row: Int32
    queries: Queries
    keys: Tile
    values: Tile
    bands: tuple[Band, ...]

    @cute.jit
    def attend(self, unit: Unit) -> None:
        """The first keys must be on their way. Meets the other warps at least once."""
        tile_keys = self.config.tile_keys
        self.queries.park(unit)
        self._reset()
        begin, end = self._tiles_in_sight(unit)
        for key in cutlass.range(0, begin, tile_keys, unroll=1):
            self._step(unit, key, False)
        for key in cutlass.range(begin, end, tile_keys, unroll=1):
            self._step(unit, key, True)
        for key in cutlass.range(end, unit.keys, tile_keys, unroll=1):
            self._step(unit, key, False)
        if unit.keys == 0:
            self._meet()
        # The last step started a tile of zeros, which must not land on the next unit's keys.
        ptx.cp_async_wait_all()

    def finish(self, unit: Unit) -> None:
        for band in self.bands:
            band.finish(unit)

    def _reset(self) -> None:
        for band in self.bands:
            band.reset()

    def _tiles_in_sight(self, unit: Unit) -> tuple[Int32, Int32]:
        """The keys, in whole tiles, that this warp's rows see. For the others it only loads."""
        config, tile_keys = self.config, self.config.tile_keys
        token = packing_of(config).token(self.first_row, unit.heads)
        tokens = cutlass.min(unit.tokens - token, config.bands * BAND_ROWS // config.narrow_heads)
        first, count = visible_keys(self.args.problem, unit.diagonal + token, tokens, unit.keys)
        begin, end = divide(first, tile_keys), divide(first + count + tile_keys - 1, tile_keys)
        some = (tokens > 0) & (count > 0)
        begin, end = (ptx.select(some, tile * tile_keys, 0) for tile in (begin, end))
        return cute.arch.make_warp_uniform(begin), cute.arch.make_warp_uniform(end)

    def _meet(self) -> None:
        ptx.cp_async_wait_all()
        cute.arch.barrier(barrier_id=_BARRIER, number_of_threads=32 * self.config.warps)

    def _step(self, unit: Unit, key: Int32, in_sight: bool) -> None:
        self._meet()
        self.values.start_load(unit, key)
        if in_sight:
            self._multiply_keys()
        self._meet()
        self.keys.start_load(unit, key + self.config.tile_keys)
        if in_sight:
            self._weigh(unit, key)
            if self.config.fp8:
                self._multiply_fp8_values()
            else:
                self._multiply_values()

    def _multiply_keys(self) -> None:
        config, dtype = self.config, self.config.dtype
        for band in self.bands:
            band.scores.fill(0.0)
        for group in range(config.groups):
            queries = [
                [self.queries.operand(band, 2 * group + half) for half in range(2)]
                for band in range(config.bands)
            ]
            for pair in range(0, config.tile_keys // 8, 2):
                keys = {i: self.keys.read_keys(8 * i, group) for i in (pair, pair + 1)}
                for half in range(2):
                    for i, words in keys.items():
                        for band, a in zip(self.bands, queries, strict=True):
                            b, sums = words[2 * half : 2 * half + 2], _four(band.scores, i)
                            _set_four(band.scores, i, mma_sync(a[half], b, sums, dtype, dtype))

    def _weigh(self, unit: Unit, key: Int32) -> None:
        """Every branch comes before the exponentials, which can then mix with the PV product."""
        config, problem, bands = self.config, self.args.problem, self.bands
        descale = ptx.reinterpret(unit.logit_descale, Float32)
        factor = bands[0].softmax.factor(descale)[0]
        for band in bands:
            band.softmax.cap(band.scores, descale)
            band.softmax.scale_early(band.scores, descale)
        diagonal, keys = unit.diagonal - key, unit.keys - key

        def hide() -> None:
            for band in bands:
                tile = (diagonal, keys, unit.heads)
                hide_band = functools.partial(band.mask.apply, band.scores, *tile)
                when(band.mask.may_hide(*tile), hide_band)

        def move_peaks() -> None:
            for band in bands:
                band.softmax.move_peaks(row_maxima(band.scores), factor)
                band.softmax.correct(band.output)

        first = diagonal + packing_of(config).token(self.first_row, unit.heads)
        last = first + (config.bands * BAND_ROWS - 1) // config.narrow_heads
        seen_by_all = cutlass.min(first + problem.right + 1, keys)
        rarely((seen_by_all < config.tile_keys) | (last > problem.left), hide)
        outgrown = (band.softmax.is_outgrown(row_maxima(band.scores), factor) for band in bands)
        rarely(functools.reduce(operator.or_, outgrown), move_peaks)
        for band in bands:
            band.softmax.weigh(band.scores, factor, volatile=False)

    def _multiply_values(self) -> None:
        config, dtype = self.config, self.config.dtype
        for step in range(config.tile_keys // 16):
            weights = [band.weights(step) for band in self.bands]
            for pair in range(0, config.head_dim_v // 8, 2):
                words = self.values.read_values(16 * step, 16 * pair)
                for i, b in enumerate((words[:2], words[2:]), pair):
                    for band, a in zip(self.bands, weights, strict=True):
                        sums = mma_sync(a, b, _four(band.output, i), dtype, dtype)
                        _set_four(band.output, i, sums)

    def _multiply_fp8_values(self) -> None:
        """Ada's FP8 accumulator is short, as Hopper's is, so each tile's sum starts from zero."""
        config, steps = self.config, range(self.config.tile_keys // 32)
        weights = [[band.weights(step) for step in steps] for band in self.bands]
        for byte in range(0, config.head_dim_v, 32):
            read = [self.values.read_values(key, byte) for key in range(0, config.tile_keys, 16)]
            for i in range(4):
                # A transposed word has two features of two keys. The instruction wants one of four.
                pick, first = ptx.ODD_BYTES if i % 2 else ptx.EVEN_BYTES, i // 2 * 2
                words = [ptx.prmt(x[first], x[first + 1], pick) for x in read]
                for band, a in zip(self.bands, weights, strict=True):
                    sums = [Float32(0)] * 4
                    for step in steps:
                        b = words[2 * step : 2 * step + 2]
                        sums = mma_sync(a[step], b, sums, torch.float8_e4m3fn, config.dtype)
                    earlier = _four(band.output, byte // 8 + i)
                    sums = list(map(operator.add, earlier, sums))
                    _set_four(band.output, byte // 8 + i, sums)
