"""Sends the package's calls on CPU tensors to an emulated GPU."""

import contextlib
import functools
import types

import pytest
import torch

import dualpath
from dualpath.cute_kernels.jit import cache
from dualpath.runtime import architectures, torch_private
from tests.emulator import builds, host
from tests.emulator.device import Device
from tests.support import ALLOCATORS, forget_plans


@contextlib.contextmanager
def emulated(name, multiprocessors=2, **options):
    """Within the block, calls take the CuTe path as on the GPU `name`, and run on the emulator.

    It yields the `Device`, which takes the `options`.
    """
    device = Device(architectures.named(name, multiprocessors), **options)

    def kernel(build):
        return types.SimpleNamespace(launch=functools.partial(host.call, device, builds.of(build)))

    with pytest.MonkeyPatch.context() as patch, dualpath.force("cute"):
        patch.delenv("DUALPATH_ARCH", raising=False)
        patch.setattr(architectures, "of", lambda _: device.arch)
        patch.setattr(cache, "kernel", kernel)
        patch.setattr(torch_private, "current_stream", lambda _: 0)
        forget_plans(patch)
        _watch_tensors(patch, device.memory)
        yield device


def _watch_tensors(patch, memory):
    """Kernels get bare addresses, so a tensor is mapped when its address is taken."""
    address_of = torch.Tensor.data_ptr

    def add(tensor, empty):
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu:
            memory.add(tensor, empty)
        return tensor

    def watched(allocate):
        return lambda *args, **kwargs: add(allocate(*args, **kwargs), empty=True)

    patch.setattr(torch.Tensor, "data_ptr", lambda x: address_of(add(x, empty=False)), False)
    for owner, name in ALLOCATORS:
        patch.setattr(owner, name, watched(getattr(owner, name)))
