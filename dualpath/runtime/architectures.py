"""The one description of a GPU, which dispatch, tile choice and device code all go by."""

import functools
from dataclasses import dataclass

import torch

from dualpath.runtime import settings

_KIB = 1024


@dataclass(frozen=True)
class Family:
    """GPUs that take the same kernels and tiles."""

    name: str
    shared_bytes: int  # The most shared memory that one block may have.
    mma: str | None  # The kind of MMA instruction, or None if we have no kernels for the family.


AMPERE = Family("Ampere (8.0, 8.7)", 163 * _KIB, "mma.sync")
ADA = Family("Ampere and Ada (8.6, 8.9)", 99 * _KIB, "mma.sync")
HOPPER = Family("Hopper (9.0)", 227 * _KIB, "wgmma")
BLACKWELL = Family("Blackwell (10.x, 11.x)", 227 * _KIB, "tcgen05")
BLACKWELL_RTX = Family("Blackwell (12.x)", 99 * _KIB, "mma.sync")
LATER_NVIDIA = Family("NVIDIA, after 12.x", 99 * _KIB, "mma.sync")
AMD = Family("AMD", 64 * _KIB, "mfma")
CPU = Family("CPU", 0, None)
OTHER = Family("no supported GPU", 0, None)

_BY_MAJOR = {8: ADA, 9: HOPPER, 10: BLACKWELL, 11: BLACKWELL, 12: BLACKWELL_RTX}


@dataclass(frozen=True)
class Architecture:
    """A GPU's family, size and instructions.

    Attributes:
        name: "sm_90", "gfx942", or a torch device type.
        present: The GPU that kernels are compiled for. It is `name` unless `DUALPATH_ARCH` is set.
    """

    name: str
    family: Family
    multiprocessors: int
    present: str

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, such as 89. It is 0 for any other device."""
        return int(self.name[3:]) if self.name.startswith("sm_") else 0

    @property
    def compares_magnitudes(self) -> bool:
        """Whether it has `min.xorsign.abs` and `max.xorsign.abs`."""
        return self.capability >= 86

    @property
    def converts_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def multiplies_bfloat(self) -> bool:
        return self.capability >= 90

    @property
    def overlaps_launches(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= 90

    @property
    def adds_vectors(self) -> bool:
        """Whether one `red` adds up to four floats to global memory."""
        return self.capability >= 90

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90

    @property
    def converts_microscaling(self) -> bool:
        """Whether it has the instructions that convert to E8M0 and E2M1."""
        return self.capability >= 100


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
    # No other GPU can stand in for tensor memory, so such a part's kernels are always its own.
    played = device.type == "cuda" and named(name).family is not BLACKWELL
    return named(name, present=real(device).name if played else None)


@functools.cache
def _played(name: str, gpu: Architecture) -> Architecture:
    role = named(name, gpu.multiprocessors, gpu.name)
    if (
        role.family.shared_bytes > gpu.family.shared_bytes
        or role.converts_fp8 > gpu.converts_fp8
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
