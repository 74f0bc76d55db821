"""Where a work tile lies. The scheduler fills these records, and the kernels and masks read them.

A tile's rows are (token, query head) pairs of one KV head, with heads varying fastest. The kernel
for dK and dV schedules the transposed problem, so there "query" and "key" swap meanings.
"""

from typing import NamedTuple

import triton.language as tl


class WorkTile(NamedTuple):
    """One tile of query rows. Tokens count from the start of the sequence."""

    sequence: tl.tensor
    entry: tl.tensor  # The index along a dense tensor's batch axis, or 0 in a packed tensor.
    q_row: tl.tensor  # Where the sequence starts along Q's token axis.
    q_length: tl.tensor
    k_row: tl.tensor  # Where it starts along K's.
    k_length: tl.tensor
    kv_head: tl.tensor
    head: tl.tensor  # Each row's query head.
    token: tl.tensor  # Each row's token.
    first_token: tl.tensor
    last_token: tl.tensor  # The token of the last row that is in the sequence.
    skipped_heads: tl.tensor  # Earlier tiles have this many heads of the first token.


class Rows(NamedTuple):
    """The indices of a tile's rows in Q and in the output."""

    entry: tl.tensor
    row: tl.tensor  # The index along the token axis.
    head: tl.tensor
    live: tl.tensor  # False for rows past the end of the sequence.
