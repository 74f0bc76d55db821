"""Which calls the Hopper kernel takes, and its launch. It imports the DSL lazily."""

from dualpath.cute_kernels.attention.latent_attention.launch import launch, operand_objections
from dualpath.cute_kernels.attention.latent_attention.sm90.config import (
    BOX_ROWS,
    NO_BOXES,
    TILE_KEYS,
    LatentConfig,
)
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, hopper_objections
from dualpath.cute_kernels.jit.target import SM90
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.latent_attention import LatentCall, LatentOutputs

MODULE = "dualpath.cute_kernels.attention.latent_attention.sm90.kernel"


def objections(arch: Architecture, call: LatentCall) -> list[str]:
    reasons = hopper_objections(arch) or operand_objections(call)
    return reasons or build_objections(lambda: build(arch, call))


def build(arch: Architecture, call: LatentCall) -> Build:
    """A box of keys must not cross into another page."""
    page_size = TILE_KEYS if call.page_table is None else call.latent.shape[1]
    box_rows = next((rows for rows in BOX_ROWS if page_size % rows == 0), NO_BOXES)
    return Build(MODULE, LatentConfig(call.latent.dtype, box_rows), SM90)


@inlined
def run(arch: Architecture, call: LatentCall, outputs: LatentOutputs) -> None:
    launch(build(arch, call), arch.multiprocessors, call, outputs)
