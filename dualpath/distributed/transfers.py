"""Sends tensors between ranks, by all-to-all."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dualpath.runtime import torch_private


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
    gets, gives = ([int(peer in peers) for peer in range(ranks)] for peers in (sources, targets))
    work = dist.all_to_all_single(received, sent, gets, gives, group=group, async_op=True)
    assert work is not None

    def finish() -> dict[int, Tensor]:
        work.wait()
        return {sources[source]: received[i] for i, source in enumerate(sorted(sources))}

    return finish


@torch.library.custom_op("dualpath::exchange", mutates_args=())
def exchange(
    tensors: list[Tensor], group: str, sent: list[int] | None, received: list[int] | None
) -> list[Tensor]:
    """Sends `sent[r]` rows of each tensor to rank r, or equal shares. Gradients travel back.

    It is one op for all the tensors, so that no rank's compiler or autograd can change their order.
    """
    results = _allocate(tensors, group, sent, received)
    for result, tensor in zip(results, tensors, strict=True):
        dist.all_to_all_single(
            result, tensor.contiguous(), received, sent, torch_private.process_group(group)
        )
    return results


def _allocate(
    tensors: list[Tensor], group: str, sent: list[int] | None, received: list[int] | None
) -> list[Tensor]:
    rows = tensors[0].shape[0] if received is None else sum(received)
    return [x.new_empty((rows, *x.shape[1:])) for x in tensors]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _, ctx.group, ctx.sent, ctx.received = inputs


def _send_back(ctx: Any, gradients: list[Tensor]) -> tuple[list[Tensor], None, None, None]:
    return exchange(gradients, ctx.group, ctx.received, ctx.sent), None, None, None


exchange.register_fake(_allocate)
exchange.register_autograd(_send_back, setup_context=_save)
