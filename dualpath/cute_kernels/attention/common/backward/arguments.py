"""The launch arguments of the backward kernels."""

from typing import NamedTuple

from cutlass import Int32, Int64

from dualpath.cute_kernels.attention.common.arguments import Arguments, Operand
from dualpath.specs import attention_metadata as layout

# The metadata describes the transposed problem, so its sides are swapped.
KEY_START, KEY_LENGTH = layout.Q_START, layout.Q_LENGTH
QUERY_START, QUERY_LENGTH = layout.K_START, layout.K_LENGTH


class BackwardArguments(NamedTuple):
    forward: Arguments
    dout: Operand
    dlse: Operand
    delta: Operand  # Only the sinks' gradient needs it.
    dq: Operand
    dk: Operand  # Like dV, it has `parts` heads for each of K's.
    dv: Operand
    statistics: Int64  # `scratch.py` gives the layout of these three.
    dq_accum: Int64
    dq_semaphores: Int64
    parts: Int32
    tokens: Int32  # This counts the whole query buffer.


def transposed(args: BackwardArguments) -> Arguments:
    """The problem whose rows are keys. Its forward work tiles are the backward pass's."""
    forward, problem = args.forward, args.forward.problem
    heads = problem.heads_kv * args.parts
    problem = problem._replace(
        heads_q=heads, heads_kv=heads, left=problem.right, right=problem.left
    )
    return forward._replace(queries=forward.keys, keys=forward.queries, problem=problem)
