"""Which calls the Hopper kernel takes, and its launch. It imports the DSL lazily."""

from torch import Tensor

from dualpath.cute_kernels.attention.common.launch import layout_objections
from dualpath.cute_kernels.attention.latent_attention.config import (
    BOX_ROWS,
    GATHERED,
    TILE_KEYS,
    TILE_ROWS,
    LatentConfig,
)
from dualpath.cute_kernels.jit import launcher
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, hopper_objections
from dualpath.cute_kernels.jit.target import SM90
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs import latent_attention as spec
from dualpath.specs.attention import page_divisor
from dualpath.specs.latent_attention import LATENT_SIZE, ROPE_SIZE, LatentCall, LatentOutputs

MODULE = "dualpath.cute_kernels.attention.latent_attention.kernel"


def objections(arch: Architecture, call: LatentCall) -> list[str]:
    reasons, sizes = hopper_objections(arch), (call.latent.shape[-1], call.k_rope.shape[-1])
    if sizes != (LATENT_SIZE, ROPE_SIZE):
        reasons.append(f"the sizes are {sizes}; it takes {(LATENT_SIZE, ROPE_SIZE)}")
    for name in () if reasons else ("q_latent", "q_rope", "latent", "k_rope", "out"):
        tensor = getattr(call, name)
        reasons += [] if tensor is None else layout_objections(name, tensor)
    return reasons or build_objections(lambda: build(arch, call))


def build(arch: Architecture, call: LatentCall) -> Build:
    """A box of keys must not cross into another page."""
    page_size = TILE_KEYS if call.page_table is None else call.latent.shape[1]
    box_rows = next((rows for rows in BOX_ROWS if page_size % rows == 0), GATHERED)
    return Build(MODULE, LatentConfig(call.latent.dtype, box_rows), SM90)


@inlined
def run(arch: Architecture, call: LatentCall, outputs: LatentOutputs) -> None:
    from dualpath.cute_kernels.attention.common import arguments as common
    from dualpath.cute_kernels.attention.latent_attention.arguments import Arguments

    if not spec.start_outputs(call, outputs):
        return

    def cache(x: Tensor) -> common.Operand:
        # An empty buffer has a null address, which no TMA descriptor takes. It is never read.
        page, token, _ = (stride & -8 for stride in (0, *x.stride())[-3:])
        return common.Operand(x.data_ptr() or call.q_latent.data_ptr(), page, token, token)

    vector, table = common._vector, call.page_table
    paging = common.PageTable(vector(None), 0, 0, 0, 0, 0)
    if table is not None:
        pages, page_size, _ = call.latent.shape
        first_row = vector(table[0])._replace(address=table.data_ptr())
        row_bytes = table.stride(0) * table.itemsize
        paging = common.PageTable(
            first_row, row_bytes, pages, page_size, *page_divisor(int(page_size))
        )
    grid, (tokens, heads, _) = (
        spec.grid_of(call, TILE_ROWS, arch.multiprocessors),
        outputs.out.shape,
    )
    arguments = Arguments(
        q_latent=common.operand_of(call.q_latent),
        q_rope=common.operand_of(call.q_rope),
        latent=cache(call.latent),
        k_rope=cache(call.k_rope),
        out=common.operand_of(outputs.out),
        lse=common.per_row_operand(outputs.lse, token_major=False),
        queries=common.Lengths(
            vector(call.cu_seqlens_q), vector(call.seqlens_q), tokens, call.equal_queries
        ),
        keys=common.Lengths(vector(call.cu_seqlens_k), vector(call.seqlens_k), call.key_rows, 0),
        table=paging,
        batch=call.batch,
        heads=heads,
        rebase=call.rebase,
        causal=call.causal,
        clear_out=call.out is None,
        scale=call.scale,
        teams=grid.teams,
        team_size=grid.team_size,
        slot_rows=grid.slot_rows,
        workspace=grid.workspace.data_ptr(),
        partials=grid.partials.data_ptr(),
    )
    launcher.launch(build(arch, call), call.device, arguments)
