"""What only the warp-MMA backward kernel needs tested.

On a GPU it runs all of test_backward.py and test_features.py. tests/emulator has its other calls.
"""

import itertools
import math

import pytest
import torch

import dualpath
from dualpath import dispatch
from dualpath.cute_kernels.attention.sm80.backward import config as configs
from dualpath.cute_kernels.attention.sm80.backward import launch
from dualpath.ops.attention.backward import attention_backward
from dualpath.runtime import architectures, registry
from dualpath.specs import attention_backward as spec
from dualpath.specs.attention import PLAIN, Features
from tests.emulator import emulated, faults
from tests.emulator.cases import CASES, WITHOUT_GPU
from tests.support import Batch, assert_same, ints, live_rows, offline
from tests.support.kernel_families import CALLS

KERNEL = "cute_attention_backward_sm80"
HEADS = 2, 1  # With these, the tests share a compiled kernel with the emulator's cases.


def on_the_emulator(test):
    for mark in WITHOUT_GPU:
        test = mark(test)
    return test


@pytest.mark.parametrize(
    ("gpu", "size", "kernel"),
    [
        *((gpu, 128, KERNEL) for gpu in ("sm_80", "sm_89", "sm_100", "sm_110", "sm_121")),
        ("sm_90", 256, "cute_attention_backward_sm90"),
        ("sm_90", 512, KERNEL),
        ("sm_86", 512, KERNEL),
        ("sm_130", 128, "triton_attention_backward"),
    ],
)
def test_what_it_takes(pretend, gpu, size, kernel):
    pretend(gpu)
    name, given = CALLS[f"backward {size}"]
    explanation = dualpath.explain(name, **given)
    assert explanation.kernel == kernel
    assert any("emulated" in line for line in explanation.evidence) == (gpu in ("sm_100", "sm_110"))


def test_every_configuration_fits_the_smallest_gpu():
    sizes, limit = range(32, 513, 32), architectures.ADA.shared_bytes
    for dims, features in itertools.product(
        itertools.product(sizes, sizes), (PLAIN, Features(True))
    ):
        config = configs.choose(torch.float16, *dims, 16, False, False, features, limit, False)
        assert config.shared_bytes <= limit
        assert config.tile_tokens >= 1
        assert config.stages == 2 or sum(dims) > 512


@on_the_emulator
def test_dense_views_with_unused_rows():
    spans = [(0, 70), (80, 33)], [(0, 20), (140, 140)]
    batch = Batch.at(*spans, heads=HEADS, rows=(160, 280))
    lengths = {"seqlens_q": ints([70, 33]), "seqlens_k": ints([20, 140])}
    upstream = batch.upstream()
    dout, *qkv = (
        x.unflatten(0, (2, -1)).transpose(1, 2).contiguous().transpose(1, 2)
        for x in (upstream[0], *batch.qkv)
    )
    results = dualpath.attention(*qkv, **lengths, return_lse=True)
    with emulated("sm_120", schedule="random"):
        gradients = [
            x.flatten(0, 1) for x in attention_backward(dout, *qkv, *results, **lengths)[:3]
        ]
    batch.verify_gradients(gradients, upstream)
    assert not gradients[0][~live_rows(spans[0], 160)].any()


@on_the_emulator
def test_nan_stays_in_its_sequence_and_large_logits_stay_finite():
    """Rows past a sequence's end get an LSE of 0, so only their zeros keep them out of the sums."""
    batch = Batch.of([9, 5, 20], [70, 3, 11], heads=HEADS)
    batch.q[..., 0], batch.k[:70, :, 0], batch.k[70:, :, 0] = 40, -40, 40
    results, (dout, _) = batch.run(), batch.upstream()

    def gradients():
        with emulated("sm_120"):
            return dualpath.varlen_attention_backward(dout, *batch.qkv, *results, **batch.prefixes)

    clean = gradients()
    assert all(x.isfinite().all() for x in clean[:3])
    batch.q[9:14] = dout[9:14] = batch.k[70:73] = batch.v[70:73] = math.nan
    others = live_rows([(0, 9), (14, 20)], 34), *[live_rows([(0, 70), (73, 11)], 84)] * 2
    for ours, expected, rows in zip(gradients(), clean, others, strict=False):
        assert_same(ours[rows], expected[rows])


@on_the_emulator
@pytest.mark.emulator
def test_few_keys_share_their_queries_among_blocks_in_order():
    batch = Batch.of([350], [140], heads=(3, 1), dims=(128, 128))
    call = dispatch.prepare(registry.find("varlen_attention"), *batch.qkv, **batch.prefixes)
    assert spec.query_parts(call, 128, 4) > 1
    with emulated("sm_80", multiprocessors=4, schedule="random", ordered_sums=True):
        batch.check_backward(deterministic=True, causal=True, align="top_left")


@on_the_emulator
@pytest.mark.emulator
def test_only_deterministic_mode_orders_its_additions():
    for name in ("sm_80 attention backward 128", "sm_120 attention backward options 72"):
        CASES[name].run(schedule="random", seed=1, ordered_sums=True)
    with pytest.raises(faults.Race, match="key_warp"):
        CASES["sm_120 attention backward 64"].run(schedule="random", ordered_sums=True)


@pytest.mark.offline
@pytest.mark.matrix
@pytest.mark.parametrize("size", [64, 128, 192, 256, 512])
@pytest.mark.parametrize(("gpu", "present"), [(80, 80), (89, 89), (120, 120), (120, 90)])
def test_its_main_loops_have_no_spills(gpu, present, size):
    (name, given), arch = (
        CALLS[f"backward {size}"],
        architectures.named(f"sm_{gpu}", 1, f"sm_{present}"),
    )
    build = launch.build(arch, dispatch.prepare(registry.find(name), **given))
    compiled = offline.cute_kernel(build)
    assert max(compiled.shared) <= build.config.shared_bytes
    values, keys = offline.mma_loops(compiled.code)
    assert not values["LDL"] + values["STL"] + keys["LDL"] + keys["STL"]
    if size == 128:  # With fewer MMAs to an `ldmatrix`, shared memory would be the limit.
        assert values["HMMA"] + keys["HMMA"] >= 2.7 * (values["LDSM"] + keys["LDSM"])
