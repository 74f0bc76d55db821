"""The expert layer for many tokens builds on a machine with no GPU."""

import pytest
import torch

from dualpath import MXFP4, NVFP4, BlockFP8
from dualpath.cute_kernels.grouped_gemm.moe.sm80 import launch as sm80
from dualpath.cute_kernels.grouped_gemm.moe.sm90 import launch
from dualpath.runtime import architectures, registry
from tests.support import offline
from tests.support.moe import GPT_OSS, call_of

pytestmark = pytest.mark.offline

HOPPER = architectures.named("sm_90")
LAYERS = {
    "plain": {},
    "gpt-oss": GPT_OSS | {"weights": "columns"},
    "situ": {"activation": "situ_glu"},
    "mxfp4": GPT_OSS | {"weights": MXFP4()},
    "nvfp4": {"weights": NVFP4()},
    "block fp8": {"weights": BlockFP8((128, 128))},
}


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("moe_backward", "plain"),
        *(pytest.param("moe", x, marks=pytest.mark.matrix) for x in LAYERS),
        *(pytest.param("moe_backward", x, marks=pytest.mark.matrix) for x in ("gpt-oss", "situ")),
    ],
)
def test_it_neither_spills_nor_serialises(name, layer):
    call = call_of(name, tokens=300, **LAYERS[layer])
    code, _, spilled, shared = offline.cute_kernel(launch.build(HOPPER, call))
    assert not spilled
    assert max(shared) <= HOPPER.family.shared_bytes
    assert code.count("GMMA") >= 4 * code.count("WARPGROUP.ARRIVE") > 0


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("name", "layer", "gpu", "most_spilled"),
    [
        ("moe", "mxfp4", "sm_80", 0),
        ("moe", "gpt-oss", "sm_120", 0),
        ("moe_backward", "plain", "sm_80", 0),
        ("moe_backward", "gpt-oss", "sm_120", 32),  # A few addresses are reloaded for each tile.
    ],
)
def test_the_spills_of_the_warp_mma_layer(name, layer, gpu, most_spilled):
    arch, call = architectures.named(gpu), call_of(name, tokens=300, **LAYERS[layer])
    _, _, spilled, shared = offline.cute_kernel(sm80.build(arch, call), sass=False)
    assert spilled <= most_spilled
    assert max(shared) <= arch.family.shared_bytes


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"inner": 48, "interleave": 24}, "interleave is 24"),
        ({"inner": 48, "weights": NVFP4()}, "down has rows of 24 bytes"),
    ],
)
def test_what_the_warp_mma_layer_leaves_to_triton(options, reason):
    assert reason in sm80.objections(architectures.named("sm_80"), call_of("moe", **options))[0]


@pytest.mark.parametrize(("tokens", "fits"), [(31, True), (32, False)])
def test_hopper_gathers_only_from_what_its_offsets_reach(tokens, fits):
    call, wide = call_of("moe_backward", tokens=tokens), 1 << 29
    far = torch.empty_strided(call.dout.shape, (wide, 1), dtype=call.dout.dtype, device="meta")
    cases = {"dout": call._replace(dout=far), "x": call.forward._replace(x=far)}
    for name, each in cases.items():
        reasons = [] if fits else [f"{name} spans 2^35 bytes or more"]
        assert launch.objections(HOPPER, each) == reasons


def test_sizes_choose_only_the_height_of_the_down_projection():
    sizes = [(3, 2, 4, 96, 64), (700, 1, 2, 64, 88), (90, 8, 40, 8, 176), (300, 4, 3, 128, 8)]
    names = "tokens", "top_k", "experts", "hidden", "inner"
    for name, count in (("moe", 2), ("moe_backward", 1)):
        calls = [call_of(name, **dict(zip(names, each, strict=True))) for each in sizes]
        assert not any(launch.objections(HOPPER, call) for call in calls)
        assert len({launch.build(HOPPER, call) for call in calls}) == count
        for call in calls:
            small = registry.find(name).checks.miniature(call)
            assert launch.build(HOPPER, small) == launch.build(HOPPER, call)


def test_a_first_use_check_covers_more_than_the_call_asks_for():
    forward, backward = (call_of(name, tokens=1) for name in ("moe", "moe_backward"))
    small = registry.find("moe").checks.miniature(forward._replace(keeps_preactivation=True))
    assert small.rows > 32 * small.experts
    frozen = backward._replace(wanted=backward.wanted._replace(dup=False, ddown=False))
    op = registry.find("moe_backward")
    assert all(x is not None for x in op.allocate(op.checks.miniature(frozen)))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"inner": 20}, "the inner size is 20"),
        ({"hidden": 12}, "the hidden size is 12"),
        ({"interleave": 4}, "interleave is 4"),
        ({"experts": 4097, "hidden": 8, "inner": 8}, "there are 4097 experts"),
    ],
)
def test_what_the_hopper_layer_refuses(options, reason):
    assert reason in " ".join(launch.objections(HOPPER, call_of("moe", **options)))
