"""A block of the decode kernel, which runs one split and leaves its partial result in memory.

Each warp streams every `warps`th key tile through stages of its own, so the loop has no barrier.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from dualpath.cute_kernels.attention.common.arguments import Arguments, Serving
from dualpath.cute_kernels.attention.common.scheduler import WorkTile
from dualpath.cute_kernels.attention.common.score_mod import ScoreMod
from dualpath.cute_kernels.attention.decode.config import DecodeConfig
from dualpath.cute_kernels.attention.decode.merge import merge_partials, partial_row
from dualpath.cute_kernels.attention.sm80.config import MMA_ROWS, PANEL_BYTES
from dualpath.cute_kernels.attention.sm80.mainloop import Warp
from dualpath.cute_kernels.attention.sm80.rows import MTile
from dualpath.cute_kernels.attention.sm80.tiles import KVTile, QFragments
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide


@dataclass(frozen=True)
class Block:
    config: DecodeConfig
    shared: Int32
    index: Int32  # This warp's place in the block.
    warp: Warp  # Its tiles of K and V are those of the first stage.

    @staticmethod
    def allocate(config: DecodeConfig, args: Arguments, serving: Serving) -> "Block":
        allocator, problem = cutlass.memory.SmemAllocator(), args.problem
        shared = Int32(allocator.allocate(config.warps * config.warp_bytes, PANEL_BYTES).toint())
        index = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        base, table = shared + index * config.warp_bytes, serving.table
        keys = KVTile(config, args.k, table, problem.head_dim, config.panels, False, base)
        values = KVTile(
            config,
            args.v,
            table,
            problem.head_dim_v,
            config.panels_v,
            True,
            base + config.key_bytes,
        )
        score_mod = dataclasses.replace(ScoreMod.create(args, config), fp8=keys.widens)
        m_tiles = [
            MTile.create(config, args, serving, Int32(i), None) for i in range(config.m_tiles)
        ]
        queries = QFragments.allocate(allocator, config)
        warp = Warp(config, args, Int32(0), queries, keys, values, score_mod, tuple(m_tiles))
        return Block(config, shared, index, warp)

    @cute.jit
    def run(self, work: WorkTile) -> None:
        config, warp = self.config, self.warp
        first, stride = self.index * config.tile_keys, config.warps * config.tile_keys
        warp.queries.load(warp.args, work, Int32(0))
        for ahead in cutlass.range(config.stages, unroll=1):
            self._start_load(work, first + ahead * stride, ahead)
        warp.queries.distribute(work.keys)
        warp.reset()
        stage = Int32(0)
        for key in cutlass.range(first, work.keys, stride, unroll=1):
            self._step(work, key, stage)
            self._start_load(work, key + config.stages * stride, stage)
            stage = ptx.select(stage == config.stages - 1, Int32(0), stage + 1)
        self._share_state()
        cute.arch.sync_threads()
        vectors = config.head_dim_v // 4
        end = work.tokens * work.heads * vectors
        for vector in cutlass.range(cute.arch.thread_idx()[0], end, 32 * config.warps, unroll=1):
            row = divide(vector, vectors)
            self._merge_warps(work, row, 4 * (vector - row * vectors))

    def _at_stage(self, stage: Int32) -> Warp:
        keys, values = (
            dataclasses.replace(tile, base=tile.base + stage * self.config.stage_bytes)
            for tile in (self.warp.keys, self.warp.values)
        )
        return dataclasses.replace(self.warp, keys=keys, values=values)

    @cute.jit
    def _start_load(self, work: WorkTile, key: Int32, stage: Int32) -> None:
        if key < work.keys:
            self._load_stage(work, key, stage)
        ptx.cp_async_commit_group()

    def _load_stage(self, work: WorkTile, key: Int32, stage: Int32) -> None:
        warp = self._at_stage(stage)
        warp.keys.start_load(work, key)
        warp.values.start_load(work, key)

    def _step(self, work: WorkTile, key: Int32, stage: Int32) -> None:
        warp = self._at_stage(stage)
        ptx.cp_async_wait_group(self.config.stages - 1)
        cute.arch.sync_warp()
        warp.gemm_qk()
        warp.softmax(work, key)
        warp.gemm_pv()
        cute.arch.sync_warp()

    def _row_address(self, warp: Int32 | int, row: Int32) -> Int32:
        return self.shared + warp * self.config.warp_bytes + row * (4 * self.config.row_words)

    def _share_state(self) -> None:
        lane, head_dim_v = cute.arch.lane_idx(), self.config.head_dim_v
        for index, m_tile in enumerate(self.warp.m_tiles):
            softmax, layout = m_tile.softmax, m_tile.softmax.layout
            for row in softmax.rows:
                address = self._row_address(self.index, MMA_ROWS * index + 8 * row + lane // 4)
                words = _bits(layout.values(m_tile.acc_o, row))
                for i in range(0, len(words), 4):
                    if self.warp.values.widens:
                        adjacent = [words[i + j] for j in (0, 2, 1, 3)]
                        ptx.store_shared(address + 16 * i + lane % 4 * 16, adjacent)
                    else:
                        for j in (i, i + 2):
                            ptx.store_shared(address + 16 * j + lane % 4 * 8, words[j : j + 2])
                state = _bits([softmax.row_max[row], layout.reduce(softmax.row_sum[row], ptx.add)])
                ptx.store_shared(address + 4 * head_dim_v + lane % 4 * 8, state)

    def _merge_warps(self, work: WorkTile, row: Int32, column: Int32) -> None:
        config = self.config
        rows = [self._row_address(warp, row) for warp in range(config.warps)]
        states = [ptx.load_shared_floats(address + 4 * config.head_dim_v, 2) for address in rows]
        vectors = [ptx.load_shared_floats(address + 4 * column, 4) for address in rows]
        state, vector = merge_partials(states, vectors)
        if self.warp.values.widens:
            vector = [x * ptx.reinterpret(work.value_descale, Float32) for x in vector]
        address = partial_row(config, self.warp.args, work.split, row)
        ptx.store_if(True, address + Int64(4 * column), 16, _bits(vector))
        ptx.store_if(column == 0, address + 4 * config.head_dim_v, 8, _bits(state))


def _bits(values: Any) -> list[Int32]:
    return list(map(functools.partial(ptx.reinterpret, kind=Int32), values))
