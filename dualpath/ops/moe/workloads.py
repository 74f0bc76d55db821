"""The calls on which an expert layer's kernel that has only been emulated is tried and timed."""

from typing import Any

from dualpath.ops.moe.miniature import Call, Size, made_up, miniature
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.registry import Workloads


def _edge_cases(call: Call, arch: Architecture) -> Call:
    return miniature(call)


def _layer(call: Call, arch: Architecture) -> Call:
    """Each multiprocessor gets several work tiles of each GEMM."""
    return made_up(call, Size(max(arch.multiprocessors // 8, 2), 512, 2048, 1024))


def _closest(call: Call) -> str:
    return "layer"


WORKLOADS = Workloads[Any](
    makers={"edge-case": _edge_cases, "layer": _layer}, timed=("layer",), closest=_closest
)
