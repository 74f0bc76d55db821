"""GPU families, described once."""

import functools
from dataclasses import dataclass

import torch

from dualpath.runtime import settings

_KIB = 1024


@dataclass(frozen=True)
class Family:
    name: str
    shared_bytes: int  # the most one block may have
    mma: str | None  # the kind of matrix instruction; None: no GPU that we have kernels for
    tma: bool = False
    fp4_conversion: bool = False


AMPERE = Family("Ampere (8.0, 8.7)", 163 * _KIB, "mma.sync")
ADA = Family("Ampere and Ada (8.6, 8.9)", 99 * _KIB, "mma.sync")
HOPPER = Family("Hopper (9.0)", 227 * _KIB, "wgmma", tma=True)
BLACKWELL = Family("Blackwell (10.x, 11.x)", 227 * _KIB, "tcgen05", tma=True, fp4_conversion=True)
BLACKWELL_RTX = Family("Blackwell (12.x)", 99 * _KIB, "mma.sync", tma=True, fp4_conversion=True)
LATER_NVIDIA = Family("NVIDIA, after 12.x", 99 * _KIB, "mma.sync")
AMD = Family("AMD", 64 * _KIB, "mfma")
CPU = Family("CPU", 0, None)
OTHER = Family("no supported GPU", 0, None)

_BY_MAJOR = {8: ADA, 9: HOPPER, 10: BLACKWELL, 11: BLACKWELL, 12: BLACKWELL_RTX}


@dataclass(frozen=True)
class Architecture:
    name: str  # "sm_90", "gfx942", or a torch device type
    family: Family
    multiprocessors: int
    present: str  # the GPU that kernels are compiled for: `name`, unless DUALPATH_ARCH differs

    @property
    def converts_to_fp8(self) -> bool:
        """It has NVIDIA's instruction for that, which came within a family: at 8.9."""
        return self.name.startswith("sm_") and int(self.name[3:]) >= 89


def named(name: str, multiprocessors: int = 1, present: str | None = None) -> Architecture:
    if name in ("sm_80", "sm_87"):
        family = AMPERE
    elif name.startswith("sm_"):
        major = int(name[3:]) // 10
        family = OTHER if major < 8 else _BY_MAJOR.get(major, LATER_NVIDIA)
    elif name.startswith("gfx"):
        family = AMD
    else:
        family = CPU if name == "cpu" else OTHER
    return Architecture(name, family, multiprocessors, present or name)


def of(device: torch.device) -> Architecture:
    """What dispatch and tile choice go by, for a call that will run on `device`."""
    name = settings.architecture()
    return real(device) if name is None or device.type != "cuda" else _played(name, real(device))


def supposed(name: str, device: torch.device) -> Architecture:
    """The GPU `name`, for a call that is only explained. So `device` may be anything."""
    return named(name, present=real(device).name if device.type == "cuda" else None)


@functools.cache
def _played(name: str, gpu: Architecture) -> Architecture:
    role = named(name, gpu.multiprocessors, gpu.name)
    if (
        role.family.shared_bytes > gpu.family.shared_bytes
        or role.converts_to_fp8 > gpu.converts_to_fp8
        or (role.family is HOPPER and gpu.family is not HOPPER)
        or (name.startswith("sm_") and gpu.family is AMD)
    ):
        raise ValueError(
            f"DUALPATH_ARCH is {name}, whose kernels need more than this {gpu.name} has; "
            "it works only for `dualpath.explain` and `dualpath info` here"
        )
    return role


@functools.cache
def real(device: torch.device) -> Architecture:
    if device.type != "cuda":
        return named(device.type)
    gpu = torch.cuda.get_device_properties(device)
    name = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return named(name, gpu.multi_processor_count)
