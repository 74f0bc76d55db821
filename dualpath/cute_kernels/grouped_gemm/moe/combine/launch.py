"""Which calls the combining kernel takes, and its launch. It imports the DSL lazily."""

from dataclasses import dataclass

import torch

from dualpath.cute_kernels.grouped_gemm.moe.common.config import VECTOR
from dualpath.cute_kernels.jit import launcher
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.support import build_objections, nvidia_objections
from dualpath.cute_kernels.jit.target import target_of
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.tracing import inlined
from dualpath.specs.grouped_gemm import GemmOutputs
from dualpath.specs.moe import CombineCall

MODULE = "dualpath.cute_kernels.grouped_gemm.moe.combine.kernel"


@dataclass(frozen=True)
class CombineConfig:
    dtype: torch.dtype
    weighted: bool


def build(arch: Architecture, call: CombineCall) -> Build:
    config = CombineConfig(call.terms.dtype, call.row_weights is not None)
    return Build(MODULE, config, target_of(arch))


def objections(arch: Architecture, call: CombineCall) -> list[str]:
    reasons, columns = nvidia_objections(arch), call.terms.shape[1]
    if columns % VECTOR:
        reasons.append(f"a row has {columns} values; it needs a multiple of {VECTOR}")
    if call.terms.data_ptr() % 16:
        reasons.append("terms doesn't start on a 16-byte boundary")
    return reasons or build_objections(lambda: build(arch, call))


@inlined
def run(arch: Architecture, call: CombineCall, outputs: GemmOutputs) -> None:
    from dualpath.cute_kernels.grouped_gemm.moe.combine.kernel import Arguments
    from dualpath.cute_kernels.grouped_gemm.moe.common.arguments import Routing, rows_of, table_of

    if not call.has_work(outputs.out):
        return
    routing = Routing(
        ids=table_of(None),
        weights=table_of(None),
        tokens=call.rows.shape[0],
        top_k=call.rows.shape[1],
        experts=call.offsets.shape[0],
        no_expert=0,
        chunks=0,
        offsets=call.offsets.data_ptr(),
        row_of_choice=call.rows.data_ptr(),
        token_of_row=0,
        weight_of_row=launcher.address(call.row_weights),
        counts=0,
    )
    arguments = Arguments(routing, rows_of(call.terms), rows_of(outputs.out), call.terms.shape[1])
    launcher.launch(build(arch, call), call.device, arguments)
