"""The launches of the Triton kernels, which take any call. It imports Triton lazily."""

from typing import NamedTuple

from torch import Tensor

from dualpath.runtime.architectures import AMD, AMPERE, BLACKWELL, CPU, HOPPER, Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs import latent_attention as spec
from dualpath.specs.attention import lse_strides
from dualpath.specs.latent_attention import LatentCall, LatentOutputs
from dualpath.triton_kernels.common import runtime

_UNIT = 8  # Outer strides that are multiples of this allow 16-byte accesses.


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    resident: int  # How many programs one multiprocessor holds at once.


class Shape(NamedTuple):
    """Everything that is fixed at compile time."""

    rows: int
    keys: int
    size: int
    rope_size: int
    width: int  # These two are the sizes, rounded up for `tl.dot`.
    rope_width: int
    unit: int  # Outer strides count in this many elements. Above 1, features are adjacent.
    merged_rows: int


def _tiles(arch: Architecture, call: LatentCall) -> Tiles:
    if arch.family is CPU:
        return Tiles(64, 64, 4, 1, 5)  # It has few programs, but enough to split a pass.
    if arch.family is AMD:
        return Tiles(16, 16, 4, 1, 1)
    if arch.family in (HOPPER, BLACKWELL):
        if call.equal_queries * call.q_latent.shape[1] <= 16:
            return Tiles(16, 32, 4, 3, 2)
        return Tiles(64, 64, 8, 2, 1) if arch.family is HOPPER else Tiles(32, 32, 8, 3, 1)
    return Tiles(32, 32, 8, 2, 1) if arch.family is AMPERE else Tiles(16, 32, 4, 2, 1)


@inlined
def run(arch: Architecture, call: LatentCall, outputs: LatentOutputs) -> None:
    from dualpath.triton_kernels.attention.latent_attention import kernels, schedule
    from dualpath.triton_kernels.common.integers import disguised

    if not spec.start_outputs(call, outputs):
        return
    tiles, (tokens, heads, size) = _tiles(arch, call), outputs.out.shape
    grid = spec.grid_of(call, tiles.rows, arch.multiprocessors * tiles.resident)
    tensors = call.q_latent, call.q_rope, call.latent, call.k_rope, outputs.out
    sizes = int(size), int(call.k_rope.shape[-1])
    width, rope_width = (max(16, 1 << (x - 1).bit_length()) for x in sizes)
    aligned = all(
        x.stride(-1) == 1 and not any(s % _UNIT for s in x.stride()[:-1]) for x in tensors
    )
    # The interpreter pays per operation, not per element.
    merged_rows = tiles.rows if arch.family is CPU else 1
    shape = Shape(
        tiles.rows, tiles.keys, *sizes, width, rope_width, _UNIT if aligned else 1, merged_rows
    )

    def operand(x: Tensor) -> tuple[Tensor | int, ...]:
        outer, inner, feature = (0, *x.stride())[-3:]
        return x, *disguised((outer // shape.unit, inner // shape.unit, feature))

    def optional(x: Tensor | None, *integers: int) -> tuple[Tensor | int, ...] | None:
        return None if x is None else (x, *disguised(integers))

    lengths = call.cu_seqlens_q, call.seqlens_q, call.cu_seqlens_k, call.seqlens_k
    common = grid.workspace, call.batch, heads, grid.teams, grid.team_size
    runtime.launch(
        arch,
        schedule.latent_setup,
        1,
        *common,
        *lengths,
        *(0 if x is None else x.stride(0) for x in lengths),
        *(tokens, call.key_rows, call.equal_queries, int(call.rebase)),
        PAGED=call.page_table is not None,
        ROWS=tiles.rows,
        SCANNED=16 if arch.family is CPU else 256,
        num_warps=4,
        enable_fp_fusion=True,
    )
    table = call.page_table
    results = operand(outputs.out), optional(outputs.lse, *lse_strides(outputs.lse, False)[1:])
    runtime.launch(
        arch,
        kernels.latent_attention,
        grid.blocks,
        *common,
        *(grid.partials, grid.slot_rows, *results),
        *map(operand, tensors[:4]),
        None if table is None else optional(table, *table.stride(), *call.latent.shape[:2]),
        call.scale,
        int(call.causal),
        SHAPE=shape,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        enable_fp_fusion=True,
    )
    runtime.launch(
        arch,
        kernels.latent_merge,
        grid.blocks * (tiles.rows // merged_rows),
        *common,
        *(grid.partials, grid.slot_rows, *results),
        tokens,
        int(call.out is None),
        SHAPE=shape,
        num_warps=4,
        enable_fp_fusion=True,
    )
