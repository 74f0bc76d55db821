"""A warp of the warp-MMA kernel, which runs its query rows against a work tile's key tiles.

Loading V overlaps the QK GEMM, and loading the next K overlaps the softmax and the PV GEMM. So each
needs one buffer, and a key tile takes two barriers.
"""

import functools
import operator
from dataclasses import dataclass

import cutlass
import torch
from cutlass import Float32, Int32, cute

from dualpath.cute_kernels.attention.common import mask
from dualpath.cute_kernels.attention.common.arguments import Arguments
from dualpath.cute_kernels.attention.common.scheduler import WorkTile
from dualpath.cute_kernels.attention.common.score_mod import ScoreMod
from dualpath.cute_kernels.attention.common.score_tile import ScoreTile
from dualpath.cute_kernels.attention.common.softmax import thread_maxima
from dualpath.cute_kernels.attention.sm80.config import MMA_ROWS, ForwardConfig
from dualpath.cute_kernels.attention.sm80.rows import MTile
from dualpath.cute_kernels.attention.sm80.tiles import KVTile, QFragments, packing_of
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.control import rarely, when
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.common.mma import mma_sync

# Warps synchronise from different places in the code, which the block's barrier 0 doesn't allow.
_BARRIER = 1


def _n_tile(fragment: cute.Tensor, index: int) -> list[Float32]:
    return [fragment[4 * index + i] for i in range(4)]


def _set_n_tile(fragment: cute.Tensor, index: int, values: list[Float32]) -> None:
    for i, value in enumerate(values, 4 * index):
        fragment[i] = value


@dataclass(frozen=True)
class Warp:
    config: ForwardConfig
    args: Arguments
    first_row: Int32
    queries: QFragments
    keys: KVTile
    values: KVTile
    score_mod: ScoreMod
    m_tiles: tuple[MTile, ...]

    @cute.jit
    def mainloop(self, work: WorkTile) -> None:
        """The first key tile must be loading already. This syncs the block at least once."""
        tile_keys = self.config.tile_keys
        self.queries.distribute(work.keys)
        self.reset()
        begin, end = self._visible_key_tiles(work)
        for key in cutlass.range(0, begin, tile_keys, unroll=1):
            self._step(work, key, False)
        for key in cutlass.range(begin, end, tile_keys, unroll=1):
            self._step(work, key, True)
        for key in cutlass.range(end, work.keys, tile_keys, unroll=1):
            self._step(work, key, False)
        if work.keys == 0:
            self._sync()
        # The last step started loading a tile of zeros, which must not overwrite the next work
        # tile's keys.
        ptx.cp_async_wait_all()

    def finish(self, work: WorkTile) -> None:
        for m_tile in self.m_tiles:
            m_tile.finish(work)

    def reset(self) -> None:
        for m_tile in self.m_tiles:
            m_tile.reset()

    def _visible_key_tiles(self, work: WorkTile) -> tuple[Int32, Int32]:
        """Returns the keys that this warp's rows see, in whole tiles. The rest it only loads."""
        config, tile_keys = self.config, self.config.tile_keys
        token = packing_of(config).token(self.first_row, work.heads)
        tokens = cutlass.min(work.tokens - token, config.m_tiles * MMA_ROWS // config.narrow_heads)
        first, count = mask.key_range(self.args.problem, work.diagonal + token, tokens, work.keys)
        begin, end = divide(first, tile_keys), divide(first + count + tile_keys - 1, tile_keys)
        some = (tokens > 0) & (count > 0)
        begin, end = (ptx.select(some, tile * tile_keys, 0) for tile in (begin, end))
        return cute.arch.make_warp_uniform(begin), cute.arch.make_warp_uniform(end)

    def _sync(self) -> None:
        ptx.cp_async_wait_all()
        cute.arch.barrier(barrier_id=_BARRIER, number_of_threads=32 * self.config.warps)

    def _step(self, work: WorkTile, key: Int32, visible: bool) -> None:
        self._sync()
        self.values.start_load(work, key)
        if visible:
            self.gemm_qk()
        self._sync()
        self.keys.start_load(work, key + self.config.tile_keys)
        if visible:
            self.softmax(work, key)
            if self.config.fp8:
                self._gemm_pv_fp8()
            else:
                self.gemm_pv()

    def gemm_qk(self) -> None:
        config, dtype = self.config, self.config.dtype
        for m_tile in self.m_tiles:
            m_tile.scores.fill(0.0)
        for feature_block in range(config.feature_blocks):
            queries = [
                [self.queries.operand(m_tile, 2 * feature_block + half) for half in range(2)]
                for m_tile in range(config.m_tiles)
            ]
            for pair in range(0, config.tile_keys // 8, 2):
                keys = {i: self.keys.read_keys(8 * i, feature_block) for i in (pair, pair + 1)}
                for half in range(2):
                    for i, words in keys.items():
                        for m_tile, a in zip(self.m_tiles, queries, strict=True):
                            b, acc = words[2 * half : 2 * half + 2], _n_tile(m_tile.scores, i)
                            _set_n_tile(m_tile.scores, i, mma_sync(a[half], b, acc, dtype, dtype))

    def softmax(self, work: WorkTile, key: Int32) -> None:
        """Every branch precedes the exponentials, so they can interleave with the PV GEMM."""
        config, args, score_mod, m_tiles = self.config, self.args, self.score_mod, self.m_tiles

        def locate(first_row: Int32, rows: int) -> ScoreTile:
            place = first_row, key, rows, config.tile_keys
            return ScoreTile(work, packing_of(config), *place, config.features.key_ranges)

        whole = locate(self.first_row, config.m_tiles * MMA_ROWS)
        located = [(m_tile, locate(m_tile.first_row, MMA_ROWS)) for m_tile in m_tiles]
        scale_log2 = score_mod.logit_scale(whole)
        for m_tile, tile in located:
            score_mod.apply(m_tile.scores, tile)
            score_mod.prescale(m_tile.scores, tile)

        def apply_masks() -> None:
            for m_tile, tile in located:
                apply = functools.partial(mask.apply, args, m_tile.scores, tile)
                when(mask.is_needed(args, tile), apply)

        def update_row_max() -> None:
            for m_tile in m_tiles:
                maxima = thread_maxima(m_tile.scores)
                m_tile.softmax.update_row_max(m_tile.scores, maxima, scale_log2)
                m_tile.softmax.rescale_output(m_tile.acc_o)

        rarely(mask.is_needed(args, whole), apply_masks)
        rescale = (
            m_tile.softmax.needs_update(thread_maxima(m_tile.scores), scale_log2)
            for m_tile in m_tiles
        )
        rarely(functools.reduce(operator.or_, rescale), update_row_max)
        for m_tile, tile in located:
            score_mod.to_probs(m_tile.scores, tile, m_tile.softmax, volatile=False)

    def gemm_pv(self) -> None:
        config, dtype = self.config, self.config.dtype
        for step in range(config.tile_keys // 16):
            probs = [m_tile.probs(step) for m_tile in self.m_tiles]
            for feature in range(0, config.head_dim_v, 32 // config.kv_dtype.itemsize):
                operands = self.values.read_value_operands(16 * step, feature)
                for i, b in enumerate(operands, feature // 8):
                    for m_tile, a in zip(self.m_tiles, probs, strict=True):
                        acc = mma_sync(a, b, _n_tile(m_tile.acc_o, i), dtype, dtype)
                        _set_n_tile(m_tile.acc_o, i, acc)

    def _gemm_pv_fp8(self) -> None:
        """Ada's FP8 accumulator is as imprecise as Hopper's, so each tile's sum starts from 0."""
        config, steps = self.config, range(self.config.tile_keys // 32)
        probs = [[m_tile.probs(step) for step in steps] for m_tile in self.m_tiles]
        for byte in range(0, config.head_dim_v, 32):
            read = [self.values.read_values(key, byte) for key in range(0, config.tile_keys, 16)]
            for i in range(4):
                # A transposed word has two features of two keys, but the MMA needs one of four.
                selector, first = ptx.ODD_BYTES if i % 2 else ptx.EVEN_BYTES, i // 2 * 2
                words = [ptx.prmt(x[first], x[first + 1], selector) for x in read]
                for m_tile, a in zip(self.m_tiles, probs, strict=True):
                    acc = [Float32(0)] * 4
                    for step in steps:
                        b = words[2 * step : 2 * step + 2]
                        acc = mma_sync(a[step], b, acc, torch.float8_e4m3fn, config.dtype)
                    earlier = _n_tile(m_tile.acc_o, byte // 8 + i)
                    acc = list(map(operator.add, earlier, acc))
                    _set_n_tile(m_tile.acc_o, byte // 8 + i, acc)
