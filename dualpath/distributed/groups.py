"""Checks of a process group, and of the arguments that its ranks must share."""

from collections.abc import Mapping, Sequence

import torch.distributed as dist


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


def check_same(by_rank: Sequence[Mapping[str, object]]) -> None:
    """Every rank has the whole list, so all raise and none is left waiting."""
    for rank, facts in enumerate(by_rank):
        for name, value in facts.items():
            if value != by_rank[0][name]:
                raise ValueError(
                    f"{name} is {by_rank[0][name]} on the group's rank 0 and {value} on its rank "
                    f"{rank}; it must be the same on all"
                )
