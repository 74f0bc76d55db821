"""Checks of a process group, and of the arguments that its ranks must share."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from dualpath import dispatch
from dualpath.runtime import frontend, settings


def resolve(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """None is the group of all ranks, as in torch's collectives."""
    group = dist.group.WORLD if group is None else group
    if isinstance(group, dist.ProcessGroup):
        return group
    if group is None:
        raise RuntimeError("there is no process group; call torch.distributed.init_process_group")
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"rank {dist.get_rank()} is not in group")
    raise TypeError(
        f"group is a {type(group).__name__}; it must be a ProcessGroup, such as a DeviceMesh's "
        "get_group() returns"
    )


def refuse_dtensors(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if frontend.is_distributed(tensor):
            raise TypeError(f"{name} is a DTensor; it must be this rank's own, as from to_local()")


def is_checking(like: Tensor) -> bool:
    """Whether debug mode is on, and may read from that tensor's device."""
    return settings.cross_checking() and not dispatch.skips_check(like)


def check_across(facts: Mapping[str, object], group: dist.ProcessGroup) -> None:
    by_rank: list[Any] = [None] * group.size()
    dist.all_gather_object(by_rank, facts, group=group)
    check_same(by_rank)


def check_same(by_rank: Sequence[Mapping[str, object]]) -> None:
    """Every rank has the whole list, so all raise and none is left waiting."""
    for rank, facts in enumerate(by_rank):
        for name, value in facts.items():
            if value != by_rank[0][name]:
                raise ValueError(
                    f"{name} is {by_rank[0][name]} on the group's rank 0 and {value} on its rank "
                    f"{rank}; it must be the same on all"
                )
