"""The Triton path's sort, and what its kernels compile to."""

import pytest
import torch

from dualpath.runtime import architectures
from dualpath.triton_kernels.grouped_gemm.moe.launch import sort
from tests.support import DEVICE, assert_same, offline, on_gpu
from tests.support.kernel_families import CALLS
from tests.support.moe import routing


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "kind"),
    [
        (1, 1, 1, "mixed"),
        (128, 2, 300, "mixed"),
        (257, 1, 3, "skewed"),
        (100, 7, 6, "mixed"),
        (90, 3, 2, "none"),
        (150, 2, 129, "mixed"),
        on_gpu(512, 8, 128, "uniform"),
        on_gpu(4097, 1, 5, "one"),
        on_gpu(65536, 8, 384, "mixed"),
        on_gpu(65536, 4, 8, "skewed"),
        on_gpu(100_000, 2, 80_000, "mixed"),
    ],
)
def test_sort(allocations, tokens, top_k, experts, kind):
    ids, weights = routing(kind, tokens, top_k, experts), torch.rand(tokens, top_k, device=DEVICE)
    found = sort(architectures.of(DEVICE), ids, weights, experts)

    keys, order = ids.where((ids >= 0) & (ids < experts), experts).flatten().sort(stable=True)
    assert_same(found.offsets.long(), keys.bincount(minlength=experts)[:experts].cumsum(0))
    assert_same(found.rows.long(), order.argsort().view(tokens, top_k))
    assert_same(found.tokens.long(), order // top_k)
    assert_same(found.weights, weights.flatten()[order] * (keys < experts))


@pytest.mark.offline
@pytest.mark.parametrize(
    "family",
    [
        "moe rows many",
        *(
            pytest.param(f"moe {x}", marks=pytest.mark.matrix)
            for x in ("columns many", "backward rows", "backward columns")
        ),
    ],
)
def test_gathering_and_gating_leave_hoppers_gemms_pipelined(family):
    name, given = CALLS[family]
    kernels = offline.triton_kernels("sm_90", name, **given)
    gemms = [x for x in kernels if x.name in ("grouped_gemm", "weight_gradient")]
    assert len(gemms) == (2 if name == "moe" else 4)
    for kernel in gemms:
        ptx = kernel.asm["ptx"]
        assert "wgmma" in ptx and "cp.async.bulk.tensor" in ptx
        assert kernel.metadata.shared >= 4 * (128 + 256) * 64 * 2  # Both operands have 4 stages.
        assert "st.global.b16" not in ptx
