"""Keeps a weight's quantized copy from one micro-batch to the next.

A tensor's version misses fused optimizers, writes through `.data`, replays of CUDA graphs and
FSDP's refills. So an unchanged version is not enough. A copy is kept only for a parameter that an
optimizer steps, and every step drops it. It is reused while gradients are being accumulated or FSDP
leaves the weight gathered, and only on the stream and within the capture that made it.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from dualpath.errors import CrossCheckError
from dualpath.formats import QuantizedTensor
from dualpath.runtime import captures, records, settings, torch_private, tracing

_Matrix = tuple[Tensor, Tensor, torch_private.GatheredParameter | None]


@dataclass(slots=True)
class _Copy:
    quantized: QuantizedTensor
    stamp: Hashable
    gradient_version: int | None  # It is that of the parameter's `.grad` when the copy was made.


@dataclass
class _Stepped:
    """A parameter since its optimizer's last step."""

    parameter: "weakref.ref[Tensor]"
    # It is set if FSDP gathers this parameter from the shards that the optimizer steps.
    gathered: torch_private.GatheredParameter | None = None
    copy: _Copy | None = None

    def drop_copy(self) -> None:
        self.copy = None


# A weight is found by its storage and offset, so views and a DTensor's shard find their parameter.
_stepped: "weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, _Stepped]]"
_stepped = weakref.WeakKeyDictionary()
_step_was_captured = False
_compiled_step_ran = False


def for_forward(
    weight: Tensor, kind: Hashable, quantize: Callable[[], QuantizedTensor]
) -> QuantizedTensor | None:
    """The kept copy of a weight that is being trained, or None if none can be kept."""
    _watch_optimizers()
    found = _find(weight, kind)
    if found is None:
        return None
    entry, parameter, stamp = found
    copy, gradient = entry.copy, None
    if entry.gathered is None:
        gradient = None if (grad := parameter.grad) is None else grad._version
        is_accumulating = copy is not None and gradient not in (None, copy.gradient_version)
        # Checkpointing runs the forward pass again before any gradient has arrived.
        stands_still = is_accumulating or torch_private.is_in_backward()
    elif entry.gathered.lasts_until_backward():
        stands_still = True  # Only a new gather changes it, and freeing it drops the copy.
    else:
        return None
    if copy and stands_still and copy.stamp == stamp:
        if settings.cross_checking() and not torch_private.is_captured(weight):
            _check(copy.quantized, quantize())
        return copy.quantized
    entry.copy = copy = None  # This frees it first.
    entry.copy = copy = _Copy(quantize(), stamp, gradient)
    return copy.quantized


def for_backward(weight: Tensor, kind: Hashable) -> QuantizedTensor | None:
    """The copy that `for_forward` kept, if there is one."""
    found = _find(weight, kind)
    if found is None:
        return None
    entry, _, stamp = found
    copy = entry.copy
    return copy.quantized if copy and copy.stamp == stamp else None


def _find(weight: Tensor, kind: Hashable) -> tuple[_Stepped, Tensor, Hashable] | None:
    """The weight's entry, its parameter, and the stamp that a copy needs in order to serve now."""
    if torch_private.is_watching() or type(weight) not in tracing.PLAIN_TENSORS:
        return None
    if _compiled_step_ran:
        _drop_all_copies()
    by_offset: dict[Any, _Stepped] | None = _stepped.get(weight.untyped_storage())
    entry = by_offset.get(weight.storage_offset()) if by_offset else None
    if entry is None or (parameter := entry.parameter()) is None:
        return None
    # Another stream might read the copy before it is written, and another graph before any replay.
    queue = captures.queue_of(weight)
    if queue is None or (_step_was_captured and queue.capture is None):
        return None
    # Compiled code makes views outside autograd, and those don't share their base's version.
    version = (weight if weight.requires_grad else torch_private.local_shard(parameter))._version
    layout = weight.shape, weight.stride(), weight.dtype
    return entry, parameter, (kind, parameter._version, version, layout, queue)


def _drop_all_copies() -> None:
    global _compiled_step_ran
    for by_offset in list(_stepped.values()):
        for entry in by_offset.values():
            entry.drop_copy()
    _compiled_step_ran = False


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """A step may move the weights between calls of its closure, so nothing is kept meanwhile."""
    for _parameter, local, _gathered in _matrices(optimizer):
        entry = _stepped.get(local.untyped_storage(), {}).pop(int(local.storage_offset()), None)
        if entry is not None:
            entry.drop_copy()  # FSDP's callback may still hold the entry.


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    global _step_was_captured, _compiled_step_ran
    if torch.compiler.is_compiling():
        _compiled_step_ran = True  # Dynamo repeats this assignment whenever the step runs.
    for parameter, local, gathered in _matrices(optimizer):
        # From now on, a replay can change the weights with no trace on the host.
        _step_was_captured = _step_was_captured or torch_private.is_captured(local)
        entry = _Stepped(weakref.ref(parameter), gathered)
        _stepped.setdefault(local.untyped_storage(), {})[int(local.storage_offset())] = entry
        if gathered is not None:
            gathered.on_free(entry.drop_copy)


def _matrices(optimizer: torch.optim.Optimizer) -> list[_Matrix]:
    """Each parameter that could be a layer's weight, with the tensor that holds its memory."""
    if torch.compiler.is_compiling():
        return []  # Dynamo can't trace a look at their storage.
    parameters = (x for group in optimizer.param_groups for x in group["params"] if x.ndim > 1)
    found: list[_Matrix] = [(x, torch_private.local_shard(x), None) for x in parameters]
    if sharded := {id(x) for x, local, _ in found if local is not x}:
        found += [
            (unsharded, torch_private.local_shard(unsharded), gathered)
            for x, unsharded, gathered in torch_private.GatheredParameter.all()
            if id(x) in sharded
        ]
    return [
        x for x in found if type(x[1]) in tracing.PLAIN_TENSORS and x[1].layout == torch.strided
    ]


def _check(kept: QuantizedTensor, fresh: QuantizedTensor) -> None:
    pairs = zip(*[records.tensors(x).values() for x in (kept, fresh)], strict=True)
    if not all(torch.equal(*[x.flatten().view(torch.uint8) for x in pair]) for pair in pairs):
        raise CrossCheckError(
            "a weight changed between two micro-batches of one optimizer step without a change of "
            "its version, so its quantized copy is stale. Write to it under torch.no_grad(), and "
            "not through .data"
        )
