"""Activations with an NVFP4 format. The emulator, the interpreter and a GPU run the same cases."""

import functools
from typing import Any, NamedTuple

import torch

import dualpath
from dualpath import NVFP4
from tests.support.quantize import (
    GATED_KINDS,
    GRADIENT,
    PLAIN_KINDS,
    WEIGHT,
    assert_same_bits,
    assert_within_a_step,
    exact_function,
    random_state,
    varied,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
COLUMNS = NVFP4(rowwise=False, columnwise=True)


class Activated(NamedTuple):
    kind: str
    fmt: NVFP4
    shape: tuple[int, ...]  # It is that of the forward result.
    dtype: torch.dtype = BF16
    backward: bool = False
    strided: bool = False
    options: dict[str, Any] = {}  # noqa: RUF012

    @property
    def name(self):
        return "gated_" * (self.kind in GATED_KINDS) + "activation" + "_backward" * self.backward

    def arguments(self):
        """Those of the public function, without the format."""
        *leading, columns = self.shape
        x = varied(*leading, columns * (1 + (self.kind in GATED_KINDS)), dtype=self.dtype)
        tensors = {"x": None if self.kind == "identity" else x}
        if self.backward:
            tensors["dy"] = varied(*self.shape, dtype=self.dtype)
        if self.strided:
            tensors = {name: x.mT.contiguous().mT for name, x in tensors.items()}
        return tensors | {"kind": self.kind} | self.options

    def check(self):
        """The judge is the reference's quantizer, on this path's plain result."""
        given, state = self.arguments(), random_state(self.fmt)
        function = functools.partial(getattr(dualpath, self.name), **given)
        fused, plain = function(fmt=self.fmt, **state), function()
        if given.get("dbias"):
            (fused, dbias), (plain, _) = fused, plain
            _check_dbias(dbias, given)
        with dualpath.force("reference"):
            assert_same_bits(fused, dualpath.quantize(plain, self.fmt, **state))


def _check_dbias(dbias, given):
    terms = given["dy"].double()
    if given["x"] is not None:
        x = given["x"].double().requires_grad_()
        (terms,) = torch.autograd.grad(exact_function(given["kind"], x), x, terms)
    terms = terms.flatten(0, -2)
    assert dbias.dtype == given["dy"].dtype
    assert_within_a_step(dbias, terms.sum(0), 2**-20 * terms.abs().sum(0))


def _backward(kind, fmt, shape, dtype=BF16, strided=False, **options):
    return Activated(kind, fmt, shape, dtype, True, strided, options)


# A negative offset makes -0 of the zeros outside the tensor, which odd lines would show.
_SIGNED = {"offset": -1.0}
CASES = {
    "swiglu": Activated("swiglu", NVFP4(swizzle=True), (2, 70, 272)),
    "paired": _backward("swiglu", GRADIENT, (80, 256)),
    "dbias": _backward("gelu", GRADIENT, (147, 144), dbias=True),
    "identity": _backward("identity", NVFP4(), (70, 48), FP16, dbias=True),
    "short runs": _backward("geglu", WEIGHT, (48, 96), FP16, interleave=32),
    "alternating": _backward("situ_glu", COLUMNS, (32, 72), interleave=1),
    "odd rows": Activated("clamped_swiglu", WEIGHT, (37, 48), options=_SIGNED | {"interleave": 1}),
    "paired fp32": _backward("glu", NVFP4(columnwise=True), (19, 256), FP32, interleave=128),
    "general": Activated("clamped_swiglu", GRADIENT, (37, 45), strided=True, options=_SIGNED),
    "general gradients": _backward("reglu", WEIGHT, (21, 69), strided=True, interleave=3),
    "general dbias": _backward("silu", NVFP4(stochastic=True), (67, 131), FP32, dbias=True),
}
EVERY_KIND = {
    kind + " backward" * backward: Activated(kind, NVFP4(), (20, 128), backward=backward)
    for kind in PLAIN_KINDS + GATED_KINDS
    for backward in (False, True)
}
