"""The pipeline of one run. All threads fill its stages by `cp.async`, and all read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, Uint32, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.grouped_gemm.common import decoding
from dualpath.cute_kernels.grouped_gemm.sm80.stages import Panel
from dualpath.cute_kernels.grouped_gemm.streaming.config import StreamConfig
from dualpath.cute_kernels.grouped_gemm.streaming.schedule import Run
from dualpath.cute_kernels.grouped_gemm.streaming.weights import Place, Weights


class Loop(NamedTuple):
    """What one of the kernel's main loops is compiled for."""

    height: int
    in_words: bool = False


class TokenRow(NamedTuple):
    address: Int64
    exists: Boolean


def token_rows(config: StreamConfig, height: int) -> list[Int32]:
    """Returns the tokens of the tile that this thread copies 16 bytes of in each step."""
    first = divide(cute.arch.thread_idx()[0], config.token_row_bytes // 16)
    return [first + lower for lower in range(0, height, config.rows_per_copy)]


@dataclass(frozen=True)
class Stages:
    weights: Weights
    loop: Loop
    base: Int32
    run: Run
    sources: Sequence[TokenRow]  # There is one for each of `token_rows`.
    next_place: cute.Tensor

    @staticmethod
    def create(
        weights: Weights, loop: Loop, base: Int32, run: Run, sources: Sequence[TokenRow]
    ) -> "Stages":
        stages = Stages(weights, loop, base, run, sources, cute.make_rmem_tensor(2, Int32))
        stages.next_place[0], stages.next_place[1] = weights.place(run.start)
        return stages

    @property
    def config(self) -> StreamConfig:
        return self.weights.config

    @property
    def height(self) -> int:
        return self.loop.height

    @property
    def count(self) -> int:
        return self.config.stages(self.height)

    @property
    def tokens(self) -> Panel:
        start = self.weights.panel.end + self.config.scale_bytes
        return Panel(start, self.height, self.config.token_row_bytes, False)

    def of(self, index: Int32) -> Int32:
        return self.base + Int32(Uint32(index) % self.count) * self.config.stage_bytes(self.height)

    def start_load(self, index: Int32) -> None:
        """Steps must be loaded in order. Those past the run get zeros, which spares a branch."""
        config, place = self.config, Place(self.next_place[0], self.next_place[1])
        stage, exists = self.of(index), index < self.run.steps
        feature = ptx.select(exists, place.feature, self.weights.args.features)
        self.weights.start_load(
            stage, self.run.tile.group, Place(feature, place.step), self.loop.in_words
        )
        slot = chunk = cute.arch.thread_idx()[0] & config.token_row_bytes // 16 - 1
        if config.storage.weight_bits == 4:
            chunk = (slot & 6) << 1 | slot >> 3 << 1 | slot & 1  # `read_quarter` undoes this.
        column = place.step * config.tile_k + 8 * chunk
        exists &= column < self.weights.args.columns
        for source, target in zip(self.sources, self._own_chunks(stage), strict=True):
            ptx.cp_async_if(exists & source.exists, target, source.address + Int64(2 * column))
        ptx.cp_async_commit_group()
        self.next_place[0], self.next_place[1] = self.weights.after(place)

    def settle(self, index: Int32) -> None:
        """Waits for this thread's copies of a step, and pairs its tokens as decoding does weights.

        All stages but one must have been started from this step on.
        """
        ptx.cp_async_wait_group(self.count - 2)
        if self.config.storage.weight_bits == 4:
            addresses = self._own_chunks(self.of(index))
            chunks = [ptx.load_shared(address, 16) for address in addresses]
            for address, words in zip(addresses, chunks, strict=True):
                ptx.store_shared(address, decoding.reorder(words, self.config.storage.weights))

    def read_quarter(self, stage: Int32, n_tile: int, chunk: int) -> list[Int32]:
        """Reads 16 bytes from this lane's quarter of a token's step. No two lanes share a bank."""
        lane, panel = cute.arch.lane_idx(), self.tokens
        mine = panel.offset(lane >> 2, 32 * (lane & 3) + 16 * (chunk % 2))
        return ptx.load_shared(stage + mine + 128 * (chunk // 2) + 8 * n_tile * panel.row_bytes, 16)

    def _own_chunks(self, stage: Int32) -> list[Int32]:
        panel, thread = self.tokens, cute.arch.thread_idx()[0]
        first = panel.offset(token_rows(self.config, 1)[0], 16 * thread & panel.row_bytes - 1)
        apart = self.config.rows_per_copy * panel.row_bytes
        return [stage + first + i * apart for i in range(len(self.sources))]
