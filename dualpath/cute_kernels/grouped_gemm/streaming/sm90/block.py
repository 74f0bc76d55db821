"""What the warps of a block share: the stages of weights and tokens, and the planned runs."""

import functools
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.control import when
from dualpath.cute_kernels.common.panels import ROW_BYTES, Descriptor
from dualpath.cute_kernels.common.pipeline import Pipeline
from dualpath.cute_kernels.grouped_gemm.common.memory import Buffers
from dualpath.cute_kernels.grouped_gemm.common.tma import Box
from dualpath.cute_kernels.grouped_gemm.streaming.arguments import StreamArguments
from dualpath.cute_kernels.grouped_gemm.streaming.config import TOKENS, StreamConfig
from dualpath.cute_kernels.grouped_gemm.streaming.schedule import Run
from dualpath.cute_kernels.grouped_gemm.streaming.team import Team, TokenTile
from dualpath.cute_kernels.grouped_gemm.streaming.weights import Weights

STAGES = 3
PRODUCER_WARPS, CONSUMER_WARPS = 4, 16
BOX = Box(16 * CONSUMER_WARPS)
HALF = 128  # A thread decodes 32 neighbouring weights of a row from each half of a step.
# Eight tokens of a step lie together, first row by row and then as four swizzled atoms.
ATOM_BYTES = 8 * ROW_BYTES

_PLANNED_RUNS = 2
_RECORD_BYTES = 32


@dataclass(frozen=True)
class Block:
    weights: Weights
    boxes: Descriptor
    codes: Buffers
    tokens: Buffers
    runs: Buffers  # Each has a `Run`, and then its rows.
    pipeline: Pipeline
    copies: Pipeline  # Its full barriers complete when a stage's tokens have landed.
    run_pipeline: Pipeline
    team: Team

    @staticmethod
    def allocate(
        shared: Any, config: StreamConfig, args: StreamArguments, boxes: Descriptor
    ) -> "Block":
        buffers = functools.partial(Buffers.allocate, shared)
        return Block(
            Weights(config, args),
            boxes,
            buffers(STAGES, BOX.bytes),
            buffers(STAGES, TOKENS * config.token_row_bytes),
            buffers(_PLANNED_RUNS, _RECORD_BYTES + 4 * TOKENS, 16),
            Pipeline.allocate(shared, STAGES),
            Pipeline.allocate(shared, STAGES),
            Pipeline.allocate(shared, _PLANNED_RUNS),
            Team.allocate(shared, 32 * PRODUCER_WARPS),
        )

    @property
    def config(self) -> StreamConfig:
        return self.weights.config

    def initialize(self) -> None:
        self.pipeline.initialize(CONSUMER_WARPS, 1 + PRODUCER_WARPS)
        self.copies.initialize(1, PRODUCER_WARPS)
        self.run_pipeline.initialize(CONSUMER_WARPS)
        cute.arch.mbarrier_init_fence()

    def send(self, count: Int32, run: Run) -> None:
        """A run of no steps marks the end. Consumers may read its rows after its first stage."""
        address = self._record(count)

        def write() -> None:
            ptx.store_shared(address, [*run.tile, run.start])
            ptx.store_shared(address + 16, [run.steps, run.share])
            cute.arch.mbarrier_arrive(self.run_pipeline.full_barrier(count))

        self.run_pipeline.producer_acquire(count)
        when(cute.arch.thread_idx()[0] == 0, write)

    def receive(self, count: Int32) -> Run:
        self.run_pipeline.consumer_wait(count)
        address = self._record(count)
        words = [*ptx.load_shared(address, 16), *ptx.load_shared(address + 16, 8)]
        words = [cute.arch.make_warp_uniform(word) for word in words]
        return Run(TokenTile(*words[:3]), *words[3:])

    def rows(self, count: Int32) -> Int32:
        return self._record(count) + _RECORD_BYTES

    def _record(self, count: Int32) -> Int32:
        return self.runs.address(self.run_pipeline.stage(count))
