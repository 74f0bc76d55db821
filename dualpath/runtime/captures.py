"""Tells one capture of a CUDA graph from another."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.runtime import torch_private


class Queue(NamedTuple):
    """Work in one queue runs in order, so it may read what earlier work there has written."""

    stream: int
    capture: Hashable = None  # It is None for work that runs at once.


_DEFAULT = Queue(0)


def queue_of(tensor: Tensor) -> Queue | None:
    """Where work on this tensor goes now, or None within a capture that can't be identified."""
    if not tensor.is_cuda:
        return _DEFAULT
    device = tensor.get_device()
    stream = torch_private.current_stream(device)
    if not stream:
        return _DEFAULT  # CUDA can't capture the default stream.
    if device != torch_private.current_device():
        with torch.cuda.device(device):
            return queue_of(tensor)
    if not torch_private.is_captured(tensor):
        return Queue(stream)
    capture = _capture_id(stream)
    return None if capture is None else Queue(stream, capture)


def _capture_id(stream: int) -> int | None:
    """CUDA gives no two captures of a process the same number. torch doesn't pass it on."""
    if torch.version.hip:
        return None
    try:
        from cuda.bindings import driver
    except ImportError:
        return None
    error, status, number, *_ = driver.cuStreamGetCaptureInfo(driver.CUstream(stream))
    is_active = status == driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
    return int(number) if error == driver.CUresult.CUDA_SUCCESS and is_active else None
