"""The operands that the kernels take, and their launch. It imports the DSL lazily."""

from torch import Tensor

from dualpath.cute_kernels.attention.common.launch import layout_objections
from dualpath.cute_kernels.attention.latent_attention.config import TILE_ROWS
from dualpath.cute_kernels.jit import launcher
from dualpath.cute_kernels.jit.cache import Build
from dualpath.specs import latent_attention as spec
from dualpath.specs.latent_attention import LATENT_SIZE, ROPE_SIZE, LatentCall, LatentOutputs


def operand_objections(call: LatentCall) -> list[str]:
    sizes = call.latent.shape[-1], call.k_rope.shape[-1]
    if sizes != (LATENT_SIZE, ROPE_SIZE):
        return [f"the sizes are {sizes}; it takes {(LATENT_SIZE, ROPE_SIZE)}"]
    reasons = []
    for name in ("q_latent", "q_rope", "latent", "k_rope", "out"):
        tensor = getattr(call, name)
        reasons += [] if tensor is None else layout_objections(name, tensor)
    return reasons


def launch(chosen: Build, multiprocessors: int, call: LatentCall, outputs: LatentOutputs) -> None:
    from dualpath.cute_kernels.attention.common import arguments as common
    from dualpath.cute_kernels.attention.latent_attention.arguments import Arguments

    if not spec.start_outputs(call, outputs):
        return

    def cache(x: Tensor) -> common.Operand:
        # An empty buffer has a null address, which no TMA descriptor takes. It is never read.
        page, token, _ = (stride & -8 for stride in (0, *x.stride())[-3:])
        return common.Operand(x.data_ptr() or call.q_latent.data_ptr(), page, token, token)

    vector, grid = common.vector_of, spec.grid_of(call, TILE_ROWS, multiprocessors)
    tokens, heads, _ = outputs.out.shape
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
        table=common.page_table_of(call.page_table, call.latent),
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
    launcher.launch(chosen, call.device, arguments)
