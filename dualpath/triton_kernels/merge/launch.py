"""Launches of the Triton merge kernels, which take any call. It imports Triton lazily."""

import functools
from typing import Any

from dualpath.runtime.architectures import CPU, Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs import merge as spec
from dualpath.specs.attention import lse_strides
from dualpath.specs.buffers import ceil_div
from dualpath.specs.merge import Gradients, Launch, MergeBackwardCall, MergeCall, Part
from dualpath.triton_kernels.common import runtime


@inlined
def run(arch: Architecture, call: MergeCall | MergeBackwardCall, outputs: Part | Gradients) -> None:
    spec.run_in_groups(functools.partial(_launch, arch), spec.whole(call, outputs))


def _launch(arch: Architecture, launch: Launch) -> None:
    from dualpath.triton_kernels.common.integers import disguised
    from dualpath.triton_kernels.merge.kernels import merge, merge_backward

    (rows, tokens, heads, size), width = launch.extents, launch.width

    def operand(part: Part) -> tuple[Any, ...]:
        (*outer, inner), of_lse = launch.strides(part)
        of_out = (*(stride // width for stride in outer), inner)
        return part.out, disguised(of_out), part.lse, disguised(of_lse)

    operands = [tuple(map(operand, launch.padded_parts)), operand(launch.merged)]
    if launch.gradients is not None:
        strides = lse_strides(launch.gradients.dlses[0], launch.lse_token_major)
        operands.append((*launch.gradients, disguised(strides)))
    # The interpreter pays per operation, not per element.
    tile_rows = 256 if arch.family is CPU else 16
    runtime.launch(
        arch,
        merge if launch.gradients is None else merge_backward,
        ceil_div(rows, tile_rows),
        *operands,
        *(len(launch.parts), rows, tokens, heads, size // width),
        WIDTH=width,
        ROWS=tile_rows,
        FEATURES=64,
        num_warps=4,
        enable_fp_fusion=True,
    )
