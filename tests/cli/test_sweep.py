"""The default cases of `dualpath compare` reach every feature of the kernels, with few compiles."""

import functools
import itertools

import pytest
import torch

from dualpath import dispatch
from dualpath.cli.sweep import CASES_IN_A_ROUND, Case
from dualpath.cute_kernels.attention.decode.config import DecodeConfig
from dualpath.cute_kernels.attention.sm90.forward import config as forward_config
from dualpath.cute_kernels.grouped_gemm.sm90 import config as gemm_config
from dualpath.cute_kernels.quantize import config as quantize_config
from dualpath.reference import attention as reference
from dualpath.runtime import architectures, registry
from dualpath.specs import attention_backward, attention_metadata
from dualpath.triton_kernels.attention import launch as triton_launch
from dualpath.triton_kernels.attention import tiles
from tests.support.serving import E4M3

pytestmark = pytest.mark.offline

H100, CPU = architectures.named("sm_90", 132), torch.device("cpu")
FORWARD = "varlen_attention", "attention"
BACKWARD = "varlen_attention_backward", "attention_backward"


@functools.cache
def calls(*names):
    """The calls that a GPU gets. One of each variant is enough, and their tensors are large."""
    ops = map(registry.find, names)
    return [
        dispatch.prepare(op, **Case(op.name, 0, i).arguments(CPU, small=False))
        for op in ops
        for i in range(len(op.checks.variants))
    ]


def build(name, call):
    takers = (k for k in registry.find(name).kernels if k.build and not k.objections(H100, call))
    return next((kernel.build(H100, call) for kernel in takers), None)


def configs(*names):
    builds = (build(name, call) for name in names for call in calls(name))
    return [each.config for each in builds if each]


def features(found, *fields):
    return {tuple(getattr(each, field) for field in fields) for each in found}


def test_every_tile_of_the_hopper_attention_kernel():
    every = [
        forward_config.choose(dtype, d, dv, 1, False, torch.bfloat16, microscaled, 0, window)
        for dtype, microscaled in ((torch.bfloat16, False), (E4M3, False), (E4M3, True))
        for d, dv in itertools.product(range(16, 257 + 256 * (dtype != E4M3), 16), repeat=2)
        for window in (100, 400)
    ]
    decodes = [x for x in configs(*FORWARD) if isinstance(x, DecodeConfig)]
    assert features(decodes, "paged") == {(False,), (True,)}
    assert {x.kv_dtype.itemsize for x in decodes} == {1, 2}
    found = [x for x in configs(*FORWARD) if x not in decodes]
    tile = "tile_rows", "tile_keys", "feature_splits", "fp8", "microscaled"
    assert features(found, *tile) == features(every, *tile)
    assert features(found, "softcap") == {(False,), (True,)}
    assert {x.fp8 for x in found if x.page_rows} == {False, True}
    assert any(x.narrow_heads != x.wide_heads for x in found)
    assert any(x.out_dtype.itemsize == 1 for x in found)


def test_every_form_of_the_hopper_backward_kernel():
    found = [x for x in configs(*BACKWARD) if x.panels <= 4]
    assert {x.panels for x in found} == {1, 2, 3, 4}
    for field in ("wide", "softcap", "deterministic"):
        assert features(found, field) == {(False,), (True,)}
    forwards = [call.forward for call in calls(BACKWARD[0])]
    assert any(attention_backward.query_parts(x, 128, H100.multiprocessors) > 1 for x in forwards)


def test_every_tile_of_tritons_attention():
    forward = {tiles.choose(H100.family, *x.head_dims) for name in FORWARD for x in calls(name)}
    assert forward == set(tiles._HOPPER.values())
    dims = [x.forward.head_dims for name in BACKWARD for x in calls(name)]
    assert {tiles.choose_backward(H100.family, *x) for x in dims} == set(
        tiles._HOPPER_BACKWARD.values()
    )


def splits(call):
    """Runs Triton's setup kernel as an H100 would, and reads the most splits of a sequence."""
    arch, chosen = architectures.named("cpu", 132), tiles.choose(H100.family, *call.head_dims)
    workspace = triton_launch.schedule_queries(arch, call, chosen, slots=132).workspace
    spans = workspace[attention_metadata.SPANS : attention_metadata.order_offset(call.batch)]
    return spans.view(call.batch, -1)[:, attention_metadata.SPLITS].max()


def test_keys_are_split_in_each_kind_of_call():
    small = [x for name in FORWARD for x in calls(name) if x.may_split and x.batch < 10]
    kinds = {(x.dense, x.page_table is not None, x.fp8) for x in small if splits(x) > 1}
    assert kinds >= {
        (True, False, False), (False, False, False), (False, True, False), (False, True, True)
    }  # fmt: skip


@pytest.mark.parametrize("name", [FORWARD[0], BACKWARD[0]])
def test_attention_takes_several_waves(name):
    call = getattr(calls(name)[0], "forward", calls(name)[0])
    busy = sum(x.queries > 0 and x.keys > 0 for x in reference.sequences(call)) * call.k.shape[-2]
    assert busy > 4 * H100.multiprocessors


def test_every_tile_of_the_grouped_gemm_in_several_waves():
    found = configs("grouped_gemm")
    decoded = {(x.storage.weight_bits, x.tokens) for x in found if not x.storage.fp8_mma}
    assert decoded == set(itertools.product((16, 8, 4), gemm_config.HEIGHTS))
    assert {x.scale_per_feature for x in found if x.storage.fp8_mma} == {False, True}
    assert {x.order for x in found} == {"rows", "columns"}
    work = [x.extents[1] // 256 * (x.extents[2] // 128) for x in calls("grouped_gemm")]
    assert max(work) > H100.multiprocessors


def test_every_tile_of_the_quantizers():
    found = configs("quantize", "activation", "gated_activation_backward")
    fused = [x for x in found if isinstance(x, quantize_config.FusedConfig)]
    vector = features([x for x in fused if x.vectorized], "width", "tile_rows", "paired")
    assert vector == set(itertools.product((4, 8), (32, 128), (False, True)))
    assert {x.tile_rows for x in fused if not x.vectorized} == {32, 128}
    nvfp4 = [x for x in found if isinstance(x, quantize_config.NVFP4Config)]
    for group, field in itertools.product((fused, nvfp4), ("grouped", "vectorized")):
        assert features(group, field) == {(False,), (True,)}
    for field in ("hadamard", "stochastic", "square", "swizzle"):
        assert features([x.encoding for x in nvfp4], field) == {(False,), (True,)}
    decoders = configs("dequantize")
    assert len(features(decoders, "tile")) == len(features(decoders, "grouped")) == 2


def test_every_size_of_the_merge():
    kernel = registry.find("merge_attention").kernels[0]
    found = [x.config for call in calls("merge_attention") for x in kernel.every_build(H100, call)]
    assert {x.max_parts for x in found} == {2, 4, 8}
    assert {x.width > 1 for x in found} == {False, True}
    assert max(len(call.outs) for call in calls("merge_attention")) > 8


@pytest.mark.parametrize(
    "name", [x for x in registry.OPS if x != "grouped_gemm" and "merge" not in x]
)
def test_cases_share_their_compiled_kernels(name):
    op = registry.find(name)
    arguments = (Case(name, 0, i).arguments(CPU) for i in range(CASES_IN_A_ROUND))
    builds = {build(name, dispatch.prepare(op, **each)) for each in arguments}
    assert len(builds) <= len(op.checks.variants) + 2 < CASES_IN_A_ROUND
