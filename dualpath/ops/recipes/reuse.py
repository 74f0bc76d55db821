"""Keeps a weight's quantized copy from one micro-batch to the next.

A tensor's version misses fused optimizers, writes through `.data`, replays of CUDA graphs and
FSDP's refills. So an unchanged version is not enough. A copy is reused only while gradients are
being accumulated for a parameter that an optimizer steps, and every step drops it.
"""

import functools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from dualpath.errors import CrossCheckError
from dualpath.formats import QuantizedTensor
from dualpath.runtime import records, settings, torch_private, tracing


@dataclass(frozen=True)
class _Copy:
    quantized: QuantizedTensor
    stamp: Hashable
    gradient_version: int | None  # It is that of the parameter's `.grad` when the copy was made.


@dataclass
class _Stepped:
    """A parameter since its optimizer's last step."""

    parameter: "weakref.ref[Tensor]"
    copy: _Copy | None = None


# A weight is found by its storage and offset, so views and a DTensor's shard find their parameter.
_stepped: "weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, _Stepped]]"
_stepped = weakref.WeakKeyDictionary()
_step_was_captured = False


def for_forward(
    weight: Tensor, kind: Hashable, quantize: Callable[[], QuantizedTensor]
) -> QuantizedTensor | None:
    """The kept copy of a weight that is being trained, or None if none can be kept."""
    _watch_optimizers()
    entry, parameter = _find(weight)
    if entry is None or parameter is None:
        return None
    stamp, copy = _stamp(weight, parameter, kind), entry.copy
    gradient = None if parameter.grad is None else parameter.grad._version
    is_accumulating = copy is not None and gradient not in (None, copy.gradient_version)
    # Checkpointing runs the forward pass again before any gradient has arrived.
    if copy and copy.stamp == stamp and (is_accumulating or torch_private.is_in_backward()):
        if settings.cross_checking():
            _check(copy.quantized, quantize())
        return copy.quantized
    entry.copy = copy = None  # This frees it first.
    entry.copy = copy = _Copy(quantize(), stamp, gradient)
    return copy.quantized


def for_backward(weight: Tensor, kind: Hashable) -> QuantizedTensor | None:
    """The copy that `for_forward` kept, if there is one."""
    entry, parameter = _find(weight)
    copy = None if entry is None else entry.copy
    if copy is None or parameter is None or copy.stamp != _stamp(weight, parameter, kind):
        return None
    return copy.quantized


def _find(weight: Tensor) -> tuple[_Stepped | None, Tensor | None]:
    if _step_was_captured or torch_private.is_watching() or torch_private.is_captured(weight):
        return None, None
    entry = None
    if type(weight) in tracing.PLAIN_TENSORS:
        entry = _stepped.get(weight.untyped_storage(), {}).get(int(weight.storage_offset()))
    return entry, None if entry is None else entry.parameter()


def _stamp(weight: Tensor, parameter: Tensor, kind: Hashable) -> Hashable:
    """It has the stream, because another stream might read the copy before it is written."""
    stream = torch_private.current_stream(weight.device.index) if weight.is_cuda else None
    layout = weight.shape, weight.stride(), weight.dtype
    return kind, parameter._version, weight._version, layout, stream


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """A step may move the weights between calls of its closure, so nothing is kept meanwhile."""
    for _parameter, local in _matrices(optimizer):
        _stepped.get(local.untyped_storage(), {}).pop(int(local.storage_offset()), None)


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    global _step_was_captured
    for parameter, local in _matrices(optimizer):
        # From now on, a replay can change the weights with no trace on the host.
        _step_was_captured = _step_was_captured or torch_private.is_captured(local)
        by_offset = _stepped.setdefault(local.untyped_storage(), {})
        by_offset[int(local.storage_offset())] = _Stepped(weakref.ref(parameter))


def _matrices(optimizer: torch.optim.Optimizer) -> list[tuple[Tensor, Tensor]]:
    """Each parameter that could be a layer's weight, with the tensor that holds its memory."""
    if torch.compiler.is_compiling():
        return []  # A compiled step changes the parameters' versions.
    parameters = (x for group in optimizer.param_groups for x in group["params"] if x.ndim > 1)
    pairs = ((x, torch_private.local_shard(x)) for x in parameters)
    return [
        (x, y) for x, y in pairs if type(y) in tracing.PLAIN_TENSORS and y.layout == torch.strided
    ]


def _check(kept: QuantizedTensor, fresh: QuantizedTensor) -> None:
    pairs = zip(*[records.tensors(x).values() for x in (kept, fresh)], strict=True)
    if not all(torch.equal(*[x.flatten().view(torch.uint8) for x in pair]) for pair in pairs):
        raise CrossCheckError(
            "a weight changed between two micro-batches of one optimizer step without a change of "
            "its version, so its quantized copy is stale. Write to it under torch.no_grad(), and "
            "not through .data"
        )
