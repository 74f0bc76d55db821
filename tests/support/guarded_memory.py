"""Tensors next to unmapped addresses, where even TMA's stray reads fault."""

import types

import torch

_PAGE = 2 << 20


def _checked(result):
    status, *values = result
    assert status == 0, status
    return values[0] if values else None


def guarded(tensor, at_end):
    """A contiguous copy that starts, or ends, where its mapping does. It is never freed."""
    from cuda.bindings import driver

    size = -(-max(tensor.nbytes, 1) // _PAGE) * _PAGE
    memory = driver.CUmemAllocationProp()
    memory.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    memory.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    memory.location.id = tensor.device.index
    access = driver.CUmemAccessDesc()
    access.location = memory.location
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    start = int(_checked(driver.cuMemAddressReserve(size + 16 * _PAGE, 0, 0, 0))) + 8 * _PAGE
    _checked(driver.cuMemMap(start, size, 0, _checked(driver.cuMemCreate(size, memory, 0)), 0))
    _checked(driver.cuMemSetAccess(start, size, [access], 1))

    address = start + (size - tensor.nbytes) * at_end
    array = {"shape": (tensor.nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
    raw = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=array), device="cuda")
    return raw.view(tensor.dtype).view(tensor.shape).copy_(tensor)
