"""Runs an op on DTensors, as the local op on each rank's shards.

For each dimension of the mesh, it takes the first of the op's splits that keeps a sharded input as
it is. If there is none, the inputs are gathered along that dimension, as for torch's own ops. A
plain tensor counts as replicated.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from dualpath.runtime import records
from dualpath.runtime.registry import AnyOp, Split

Choices = Sequence[Split | None]


def run(op: AnyOp, args: Any, call: Callable[[AnyOp, Any], Any]) -> Any:
    args = op.prepare_shards(args)
    tensors = records.tensors(args)
    distributed = {path: x for path, x in tensors.items() if isinstance(x, DTensor)}
    if not distributed:
        return call(op, args)
    mesh, splits = _mesh(distributed), op.splits(args)
    choices: list[Split | None] = []
    for dim in range(mesh.ndim):
        fitting = [x for x in splits if _divides(x, tensors, _shares(x, [*choices, x], mesh))]
        choices.append(_keeping_a_shard(fitting, distributed, dim))

    local = records.replace(args, Tensor, lambda path, x: _local(op, path, x, choices, mesh))
    for split in splits:
        if split.localize is not None and any(split is chosen for chosen in choices):
            local = split.localize(
                local, _index(split, choices, mesh), _shares(split, choices, mesh)
            )
    outputs = records.replace(
        call(op, local), Tensor, lambda name, x: _global(name, x, choices, mesh, tensors)
    )
    return outputs._replace(**op.buffers(args))


def _mesh(distributed: dict[str, DTensor]) -> DeviceMesh:
    first, *others = distributed
    mesh = distributed[first].device_mesh
    for path in others:
        if distributed[path].device_mesh != mesh:
            raise ValueError(f"{path} is on another device mesh than {first}; they must share one")
    return mesh


def _shares(split: Split, choices: Choices, mesh: DeviceMesh) -> int:
    return math.prod([mesh.size(dim) for dim, chosen in enumerate(choices) if chosen is split])


def _index(split: Split, choices: Choices, mesh: DeviceMesh) -> int:
    """Which of the split's shares this rank has."""
    index = 0
    for dim, chosen in enumerate(choices):
        if chosen is split:
            index = index * mesh.size(dim) + mesh.get_local_rank(dim)
    return index


def _axis(split: Split | None, path: str, tensor: Tensor) -> int | None:
    axis = None if split is None else split.inputs.get(records.without_index(path))
    return None if axis is None or not -tensor.ndim <= axis < tensor.ndim else axis % tensor.ndim


def _extents(split: Split, tensors: dict[str, Tensor]) -> list[int]:
    """The sizes of the axes that the split divides, in the order of the op's fields."""
    axes = [(x, _axis(split, path, x)) for path, x in tensors.items()]
    return [x.shape[axis] for x, axis in axes if axis is not None]


def _divides(split: Split, tensors: dict[str, Tensor], shares: int) -> bool:
    extents = _extents(split, tensors)
    if not extents or split.multiple == 0:
        return bool(extents)
    return extents[0] % (shares * split.multiple) == 0 and not any(x % shares for x in extents)


def _keeping_a_shard(splits: list[Split], tensors: dict[str, DTensor], dim: int) -> Split | None:
    for path, tensor in tensors.items():
        for split in splits:
            axis = _axis(split, path, tensor)
            if axis is not None and tensor.placements[dim] == Shard(axis):
                return split
    return None


def _local(op: AnyOp, path: str, tensor: Tensor, choices: Choices, mesh: DeviceMesh) -> Tensor:
    axes = [_axis(split, path, tensor) for split in choices]
    placements = tuple([Replicate() if axis is None else Shard(axis) for axis in axes])
    if not isinstance(tensor, DTensor):
        if not tensor.requires_grad and axes == [None] * mesh.ndim:
            return tensor
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
    if tuple(tensor.placements) != placements:
        if path in op.written:
            raise ValueError(
                f"{path} has placements {tensor.placements}; it must have {placements}"
            )
        tensor = tensor.redistribute(mesh, placements)
    # Each rank adds its part to the gradient of a tensor that a split replicates.
    gradient = [
        Partial() if split is not None and axis is None else placement
        for split, axis, placement in zip(choices, axes, placements, strict=True)
    ]
    return tensor.to_local(grad_placements=gradient)


def _global(
    name: str, local: Tensor, choices: Choices, mesh: DeviceMesh, inputs: dict[str, Tensor]
) -> DTensor:
    placements: list[Placement] = []
    shape, uneven = list(local.shape), False
    for dim, split in enumerate(choices):
        axis = None if split is None else split.outputs.get(name)
        if split is None or axis is None:
            placements.append(Replicate())
        elif isinstance(axis, str):
            placements.append(Partial(axis))
        else:
            placements.append(Shard(axis % local.ndim))
            shape[axis] = (
                shape[axis] * mesh.size(dim) if split.multiple else _extents(split, inputs)[0]
            )
            uneven = uneven or not split.multiple
    if not uneven:
        return DTensor.from_local(local, mesh, placements, run_check=False)
    strides = tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
    return DTensor.from_local(
        local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=strides
    )
