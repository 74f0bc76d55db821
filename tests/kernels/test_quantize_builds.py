"""What the compiled quantization kernels use, read on a machine with no GPU."""

import pytest
import torch

from dualpath import MXFP8, BlockFP8, dispatch
from dualpath.cute_kernels.quantize import launch
from dualpath.runtime import architectures, registry
from tests.support import offline
from tests.support.quantize import BOTH, E5M2

pytestmark = pytest.mark.offline

MATRIX = torch.ones(128, 512, dtype=torch.bfloat16)
CALLS = [
    ("quantize", {"x": MATRIX, "fmt": BOTH, "with_amax": True}),
    ("fake_quantize", {"x": MATRIX.half(), "fmt": BlockFP8((128, 128))}),
    (
        "activation_backward",
        {"dy": MATRIX.float(), "x": MATRIX.float(), "kind": "gelu", "dbias": True},
    ),
    (
        "gated_activation",
        {"x": MATRIX, "kind": "situ_glu", "fmt": BlockFP8(columnwise=True), "interleave": 1},
    ),
    (
        "gated_activation_backward",
        {"dy": MATRIX[:, :256], "x": MATRIX, "kind": "swiglu", "fmt": BOTH},
    ),
    (
        "gated_activation_backward",
        {"dy": MATRIX[:, :9], "x": MATRIX[:, :18], "kind": "clamped_swiglu", "fmt": MXFP8(E5M2)},
    ),
]


@pytest.mark.parametrize(
    ("name", "arguments", "vectorized"),
    [
        pytest.param(
            *call, vectorized, marks=() if vectorized == (i % 2 == 0) else pytest.mark.matrix
        )
        for i, call in enumerate(CALLS)
        for vectorized in (True, False)
    ],
)
def test_hopper_quantizer_has_no_spills(name, arguments, vectorized):
    build = launch.vector_build if vectorized else launch.general_build
    call = dispatch.prepare(registry.find(name), **arguments)
    compiled = offline.cute_kernel(build(architectures.named("sm_90"), call))
    assert not compiled.spilled
    assert ("LDG.E.128" in compiled.code) == vectorized
