"""Sends tensors to other ranks while kernels run."""

from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor


def start(
    group: dist.ProcessGroup, tensors: Mapping[int, Tensor]
) -> Callable[[], dict[int, Tensor]]:
    """Starts sending each tensor to the rank that is its key further on. All have one shape.

    It returns a function that makes the current stream wait, and gives the tensors that came from
    the ranks as far back. They travel in one collective, since a second would have to wait for
    multiprocessors that the attention kernel has taken by then.
    """
    if not tensors:
        return dict
    rank, ranks = group.rank(), group.size()
    targets = {(rank + distance) % ranks: distance for distance in tensors}
    sources = {(rank - distance) % ranks: distance for distance in tensors}
    ordered = [tensors[targets[target]] for target in sorted(targets)]
    sent = torch.stack(ordered) if len(ordered) > 1 else ordered[0].contiguous()[None]
    received = torch.empty_like(sent)
    splits = ([int(peer in peers) for peer in range(ranks)] for peers in (sources, targets))
    work = dist.all_to_all_single(received, sent, *splits, group=group, async_op=True)

    def finish() -> dict[int, Tensor]:
        work.wait()
        return {sources[source]: received[i] for i, source in enumerate(sorted(sources))}

    return finish
