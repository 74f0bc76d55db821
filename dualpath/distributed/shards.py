"""How a batch is divided among N ranks: token t is row `t // N` of rank `t % N`.

Every rank then has the same share of every sequence's causal triangle, to within one row, and the
layout depends on no length.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from dualpath.distributed import groups
from dualpath.ops.checks import INTEGERS, check_tensor, integer
from dualpath.specs.buffers import ceil_div


def shard(
    x: Tensor, *, group: dist.ProcessGroup | None = None, dim: int = 0, fill: float = 0
) -> Tensor:
    """This rank's tokens of the whole batch `x`, as a contiguous copy. Nothing is sent.

    Args:
        dim: The token axis. Of its T tokens, each of N ranks gets `ceil(T / N)`.
        fill: The value of the tokens that are added to make T a multiple of N.
    """
    group = groups.resolve(group)
    tokens = x.movedim(dim, 0)
    own = tokens[group.rank() :: group.size()]
    missing = ceil_div(tokens.shape[0], group.size()) - own.shape[0]
    padding = x.new_full((missing, *own.shape[1:]), fill)
    return torch.cat([own.movedim(0, dim), padding.movedim(0, dim)], dim).contiguous()


def unshard(
    x: Tensor, tokens: int, *, group: dist.ProcessGroup | None = None, dim: int = 0
) -> Tensor:
    """Gathers the whole batch of `tokens` tokens on every rank, from each rank's shard `x`.

    The gradient of `x` is its rows of the result's, which is right if all ranks compute the same
    loss from the result.
    """
    group, dim = groups.resolve(group), range(x.ndim)[dim]
    if ceil_div(integer("tokens", tokens), group.size()) != x.shape[dim]:
        raise ValueError(
            f"x has {x.shape[dim]} tokens along axis {dim}, but a shard of {tokens} tokens among "
            f"{group.size()} ranks has {ceil_div(tokens, group.size())}"
        )
    shards = [x.new_empty(x.shape) for _ in range(group.size())]
    dist.all_gather(shards, x.detach().contiguous(), group=group)
    shards[group.rank()] = x
    return torch.stack(shards, dim + 1).flatten(dim, dim + 1).narrow(dim, 0, tokens)


def shard_positions(
    cu_seqlens: Tensor, tokens: int, *, group: dist.ProcessGroup | None = None
) -> Tensor:
    """The int64 position in its sequence of each token of this rank's shard, or 0 for padding.

    `cu_seqlens` and `tokens` are those of the whole batch.
    """
    group = groups.resolve(group)
    check_prefix(cu_seqlens)
    if integer("tokens", tokens) < 0:
        raise ValueError(f"tokens is {tokens}; it must not be negative")
    edges = edges_of(cu_seqlens, tokens)
    own, starts = locate(edges, ceil_div(tokens, group.size()), group.rank(), group.size())
    return (own - starts).where(own < edges[-1], 0)


def check_prefix(cu_seqlens: Tensor, device: torch.device | None = None) -> None:
    check_tensor("cu_seqlens", cu_seqlens, INTEGERS, device, "q")
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens has shape {tuple(cu_seqlens.shape)}; it must be (B + 1,)")


def edges_of(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """The tokens at which sequences start and end. Bad values are clamped as the kernels do."""
    return (cu_seqlens.long() - cu_seqlens[:1]).clamp(0, tokens).cummax(0).values


def rows_before(tokens: Tensor, rank: int, ranks: int) -> Tensor:
    """How many of that rank's rows lie before each of these tokens."""
    return (tokens + (ranks - 1 - rank)) // ranks


def locate(edges: Tensor, rows: int, rank: int, ranks: int) -> tuple[Tensor, Tensor]:
    """The token that each row of a shard holds, and the first token of its sequence."""
    own = torch.arange(rows, device=edges.device) * ranks + rank
    return own, edges[torch.searchsorted(edges, own, right=True) - 1]
