"""Stores a warp's 16 rows of dK and dV, straight from the accumulators."""

from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, cute

from dualpath.cute_kernels.attention.common.arguments import element_address
from dualpath.cute_kernels.attention.sm90.backward.block import Block
from dualpath.cute_kernels.attention.sm90.backward.scheduler import WorkTile
from dualpath.cute_kernels.common import ptx


def store_key_gradients(
    block: Block, work: WorkTile, first_key: Int32, dk: cute.Tensor | None, dv: cute.Tensor | None
) -> None:
    args, problem, dropout = block.args, block.args.forward.problem, block.config.features.dropout
    for acc, factor, target, columns in (
        (
            dv,
            args.forward.dropout.keep_scale if dropout else Float32(1),
            args.dv,
            problem.head_dim_v,
        ),
        (dk, problem.scale, args.dk, problem.head_dim),
    ):
        for row in range(0 if acc is None else 2):
            key = first_key + cute.arch.lane_idx() // 4 + 8 * row
            address = element_address(target, work.entry, work.k_row + key, work.head, 2)
            room = ptx.select(key < work.keys, columns, 0)
            _store_row(acc, row, factor, block.q.box.dtype, address, room)


def _store_row(
    values: cute.Tensor, row: int, factor: Float32, dtype: Any, address: Int64, columns: Int32
) -> None:
    """Lanes swap pairs of columns, so that four of them fill a 32-byte sector."""
    lane = cute.arch.lane_idx()
    odd, column = Boolean((lane & 1) != 0), (lane & 1) * 8 + (lane & 2) * 2
    address, columns = address + column * 2, columns - column
    for chunk in range(0, cute.size(values) // 4, 2):
        left, right = (
            ptx.pack_pair(values[i] * factor, values[i + 1] * factor, dtype)
            for i in (4 * chunk + 2 * row, 4 * chunk + 2 * row + 4)
        )
        received = cute.arch.shuffle_sync_bfly(ptx.select(odd, left, right), 1)
        words = ptx.select(odd, received, left), ptx.select(odd, right, received)
        ptx.store_if(columns > 8 * chunk, address + 16 * chunk, 8, words)
