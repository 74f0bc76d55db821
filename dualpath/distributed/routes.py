"""The two ways in which tokens go to their experts' ranks, and results come back."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from dualpath.distributed import groups, transfers


class Padded:
    """Every rank gets every token, and padding up to `capacity`. So no size depends on routing."""

    def __init__(self, tokens: int, capacity: int, group: dist.ProcessGroup) -> None:
        self.tokens, self.capacity, self.group = tokens, capacity, group

    def dispatch(self, x: Tensor, routing: Tensor) -> list[Tensor]:
        missing, ranks = (0, 0, 0, self.capacity - self.tokens), self.group.size()
        padded = pad(x, missing), pad(routing, missing, value=-1)
        copies = [rows.expand(ranks, -1, -1).flatten(0, 1) for rows in padded]
        return transfers.exchange(copies, self.group.group_name, None, None)

    def combine(self, results: Tensor) -> Tensor:
        (terms,) = transfers.exchange([results], self.group.group_name, None, None)
        by_rank = terms.unflatten(0, (self.group.size(), self.capacity))
        return by_rank[:, : self.tokens].sum(0, dtype=terms.dtype)


class Exact:
    """A token goes once to each rank that has any of its experts. The host reads the counts.

    `facts` travel with the counts, and must be the same on every rank.
    """

    def __init__(self, owners: Tensor, facts: Mapping[str, int], group: dist.ProcessGroup) -> None:
        ranks = torch.arange(group.size(), device=owners.device)
        needed = (owners == ranks[:, None, None]).any(2)
        shared = ranks.new_tensor(list(facts.values())).expand(group.size(), -1)
        sent = torch.cat([needed.sum(1, keepdim=True), shared], 1)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        told, heard = torch.stack([sent, received]).tolist()
        groups.check_same(
            [
                {name: type(facts[name])(x) for name, x in zip(facts, row[1:], strict=True)}
                for row in heard
            ]
        )
        self.group, self.sent, self.received = group, [x[0] for x in told], [x[0] for x in heard]
        # Copies are in the order of their ranks. `by_token` lists each token's, from its offset on.
        self.tokens = needed.nonzero_static(size=sum(self.sent))[:, 1].contiguous()
        self.by_token = self.tokens.argsort(stable=True)
        copies = needed.sum(0)
        self.offsets = copies.cumsum(0) - copies

    def dispatch(self, x: Tensor, routing: Tensor) -> list[Tensor]:
        copies = [_Linear.apply(rows, self._copy, self._add_up) for rows in (x, routing)]
        return transfers.exchange(copies, self.group.group_name, self.sent, self.received)

    def combine(self, results: Tensor) -> Tensor:
        (terms,) = transfers.exchange([results], self.group.group_name, self.received, self.sent)
        total: Tensor = _Linear.apply(terms, self._add_up, self._copy)
        return total

    def _copy(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.tokens)

    def _add_up(self, copies: Tensor) -> Tensor:
        """Unlike `index_add`, this adds a token's rows in FP32 and in a fixed order."""
        if copies.shape[0] == 0:
            return copies.new_zeros((self.offsets.shape[0], copies.shape[1]))
        return embedding_bag(self.by_token, copies.detach(), self.offsets, mode="sum")


class _Linear(torch.autograd.Function):
    """A linear function whose gradient is the given transpose, where torch's would use atomics."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        function: Callable[[Tensor], Tensor],
        transpose: Callable[[Tensor], Tensor],
    ) -> Tensor:
        ctx.functions = transpose, function
        return function(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Linear.apply(gradient, *ctx.functions), None, None
