"""Launch arguments of the backward kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Int32, Int64
from torch import Tensor

from dualpath.cute_kernels.attention.common import arguments as forward_arguments
from dualpath.cute_kernels.attention.common.arguments import Arguments, Operand
from dualpath.specs import attention_metadata as layout
from dualpath.specs.attention import AttentionOutputs, total_rows
from dualpath.specs.attention_backward import BackwardCall

# The metadata describes the transposed problem, so its sides are swapped.
KEY_START, KEY_LENGTH = layout.Q_START, layout.Q_LENGTH
QUERY_START, QUERY_LENGTH = layout.K_START, layout.K_LENGTH


class BackwardArguments(NamedTuple):
    forward: Arguments
    dout: Operand
    dlse: Operand
    delta: Operand  # only wanted for the sinks' gradient
    dq: Operand
    dk: Operand  # with `parts` heads for each of K's, like dv
    dv: Operand
    statistics: Int64  # these three are laid out in `scratch`
    sums: Int64
    turns: Int64
    parts: Int32
    tokens: Int32  # of the whole query buffer


def pack(
    call: BackwardCall,
    gradients: Sequence[Tensor],
    delta: Tensor | None,
    scratch: Sequence[Tensor],
    counts: tuple[int, int],
) -> tuple[Any, ...]:
    (workspace, *per_token), (parts, blocks) = scratch, counts
    operand, per_row = forward_arguments.pack_operand, forward_arguments.pack_per_row
    return (
        forward_arguments.pack(call.forward, AttentionOutputs(*call[1:3]), workspace, blocks),
        operand(call.dout, call.dout.data_ptr()),
        per_row(call.dlse, call.forward.lse_token_major),
        per_row(delta, False),
        *(operand(tensor, tensor.data_ptr()) for tensor in gradients),
        *(tensor.data_ptr() for tensor in per_token),
        parts,
        total_rows(call.forward.q),
    )


def transposed(args: BackwardArguments) -> Arguments:
    """The problem whose rows are keys. Its forward units are the backward pass's."""
    forward, problem = args.forward, args.forward.problem
    heads = problem.heads_kv * args.parts
    problem = problem._replace(
        heads_q=heads, heads_kv=heads, left=problem.right, right=problem.left
    )
    return forward._replace(queries=forward.keys, keys=forward.queries, problem=problem)
