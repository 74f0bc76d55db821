"""Stores a warp's 16 rows of dK and dV, straight from the accumulators."""

from typing import Any

from cutlass import Float32, Int32, Int64, cute

from dualpath.cute_kernels.attention.common.arguments import element_address
from dualpath.cute_kernels.attention.common.backward.arguments import BackwardArguments
from dualpath.cute_kernels.attention.common.backward.config import CommonConfig
from dualpath.cute_kernels.attention.common.backward.scheduler import WorkTile
from dualpath.cute_kernels.common import mma, ptx
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.common.panels import PANEL


def store_key_gradients(
    config: CommonConfig,
    args: BackwardArguments,
    work: WorkTile,
    first_key: Int32,
    dk: cute.Tensor | None,
    dv: cute.Tensor | None,
    first_panel: Int32 | int = 0,
    panel_step: int = 1,
) -> None:
    """The accumulators hold every `panel_step`th panel of the features, from `first_panel` on."""
    problem, dropout = args.forward.problem, config.features.dropout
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
            place = address + 2 * PANEL * first_panel, room - PANEL * first_panel, panel_step
            _store_row(acc, row, factor, element_type(config.dtype), *place)


def _store_row(
    values: cute.Tensor,
    row: int,
    factor: Float32,
    dtype: Any,
    address: Int64,
    columns: Int32,
    panel_step: int,
) -> None:
    column = mma.joined_column(cute.arch.lane_idx())
    address, columns = address + column * 2, columns - column
    for chunk in range(0, cute.size(values) // 4, 2):
        left, right = (
            ptx.pack_pair(values[i] * factor, values[i + 1] * factor, dtype)
            for i in (4 * chunk + 2 * row, 4 * chunk + 2 * row + 4)
        )
        words = mma.join_pairs(left, right)
        first = 8 * chunk + chunk // 8 * PANEL * (panel_step - 1)
        ptx.store_if(columns > first, address + 2 * first, 8, words)
