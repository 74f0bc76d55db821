"""Host-side TMA descriptors of K and V, which clip a tile at the end of its keys.

TMA clips only at a tensor's edge. So a descriptor's axes are (entry, head, end, row, feature).
Both `end` and `row` step over tokens, and `row` is one tile long. A box that starts within `row`
runs over its edge, and gets zeros from there on.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import replayed
from dualpath.specs.attention import dense_strides
from dualpath.triton_kernels.common import runtime

_PANEL_BYTES = 128
_MAX_STRIDE_BYTES = 1 << 30  # A descriptor starts a tile's rows before its tensor.


class _Base(NamedTuple):
    """What Triton reads of a descriptor's tensor. This one starts before the real tensor."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


def can_describe(tensor: Tensor, width: int) -> bool:
    """A tile has `width` features. Triton loads it in panels, and each must hold a real feature.

    For a box that is wholly out of bounds, TMA reads at the descriptor's start.
    """
    if (width - tensor.shape[-1]) * tensor.itemsize >= _PANEL_BYTES:
        return False
    *strides, feature_stride = dense_strides(tensor)
    if feature_stride != 1 or not tensor.numel() or not all(tensor.stride()):
        return False
    sizes = [stride * tensor.itemsize for stride in strides]
    return not any(x % 16 for x in (*sizes, tensor.data_ptr())) and all(
        size < _MAX_STRIDE_BYTES for size in sizes
    )


@replayed
def launch(
    k: Tensor, v: Tensor, arch: Architecture, kernel: Any, /, *args: Any, **kwargs: Any
) -> None:
    """Launches the forward kernel. Plans can't trace a descriptor, so each replay makes them."""
    shape = kwargs["SHAPE"]
    if k.itemsize == 1:
        k, v = k if shape.fp8_scores else k.view(torch.uint8), v.view(torch.uint8)
    boxes = {"k_front": (k, shape.width), "k_tail": (k, shape.tail_width), "v": (v, shape.width_v)}
    for name, (tensor, width) in boxes.items():
        if width:
            kwargs[f"{name}_boxes"] = _describe(tensor, shape.columns, width)
    runtime.launch(arch, kernel, *args, **kwargs)


def _describe(tensor: Tensor, keys: int, width: int) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    entries, rows, heads, features = (1, *tensor.shape)[-4:]
    entry, token, head, _ = dense_strides(tensor)
    return TensorDescriptor(
        _Base(tensor.data_ptr() - keys * token * tensor.itemsize, tensor.dtype),
        [entries, heads, rows + 1, keys, features],
        [entry, head, token, token, 1],
        [1, 1, 1, keys, width],
    )
