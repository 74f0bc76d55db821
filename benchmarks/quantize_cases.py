"""The quantization calls that are timed, and their inputs."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

import dualpath
from benchmarks import WORKLOADS
from dualpath import MXFP8, BlockFP8
from dualpath.specs.activations import GATED_KINDS, PLAIN_KINDS

FORMATS: dict[str, MXFP8 | BlockFP8 | None] = {
    "both": MXFP8(columnwise=True, swizzle=True),
    "rowwise": MXFP8(swizzle=True),
    "columnwise": MXFP8(rowwise=False, columnwise=True, swizzle=True),
    "both, E5M2": MXFP8(torch.float8_e5m2, columnwise=True, swizzle=True),
    "both, compact": MXFP8(columnwise=True),
    "1x128 rowwise": BlockFP8(),
    "1x128 both": BlockFP8(columnwise=True),
    "128x128 rowwise": BlockFP8((128, 128)),
    "128x128 both": BlockFP8((128, 128), columnwise=True),
    "plain": None,
}
HEADLINE = ("quantize", "swiglu", "swiglu backward")
OPERATIONS = (
    "quantize",
    *(f"{kind}{suffix}" for kind in (*GATED_KINDS, *PLAIN_KINDS) for suffix in ("", " backward")),
    "gelu backward dbias",
    "identity backward dbias",
)


def _shape(name: str) -> tuple[int, int]:
    spec = (WORKLOADS["gated"] | WORKLOADS["quantize"])[name]
    return spec["rows"], spec.get("out_cols") or spec["cols"]


@dataclass(frozen=True)
class Case:
    group: str
    operation: str
    format: str
    dtype: torch.dtype = torch.bfloat16
    shape: tuple[int, int] = _shape("mlp")  # The forward result has this shape.

    def bind(
        self, device: str = "cuda"
    ) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        kind, *suffixes = self.operation.split()
        rows, columns = self.shape
        fmt, gated = FORMATS[self.format], kind in GATED_KINDS
        x = _normal(rows, 2 * columns if gated else columns, self.dtype, device, "x")
        if kind in ("quantize", "fake_quantize"):
            return getattr(dualpath, kind), (x, fmt), {}
        if kind == "dequantize":
            assert fmt is not None
            with dualpath.force("reference"):
                return (
                    dualpath.dequantize,
                    (dualpath.quantize(x, fmt),),
                    {"columnwise": not fmt.rowwise},
                )
        options = (
            {"interleave": 1}
            if "alternating" in suffixes
            else {"dbias": True}
            if "dbias" in suffixes
            else {}
        )
        if "backward" not in suffixes:
            return (
                dualpath.gated_activation if gated else dualpath.activation,
                (x, kind, fmt),
                options,
            )
        dy = _normal(rows, columns, self.dtype, device, "dy")
        backward = dualpath.gated_activation_backward if gated else dualpath.activation_backward
        return backward, (dy, None if kind == "identity" else x, kind, fmt), options


@functools.lru_cache(4)
def _normal(rows: int, columns: int, dtype: torch.dtype, device: str, role: str) -> torch.Tensor:
    return torch.randn(rows, columns, dtype=dtype, device=device)


def bytes_of(*trees: Any) -> int:
    return sum(leaf.nbytes for leaf in pytree.tree_leaves(trees) if isinstance(leaf, torch.Tensor))


def all_cases() -> list[Case]:
    cases = [
        Case("headline", operation, fmt, shape=_shape(shape))
        for shape in ("mlp", "mlp-tall", "small", "tail")
        for fmt in ("both", "rowwise")
        for operation in HEADLINE
    ]
    # One direction has the most arithmetic per byte, and both have the most in all.
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        cases += [
            Case("activations", operation, fmt, dtype)
            for operation in OPERATIONS
            for fmt in ("both", "rowwise")
            if dtype != torch.bfloat16 or operation not in HEADLINE
        ]
        cases += [
            Case("formats", operation, fmt, dtype)
            for operation in (*HEADLINE, "gelu", "situ_glu", "situ_glu backward")
            for fmt in list(FORMATS)[2:-1]
            if dtype == torch.bfloat16 or fmt in ("columnwise", "1x128 both", "128x128 rowwise")
        ]
    others = [("swiglu", "plain"), ("swiglu backward", "plain"), ("gelu", "plain")]
    others += [("swiglu alternating", "both"), ("swiglu backward alternating", "both")]
    others += [
        (operation, fmt)
        for operation in ("fake_quantize", "dequantize")
        for fmt in ("rowwise", "columnwise")
    ]
    return cases + [Case("other", *other) for other in others]
