"""A warp of the warp-MMA kernel. It has 16 rows, and half the features of Q and of the output.

Neighbouring warps have the same rows. They add up their partial scores, and both run the softmax.
"""

from dataclasses import dataclass
from functools import partial

import cutlass
import torch
from cutlass import Boolean, Float32, Int32, Int64, cute

from dualpath.cute_kernels.attention.common.arguments import element_address
from dualpath.cute_kernels.attention.common.softmax import Softmax, thread_maxima
from dualpath.cute_kernels.attention.latent_attention import rows
from dualpath.cute_kernels.attention.latent_attention.arguments import Arguments
from dualpath.cute_kernels.attention.latent_attention.schedule import Work, write_merge_record
from dualpath.cute_kernels.attention.latent_attention.sm80.keys import (
    LATENT_PANELS,
    THREADS,
    TILE_KEYS,
    Keys,
)
from dualpath.cute_kernels.attention.sm80 import slots
from dualpath.cute_kernels.attention.sm80.config import FEATURE_BLOCK_BYTES, MMA_ROWS, ForwardConfig
from dualpath.cute_kernels.attention.sm80.shared_tile import CHUNK, SharedTile
from dualpath.cute_kernels.attention.sm80.tiles import QFragments
from dualpath.cute_kernels.common import mma, ptx
from dualpath.cute_kernels.common.control import branch, rarely
from dualpath.cute_kernels.common.integers import divide
from dualpath.specs.activations import LOG2_E
from dualpath.specs.attention import PLAIN
from dualpath.specs.latent_attention import LATENT_SIZE, ROPE_SIZE

_WARPS = THREADS // 32
_HALF = LATENT_SIZE // 2
_LATENT_BLOCKS = 2 * _HALF // FEATURE_BLOCK_BYTES  # A warp's rotary features are one block more.
_SLOT_BYTES = 4 * MMA_ROWS * TILE_KEYS
_FIRST_PAIR_BARRIER = 1


def _query_config(dtype: torch.dtype) -> ForwardConfig:
    """Q is kept as in the forward kernel, with its rotary features in shared memory."""
    return ForwardConfig(
        dtype=dtype,
        out_dtype=dtype,
        narrow_heads=1,
        wide_heads=1,
        softcap=False,
        paged=False,
        features=PLAIN,
        head_dim=_HALF + ROPE_SIZE // 2,
        head_dim_v=_HALF,
        q_register_blocks=_LATENT_BLOCKS,
        warps=_WARPS,
    )


@dataclass(frozen=True)
class Warp:
    dtype: torch.dtype
    args: Arguments
    index: Int32
    keys: Keys
    first_slot: Int32
    queries: QFragments
    softmax: Softmax
    acc: cute.Tensor

    @staticmethod
    def allocate(dtype: torch.dtype, args: Arguments) -> "Warp":
        shared = cutlass.memory.SmemAllocator()
        return Warp(
            dtype,
            args,
            cute.arch.make_warp_uniform(cute.arch.warp_idx()),
            Keys.allocate(shared, args),
            Int32(shared.allocate(_WARPS * _SLOT_BYTES, CHUNK).toint()),
            QFragments.allocate(shared, _query_config(dtype)),
            Softmax.create(fp8=False),
            cute.make_rmem_tensor(_HALF // 2, Float32),
        )

    @cute.jit
    def attend(self, work: Work, count: Int32) -> Int32:
        """`count` numbers the block's key tiles. A warp without rows only helps to load them."""
        keys, has_rows = self.keys, self._first_row < work.rows
        write_merge_record(self.args, work)
        mma.clear(self.acc)
        self.softmax.reset()
        if work.first_key < work.end_key:
            keys.start_load(count, keys.locate(work, work.first_key), work.end_key - work.first_key)
            self._load_queries(work)
            edge = rows.first_edge(self.args, work, TILE_KEYS)
            for key in cutlass.range(work.first_key, work.end_key, TILE_KEYS, unroll=1):
                # The next tile's pages are looked up while this tile lands.
                following = keys.locate(work, key + TILE_KEYS)
                ptx.cp_async_wait_all()
                cute.arch.sync_threads()
                if key + TILE_KEYS < work.end_key:
                    keys.start_load(count + 1, following, work.end_key - key - TILE_KEYS)
                if has_rows:
                    self._step(work, key, key >= edge, count)
                count += 1
        if has_rows:
            self._finish(work)
        return count

    @property
    def _half(self) -> Int32:
        return self.index & 1

    @property
    def _first_row(self) -> Int32:
        return (self.index >> 1) * MMA_ROWS

    def _own_row(self, index: int) -> Int32:
        return self._first_row + (ptx.lane_idx_volatile() >> 2) + 8 * index

    def _own_latent(self, count: Int32) -> SharedTile:
        return self.keys.latent(count).moved(self._half * (LATENT_PANELS // 2))

    def _load_queries(self, work: Work) -> None:
        args, byte = self.args, CHUNK * (ptx.lane_idx_volatile() & 3)
        for index in range(2):
            own = self._own_row(index)
            token = divide(work.first_row + own, args.heads)
            place = Int32(0), token, work.first_row + own - token * args.heads
            latent, rope = (
                element_address(x, *place, 2) + Int64(byte + self._half * size)
                for x, size in ((args.q_latent, LATENT_SIZE), (args.q_rope, ROPE_SIZE))
            )
            sources = [latent + i * FEATURE_BLOCK_BYTES for i in range(_LATENT_BLOCKS)]
            for block, source in enumerate([*sources, rope]):
                self.queries.put(0, index, block, ptx.load_if(own < work.rows, source, CHUNK))
        self.queries.distribute(work.end_key)

    def _step(self, work: Work, key: Int32, at_edge: Boolean, count: Int32) -> None:
        softmax, scale_log2, scores = self.softmax, self.args.scale * LOG2_E, self._scores(count)

        def update_row_max() -> None:
            softmax.update_row_max(scores, thread_maxima(scores), scale_log2)
            softmax.rescale_output(self.acc)

        branch(at_edge, partial(rows.mask, self.args, work, key, scores, self._own_row))
        rarely(softmax.needs_update(thread_maxima(scores), scale_log2), update_row_max)
        softmax.exponentiate(scores, scale_log2, volatile=False)
        values = self._own_latent(count)
        for step, probs in enumerate(mma.as_operands(scores, self.dtype)):
            for feature in range(0, _HALF, 16):
                words = values.read_matrices(16 * step, 2 * feature, transposed=True)
                mma.accumulate_pair(self.acc, feature // 8, probs, words, self.dtype)

    def _scores(self, count: Int32) -> cute.Tensor:
        scores, latent = mma.zeros(TILE_KEYS // 2), self._own_latent(count)
        blocks = [(latent, i) for i in range(_LATENT_BLOCKS)]
        for index, (tile, block) in enumerate([*blocks, (self.keys.rope(count), self._half)]):
            queries = [self.queries.operand(0, 2 * index + half) for half in range(2)]
            for key in range(0, TILE_KEYS, 16):
                first, second = (tile.read_rows(key + i, block) for i in (0, 8))
                for a, word in zip(queries, (0, 2), strict=True):
                    b = first[word : word + 2] + second[word : word + 2]
                    mma.accumulate_pair(scores, key // 8, a, b, self.dtype)
        slots.write(self.first_slot + self.index * _SLOT_BYTES, [scores])
        cute.arch.barrier(barrier_id=_FIRST_PAIR_BARRIER + (self.index >> 1), number_of_threads=64)
        slots.add(self.first_slot + (self.index ^ 1) * _SLOT_BYTES, [scores])
        return scores

    def _finish(self, work: Work) -> None:
        results = [self.softmax.finalize(row, Float32(-Float32.inf)) for row in self.softmax.rows]
        factors, lses = zip(*results, strict=True)
        output = rows.Output(self.args, self.dtype, self._own_row, self._half * _HALF, self.acc)
        output.store(work, factors, lses)
