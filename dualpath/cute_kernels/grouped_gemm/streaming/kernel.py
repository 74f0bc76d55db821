"""The grouped GEMM for few rows: one kernel streams the weights, and one finishes the sums.

Where the GPU allows it, each starts while the one before it runs.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.control import when
from dualpath.cute_kernels.common.integers import clamp
from dualpath.cute_kernels.grouped_gemm.common.arguments import Array
from dualpath.cute_kernels.grouped_gemm.streaming import blocks, finishing
from dualpath.cute_kernels.grouped_gemm.streaming.arguments import Result, StreamArguments
from dualpath.cute_kernels.grouped_gemm.streaming.config import (
    FINISH_FEATURES,
    FINISH_THREADS,
    TOKENS,
    StreamConfig,
)
from dualpath.cute_kernels.grouped_gemm.streaming.sums import Sums
from dualpath.cute_kernels.grouped_gemm.streaming.team import Team, TokenTile
from dualpath.cute_kernels.jit.entry import entry_point_of

_BLOCK_COLUMNS = FINISH_FEATURES * FINISH_THREADS


@dataclass(frozen=True)
class ByOffsets:
    """The `Grouping` of consecutive rows."""

    offsets: Array
    groups: Int32
    rows: Int32

    def count(self, team: Team) -> tuple[Sequence[Int32], Sequence[Int32]]:
        """A sole group gets every row, so that its work is known before any input is final."""
        is_sole = self.groups == 1
        ends = [self._offset(ptx.select(is_sole, self.groups, x)) for x in team.own_groups()]
        given = [ptx.select(is_sole, self.rows, clamp(end, self.rows)) for end in ends]
        start = team.scan(cutlass.max(*given), Int32(0), cutlass.max).exclusive
        edges = list(itertools.accumulate(given, cutlass.max, initial=start))
        return edges[:-1], [end - start for start, end in itertools.pairwise(edges)]

    def list_rows(self, team: Team, tile: TokenTile, rows: Int32) -> None:
        token = cute.arch.thread_idx()[0]
        when(token < tile.rows, lambda: ptx.store_shared(rows + 4 * token, [tile.first + token]))

    def token_of(self, row: Int32) -> Int32:
        return row

    @cute.jit
    def group_of(self, row: Int32) -> Int32:
        """A warp finds the first offset past the row. Without one, the result is no group."""
        first, beyond = Int32(-32), Int32(0)
        while (beyond == 0) & (first + 32 < self.groups):
            first += 32
            beyond = Int32(
                cute.arch.vote_ballot_sync(self._offset(first + cute.arch.lane_idx()) > row)
            )
        return first + Int32(cute.arch.popc(~beyond & beyond - 1))

    def _offset(self, group: Int32) -> Int32:
        address = self.offsets.address + Int64(group) * self.offsets.stride
        return ptx.load_cached_if(group < self.groups, address, 4)[0]


@dataclass(frozen=True)
class GemmKernel:
    config: StreamConfig

    @cute.jit
    def __call__(
        self, args: StreamArguments, offsets: Array, out: Result, stream: CUstream
    ) -> None:
        boxes = blocks.of(self.config).describe(args)
        gemm = self.grouped_gemm_stream(args, boxes, offsets, out.rows)
        blocks.launch(self.config, gemm, args, stream)
        finish = self.grouped_gemm_finish(args, offsets, out)
        finishing.launch(finish, out.rows, args.features, _BLOCK_COLUMNS, stream)

    @cute.kernel
    def grouped_gemm_stream(
        self, args: StreamArguments, boxes: Any, offsets: Array, rows: Int32
    ) -> None:
        shared = cutlass.memory.SmemAllocator()
        own = blocks.of(self.config).allocate(shared, self.config, args, boxes)
        if args.groups > 1:
            ptx.griddepcontrol_wait()
        own.run(ByOffsets(offsets, args.groups, rows), (args.groups == 1) & (rows <= TOKENS))

    @cute.kernel
    def grouped_gemm_finish(self, args: StreamArguments, offsets: Array, out: Result) -> None:
        ptx.griddepcontrol_launch_dependents()
        row, column = finishing.block_corner(args.features, _BLOCK_COLUMNS)
        column += FINISH_FEATURES * cute.arch.thread_idx()[0]
        group = ByOffsets(offsets, args.groups, out.rows).group_of(row)
        exists = column < args.features
        wanted = exists & (group < args.groups)
        values = Sums(self.config, args).finish(wanted, group, row, [column], FINISH_FEATURES)
        finishing.store(exists, out, row, column, values, self.config.dtype)


def entry_point(config: StreamConfig) -> tuple[Any, ...]:
    return entry_point_of(GemmKernel(config), StreamArguments, Array, Result)
