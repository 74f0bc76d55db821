"""Stands in for an H100's launches, so that host code can be tested on CPU tensors."""

import types
from array import array

import torch

from dualpath.cute_kernels.jit import cache, launcher
from dualpath.runtime import architectures, records, torch_private, tracing
from dualpath.triton_kernels.common import runtime
from tests.support import forget_plans

# Some builds of Python keep their heap at low addresses.
_LOWEST_ADDRESS = 1 << (40 if torch.empty(1).data_ptr() >> 40 else 22)


def pretend_hopper(monkeypatch):
    """All the host code of a CuTe launch runs. The compiled function is a built-in."""
    hopper = architectures.named("sm_90", 132)
    monkeypatch.delenv("DUALPATH_ARCH", raising=False)
    monkeypatch.setenv("DUALPATH_ON_FALLBACK", "ignore")
    monkeypatch.setattr(architectures, "of", lambda _: hopper)
    monkeypatch.setattr(cache, "kernel", lambda x: types.SimpleNamespace(launch=max, build=x))
    monkeypatch.setattr(torch_private, "current_stream", bool)
    forget_plans(monkeypatch)


def record_launches(monkeypatch):
    """Returns a list that gets each kernel's name and arguments, on either path."""
    launches = []

    def cute(kernel, pack, device, values):
        launches.append((kernel.build, tuple(array("q", pack(*values)))))

    def triton(arch, kernel, *args, **kwargs):
        # A tensor descriptor becomes its fields, so that its tensor is compared as the others are.
        args = [tuple(vars(x).values()) if hasattr(x, "block_shape") else x for x in args]
        launches.append((kernel.fn.__name__, (*args, *sorted(kwargs.items()))))

    pretend_hopper(monkeypatch)
    monkeypatch.setattr(launcher, "_launch", tracing.replayed(cute))
    monkeypatch.setattr(runtime, "launch", tracing.replayed(triton))
    return launches


def comparable(launches, inputs):
    """Addresses outside the `inputs` differ between runs, so they only say that they are there."""
    storages = [x.untyped_storage() for x in records.tensors(inputs).values()]

    def place(_, number):
        given = any(0 <= number - x.data_ptr() <= x.nbytes() for x in storages)
        return number if number < _LOWEST_ADDRESS or given else "fresh"

    def layout(_, x):
        return x.dtype, tuple(x.shape), x.stride() if x.numel() else None, x.data_ptr()

    return records.replace(records.replace(launches, torch.Tensor, layout), int, place)
