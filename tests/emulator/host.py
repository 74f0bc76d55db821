"""Runs the DSL's own host code without a driver, and gives its launches to a device."""

import ctypes
import functools
import json
import struct

import torch
import tvm_ffi

from tests.emulator import builds, ptx
from tests.emulator.faults import Unsupported
from tests.emulator.grid import Launch
from tests.emulator.kernel import Kernel

_Hook = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p)
)
_CONFIG, _ATTRIBUTE = struct.Struct("3I3IQQQI"), struct.Struct("I4x3I52x")
# These are values of cudaLaunchAttributeID. A policy for placing clusters changes no result.
_COOPERATIVE, _CLUSTER, _CLUSTER_POLICY, _OVERLAP = 2, 4, 5, 6
_DEVICE_TYPE_OFFSET, _CUDA = 8, 2  # In DLPack.


@functools.lru_cache(16)
def kernels(folder):
    registers = json.loads((folder / builds.REGISTERS).read_text())
    functions = ptx.parse((folder / builds.PTX).read_text())
    return {name: Kernel(function, registers[name]) for name, function in functions.items()}


@functools.cache
def _library(folder):
    path = str(folder / builds.HOST)
    return tvm_ffi.load_module(path), ctypes.CDLL(path)


def call(device, folder, *arguments):
    """Calls the compiled function in `folder`. Any CPU tensors pass as the GPU's."""
    (module, library), known, requests = _library(folder), kernels(folder), []

    @_Hook
    def hook(config, name, values):
        kernel = known[name.decode()]
        parameters = enumerate(kernel.function.parameters)
        copied = [ctypes.string_at(values[i], parameter.size) for i, parameter in parameters]
        *shape, shared_bytes, _, first, count = _CONFIG.unpack(
            ctypes.string_at(config, _CONFIG.size)
        )
        launch = Launch(kernel, tuple(shape[:3]), tuple(shape[3:]), copied, shared_bytes)
        requests.append((launch, ctypes.string_at(first, count * _ATTRIBUTE.size)))
        return 0

    ctypes.c_void_p.in_dll(library, "launch_hook").value = ctypes.cast(hook, ctypes.c_void_p).value
    ctypes.c_int.in_dll(library, "multiprocessors").value = device.arch.multiprocessors
    module[builds.ENTRY](*_on_device(device, arguments))
    device.run(*(_with_attributes(*request) for request in requests))


def _with_attributes(launch, attributes):
    for name, *value in _ATTRIBUTE.iter_unpack(attributes):
        if name == _CLUSTER:
            launch = launch._replace(cluster=tuple(value))
        elif name == _OVERLAP:
            launch = launch._replace(overlaps=bool(value[0]))
        elif name != _CLUSTER_POLICY and (name, value[0]) != (_COOPERATIVE, 0):
            raise Unsupported(f"the launch attribute {name}")
    return launch


def _on_device(device, value):
    if isinstance(value, tuple):
        return tuple(_on_device(device, x) for x in value)
    if not isinstance(value, torch.Tensor):
        return value
    device.memory.add(value)
    return as_if_on_gpu(value)


def as_if_on_gpu(value):
    capsule = torch.utils.dlpack.to_dlpack(value)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int.from_address(tensor + _DEVICE_TYPE_OFFSET).value = _CUDA
    return tvm_ffi.from_dlpack(capsule)
