"""What an expert layer's kernels need of a call, and the launch. It imports the DSL lazily."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dualpath.cute_kernels.grouped_gemm.common.launch import Call, layout_objections
from dualpath.cute_kernels.grouped_gemm.moe.common.config import (
    MOST_CHUNKS,
    MOST_EXPERTS,
    SHORTEST_CHUNK,
    VECTOR,
    BackwardConfig,
    ForwardConfig,
)
from dualpath.cute_kernels.jit import launcher
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.launcher import address
from dualpath.runtime.tracing import minimum
from dualpath.specs.buffers import ceil_div
from dualpath.specs.grouped_gemm import Storage, WeightGradientCall
from dualpath.specs.moe import (
    MoeBackwardCall,
    MoeCall,
    MoeGradients,
    MoeOutputs,
    Projection,
    has_work,
)

if TYPE_CHECKING:
    from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments
    from dualpath.cute_kernels.grouped_gemm.moe.common.arguments import Routing

# It takes a GEMM's configuration, call and result, and gives what `arguments_of` gives.
ArgumentsOf = Callable[[Any, Call, Tensor], tuple["Arguments", tuple[Tensor, ...]]]
Choose = Callable[..., Any]  # It gives an architecture's configuration for one kind of GEMM.

_MAX_GATHER_STRIDE = 1 << 31


def forward_of(call: MoeCall | MoeBackwardCall) -> MoeCall:
    return call if isinstance(call, MoeCall) else call.forward


def transposed(projection: Projection) -> Projection:
    """The matrices that a gradient passes back through."""
    return Projection(projection.weights.mT, Storage())


def _kind(call: MoeCall, projection: Projection) -> tuple[torch.dtype, Storage, str]:
    return call.x.dtype, projection.storage, "columns" if projection.by_column else "rows"


def forward_config(call: MoeCall, gate: Choose, plain: Choose) -> ForwardConfig[Any, Any]:
    return ForwardConfig(
        up=gate(*_kind(call, call.up), call.activation, backward=False),
        down=plain(*_kind(call, call.down), False),
    )


def backward_config(
    call: MoeCall, gate: Choose, plain: Choose, gradient: Choose
) -> BackwardConfig[Any, Any]:
    return BackwardConfig(
        dpreactivation=gate(*_kind(call, transposed(call.down)), call.activation, backward=True),
        dx=plain(*_kind(call, transposed(call.up)), False),
        dup=gradient(call.x.dtype, transposed=call.up.by_column),
        ddown=gradient(call.x.dtype, transposed=not call.down.by_column),
    )


def expert_objections(experts: int) -> list[str]:
    if experts > MOST_EXPERTS:
        return [f"there are {experts} experts; it takes up to {MOST_EXPERTS}"]
    return []


def chunks_of(choices: int) -> int:
    return minimum(ceil_div(choices, SHORTEST_CHUNK), MOST_CHUNKS)


def layer_objections(call: MoeCall | MoeBackwardCall) -> list[str]:
    forward = forward_of(call)
    if not (forward.rows and forward.experts):
        return []
    sizes = {"hidden": forward.x.shape[1], "inner": forward.inner}
    reasons = [
        f"the {name} size is {size}; it needs a multiple of {VECTOR}"
        for name, size in sizes.items()
        if size % VECTOR
    ]
    reasons += expert_objections(forward.experts)
    matrices = {"x": forward.x, "out": forward.out}
    if isinstance(call, MoeBackwardCall):
        matrices |= {"dout": call.dout, "preactivation": call.preactivation}
    for name, matrix in matrices.items():
        if matrix is not None:
            reasons += layout_objections(name, matrix)
            if matrix.shape[0] > 1 and 2 * matrix.stride(0) >= _MAX_GATHER_STRIDE:
                reasons.append(f"{name}'s rows are 2^31 bytes apart or more")
    for name, projection in (("up", forward.up), ("down", forward.down)):
        weights, scales = projection.weights, projection.weight_scales
        reasons += layout_objections(name, weights.mT if projection.by_column else weights)
        if scales is not None and scales.data_ptr() % 4:
            reasons.append(f"{name}'s scales don't start on a 4-byte boundary")
    return reasons


def routing_of(call: MoeCall) -> tuple["Routing", Tensor, Tensor]:
    """Returns the routing kernels' arguments, the offsets that they write, and their scratch."""
    from dualpath.cute_kernels.grouped_gemm.moe.common.arguments import Routing, table_of

    x, experts, chunks = call.x, call.experts, chunks_of(call.rows)
    offsets = x.new_empty((experts,), dtype=torch.int32)
    scratch = x.new_empty((3 * call.rows + chunks * experts,), dtype=torch.int32)
    first, apart = scratch.data_ptr(), 4 * call.rows
    routing = Routing(
        ids=table_of(call.expert_ids),
        weights=table_of(call.expert_weights),
        tokens=x.shape[0],
        top_k=call.top_k,
        experts=experts,
        no_expert=experts,
        chunks=chunks,
        offsets=offsets.data_ptr(),
        row_of_choice=first,
        token_of_row=first + apart,
        weight_of_row=first + 2 * apart,
        counts=first + 3 * apart,
    )
    return routing, offsets, scratch


def _gathered(gemm: "Arguments", rows: int, blocks: int) -> "Arguments":
    """Turns the arguments for a GEMM of the tokens into those for a GEMM of the layer's rows."""
    return gemm._replace(problem=gemm.problem._replace(rows=rows), out=0, blocks=blocks)


def launch_forward(
    chosen: Build, arguments_of: ArgumentsOf, blocks: int, call: MoeCall, outputs: MoeOutputs
) -> None:
    """The GEMM that gathers gets `blocks`."""
    from dualpath.cute_kernels.grouped_gemm.moe.common import arguments as fields

    if not has_work(call, outputs):
        return
    config, x, rows, kept = chosen.config, call.x, call.rows, outputs.preactivation
    routing, offsets, _scratch = routing_of(call)
    hidden, terms = x.new_empty((rows, call.inner)), x.new_empty((rows, x.shape[1]))
    up, _up_scratch = arguments_of(config.up, call.up.on(x, offsets), hidden)
    down, _down_scratch = arguments_of(config.down, call.down.on(hidden, offsets), terms)
    # Before a GEMM with decoded weights, a setup kernel reads every row.
    spare_rows = rows if config.down.storage.decoded else config.down.tokens
    arguments = fields.ForwardArguments(
        routing=routing,
        hidden=fields.Hidden(call.inner, address(kept), hidden.data_ptr(), 0, 0, spare_rows),
        up=_gathered(up, rows, blocks),
        down=down,
        out=fields.rows_of(outputs.out),
    )
    launcher.launch(chosen, call.device, arguments)


def launch_backward(
    chosen: Build,
    arguments_of: ArgumentsOf,
    blocks: int,
    call: MoeBackwardCall,
    outputs: MoeGradients,
) -> None:
    from dualpath.cute_kernels.grouped_gemm.moe.common import arguments as fields

    config, forward, dout = chosen.config, call.forward, call.dout
    if not has_work(forward, outputs):
        return
    x, rows, inner = forward.x, forward.rows, forward.inner
    routing, offsets, _scratch = routing_of(forward)
    dpreactivation, alive = x.new_empty((rows, 2 * inner)), list[Any]()
    parts = ceil_div(inner, config.dpreactivation.dot_features)
    dots = x.new_empty((rows, parts), dtype=torch.float32)

    def gemm(config: Any, call: Call, out: Tensor) -> "Arguments":
        arguments, scratch = arguments_of(config, call, out)
        alive.append((call, out, scratch))
        return arguments

    first = gemm(config.dpreactivation, transposed(forward.down).on(dout, offsets), dpreactivation)
    dx = dup = ddown = fields.ABSENT_GEMM
    if outputs.dx is not None:
        terms = x.new_empty((rows, x.shape[1]))
        dx = gemm(config.dx, transposed(forward.up).on(dpreactivation, offsets), terms)
    if outputs.dup is not None:
        dup = gemm(config.dup, WeightGradientCall(dpreactivation, x, offsets), outputs.dup)
    if outputs.ddown is not None:
        hidden = x.new_empty((rows, inner))
        ddown = gemm(config.ddown, WeightGradientCall(hidden, dout, offsets), outputs.ddown)
    addresses = call.preactivation.data_ptr(), ddown.tokens.address, dpreactivation.data_ptr()
    arguments = fields.BackwardArguments(
        routing=routing,
        hidden=fields.Hidden(inner, *addresses, dots.data_ptr(), config.dx.tokens),
        dpreactivation=_gathered(first, rows, blocks),
        dx=dx,
        dup=dup,
        ddown=ddown,
        down_bias=fields.table_of(forward.down.bias),
        summed_dx=fields.rows_of(outputs.dx),
        dweights=fields.table_of(outputs.dexpert_weights),
        dup_bias=fields.table_of(outputs.dup_bias),
        ddown_bias=fields.table_of(outputs.ddown_bias),
    )
    launcher.launch(chosen, call.device, arguments)
