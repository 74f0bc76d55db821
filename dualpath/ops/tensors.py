"""Questions about tensors that any op asks."""

import torch
from torch import Tensor

_PLAIN = (Tensor, torch.nn.Parameter)


def needs_torch_dispatch(*tensors: Tensor | None) -> bool:
    """Whether anything in torch has to see this call. Going round it saves much host time."""
    return is_intercepted(*tensors) or records_gradients(*tensors)


def records_gradients(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def is_intercepted(*tensors: Tensor | None) -> bool:
    """Whether a compiler, a tensor subclass or a mode has to see this call as one op."""
    if torch.compiler.is_compiling():
        return True
    for tensor in tensors:
        if tensor is not None and type(tensor) not in _PLAIN:
            return True
    first = tensors[0]
    return bool(
        (first is not None and first.is_meta)
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def shares_storage(tensor: Tensor, *others: Tensor) -> bool:
    address = tensor.untyped_storage().data_ptr()
    return any(other.untyped_storage().data_ptr() == address for other in others)


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether it is an expanded view. Like torch, this doesn't look for subtler overlaps."""
    strides = tensor.stride()
    return (
        0 in strides
        and any(
            stride == 0 and size > 1 for size, stride in zip(tensor.shape, strides, strict=True)
        )
        and tensor.numel() > 0
    )
