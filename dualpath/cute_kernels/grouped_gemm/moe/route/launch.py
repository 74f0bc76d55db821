"""Which calls the routing kernels take, and their launch. It imports the DSL lazily."""

import torch

from dualpath.cute_kernels.grouped_gemm.moe.common.launch import chunks_of, expert_objections
from dualpath.cute_kernels.jit import launcher
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, nvidia_objections
from dualpath.cute_kernels.jit.target import target_of
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.moe import RouteCall, Routing

MODULE = "dualpath.cute_kernels.grouped_gemm.moe.route.kernel"


def build(arch: Architecture, call: RouteCall) -> Build:
    return Build(MODULE, None, target_of(arch))


def objections(arch: Architecture, call: RouteCall) -> list[str]:
    reasons = nvidia_objections(arch) + expert_objections(call.experts)
    return reasons or build_objections(lambda: build(arch, call))


@inlined
def run(arch: Architecture, call: RouteCall, outputs: Routing) -> None:
    from dualpath.cute_kernels.grouped_gemm.moe.common import arguments as fields

    if not call.has_work(outputs):
        return
    ids, chunks = call.expert_ids, chunks_of(call.expert_ids.numel())
    counts = ids.new_empty((chunks, call.experts + 1), dtype=torch.int32)
    arguments = fields.Routing(
        ids=fields.table_of(ids),
        weights=fields.table_of(call.expert_weights),
        tokens=ids.shape[0],
        top_k=ids.shape[1],
        experts=call.experts + 1,
        no_expert=call.experts,
        chunks=chunks,
        offsets=outputs.offsets.data_ptr(),
        row_of_choice=outputs.rows.data_ptr(),
        token_of_row=outputs.tokens.data_ptr(),
        weight_of_row=outputs.weights.data_ptr(),
        counts=counts.data_ptr(),
    )
    launcher.launch(build(arch, call), call.device, arguments)
