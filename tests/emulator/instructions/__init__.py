"""The instructions that the emulator knows, a family to a module."""

from tests.emulator.instructions import (  # noqa: F401
    arithmetic,
    barriers,
    collectives,
    control,
    conversions,
    cp_async,
    integers,
    loads,
    mbarriers,
    mma,
    moves,
    tcgen05,
    tcgen05_mma,
    tensor_maps,
    tma,
    wgmma,
)
