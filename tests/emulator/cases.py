"""Calls of the public ops that reach every family of CuTe kernels, each with a check of its result.

Sizes are small, but large enough that blocks take several tiles and their pipelines wrap around.
"""

import contextlib
import functools
from typing import Any, NamedTuple
from unittest import mock

import pytest
import torch

import dualpath
from dualpath import MXFP4, MXFP8, NVFP4, BlockFP8
from dualpath.ops.grouped_gemm.api import grouped_gemm_weight_gradient
from dualpath.ops.merge.api import merge_attention_backward
from dualpath.runtime import registry
from dualpath.specs import attention_metadata
from tests.emulator import emulated
from tests.support import (
    HAS_GPU,
    Batch,
    activated_nvfp4,
    gated_gemm,
    ints,
    latent,
    replace_kernels,
    rotary,
    serving,
)
from tests.support.gemm import SQUARES, Problem, Step, assert_rounded, check_every_code, encoded
from tests.support.quantize import (
    BOTH,
    E5M2,
    GRADIENT,
    WEIGHT,
    assert_quantizes,
    coarse,
    every_pattern,
    random_state,
    varied,
)
from tests.support.routed import check_sample
from tests.support.serving import Flavour

BF16, FP16, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn

# The helpers that make the inputs put them on a GPU if there is one.
_HIDE_THE_GPU = pytest.mark.skip(reason="needs CPU tensors; scripts/emulate hides the GPU")
WITHOUT_GPU = [pytest.mark.offline, _HIDE_THE_GPU] * HAS_GPU


def sliced(names, by_default):
    """Parameters of which only some run unless the `emulator` marker is selected."""
    assert set(by_default) <= set(names)
    return [pytest.param(x, marks=() if x in by_default else pytest.mark.emulator) for x in names]


class Case(NamedTuple):
    gpu: str
    check: Any
    multiprocessors: int = 2

    def run(self, **options):
        """Returns the device. It raises a `Fault`, or an AssertionError for a wrong result."""
        torch.manual_seed(0)
        with emulated(self.gpu, self.multiprocessors, **options) as device:
            self.check()
        return device


@contextlib.contextmanager
def against_reference():
    """Debug mode holds each call to its op's tolerance. Without Triton, the reference judges."""
    with pytest.MonkeyPatch.context() as patch, dualpath.cross_check():
        for op in registry.OPS.values():
            replace_kernels(patch, op, [x for x in op.kernels if x.path != "triton"])
        try:
            yield
        except dualpath.CrossCheckError as error:
            raise AssertionError(error) from error


def attention(flavour, heads):
    """Some sequences lack queries or keys, and scores jump, so that outputs are rescaled."""
    tokens = 640 // heads[0]
    case = flavour.case([tokens, 3, 0, 9, 20, 1], [tokens + 90, 420, 5, 0, 20, 1], heads)
    if not flavour.page_size:
        rows = slice(tokens + 60, tokens + 64)
        larger = case.values.k[rows] * 8
        case.given["k"][rows] = (case.given["k"][rows].float() * 8).to(flavour.dtype)
        case.values.k[rows] = larger
    case.check("cute", window=(150, 0))


def short_attention(flavour, heads):
    """Nearly all work tiles have one key tile or none, so the producers run far ahead."""
    queries, keys = [800 // heads[0], *[1] * 12], [20, *[0] * 9, 9, 9, 660]
    flavour.case(queries, keys, heads).check("cute")


def split_attention(flavour, heads):
    """With only three slots for four KV splits, the last one waits for the first one's slot."""
    with mock.patch.object(attention_metadata, "split_slots", lambda _: 3):
        flavour.case([30 // heads[0], 20 // heads[0]], [1030, 1030], heads).check("cute")


def decode(flavour, heads, queries):
    """One sequence has several splits and wraps around the stages. Others lack queries or keys."""
    case = flavour.case([queries, 0, 1, queries], [2100, 9, 0, 70], heads, room=(queries, 2100))
    case.check("cute", causal=True)


def equal_queries(queries):
    batch = Batch.of([queries] * 3, [150, 0, 33], heads=(2, 1))
    k, v, given = serving.paged(batch, 16)
    given |= {"cu_seqlens_q": None, "causal": True, "return_lse": True}
    batch.verify(dualpath.varlen_attention(batch.q, k, v, **given), causal=True)


def many_decodes():
    """The setup kernel takes them in several rounds, and the search for one takes two."""
    queries = [2, *[0] * 600, 1, 3, *[0] * 500, 1]
    _FP8_CACHE.case(queries, [50 * n for n in queries[:-1]] + [300], (2, 1)).check("cute")


def many_sequences():
    """The setup kernel takes them in several rounds, and both of its queues have work."""
    empty = [0] * 520
    Batch.of([140, *empty, 1], [140, *empty, 1030], heads=(2, 1)).check(causal=True)


def attention_backward(dims, heads=(2, 1), deterministic=False, short=False):
    lengths = ([3, *[0] * 6], [5] * 7) if short else ([150, 0, 9, 70], [140, 5, 30, 400])
    Batch.of(*lengths, heads=heads, dims=dims).check_backward(deterministic, causal=True)


def attention_backward_turns(left=None):
    """Four key tiles add to a query tile. Some queries see no key, and rows are spare."""
    batch = Batch.of([700, 70], [590, 200], heads=(2, 1), rows=(780, 800))
    batch.check_backward(window=(left, 20))


def attention_backward_long(dims=(64, 64)):
    Batch.of([70], [2100], heads=(1, 1), dims=dims).check_backward(causal=True)


def attention_backward_peaked(dtype):
    """Most probabilities are too small for FP16, though their products with dP are not."""
    batch = Batch.of([300], [200], heads=(2, 2), dims=(192, 128), dtype=dtype)
    batch.q *= 20
    with dualpath.force("reference"):
        results = batch.run()
    with against_reference():
        given = batch.upstream()[0], *batch.qkv, *results
        dualpath.varlen_attention_backward(*given, **batch.prefixes)


def attention_backward_options(dims, heads):
    """Each query sees a range of its own within a window, and some rows are in no sequence."""
    queries, keys = [240 // heads[0], 0, 9], [150, 5, 30]
    batch = Batch.of(
        queries, keys, heads=heads, dims=dims, dtype=FP16, rows=(sum(queries) + 3, 190)
    )
    starts = torch.randint(-20, 140, (len(batch.q), 1), dtype=torch.int32)
    batch.check_backward(
        deterministic=True,
        window=(120, 30),
        softcap=2.0,
        sinks=torch.randn(heads[0]),
        key_ranges=torch.cat([starts, starts + 70], 1),
        alibi_slopes=torch.rand(len(keys), heads[0]) / 8,
        dropout=0.3,
        rng_state=torch.tensor([5, -7]),
    )


def merge(parts=3, size=64, dtype=BF16):
    outs, lses = varied(parts, 37, 3, size).to(dtype), torch.randn(parts, 3, 37)
    outs[1, :5], lses[1, :, :5] = torch.nan, -torch.inf
    with against_reference():
        out, lse = dualpath.merge_attention(outs, lses)
        merge_attention_backward(torch.randn_like(out), torch.randn_like(lse), outs, lses)


def gemm(weights, sizes, depth):
    Problem.of(sizes, depth, 200, weights).check()


def checkpoint_gemm(weights, sizes, depth, dtype=BF16, bias=None, runs=0):
    """16-bit rows by the weights and biases that checkpoints hold."""
    a_fmt = "plain" if isinstance(weights, BlockFP8) else None
    problem = Problem.of(sizes, depth, 200, weights, dtype, a_fmt=a_fmt)
    problem = problem.with_amax_runs(runs) if runs else problem
    (problem.with_bias(bias) if bias else problem).check()


def training_step(name, fmt, sizes, depth, features, layout="grouped"):
    getattr(Step.of(fmt, sizes, depth, features, layout=layout), f"check_{name}")()


def block_scaled_gemm(sizes, depth):
    (a, exact_a), (b, exact_b) = (
        encoded(MXFP8(), (*rows, depth)) for rows in ([sum(sizes)], [len(sizes), 136])
    )
    Problem(a, b, sizes, exact_a, exact_b.mT, BF16).check()


def weight_gradient():
    sizes = [270, 0, 70]
    left, right = (torch.randn(sum(sizes) + 3, size).to(BF16) for size in (72, 136))
    left[-3:] = right[-3:] = torch.nan
    out = grouped_gemm_weight_gradient(left, right, ints(sizes).cumsum(0).int())
    parts = zip(left[:-3].double().split(sizes), right[:-3].double().split(sizes), strict=True)
    assert_rounded(out, torch.stack([x.T @ y for x, y in parts]))


def quantize(fmt, shape=(160, 288), dtype=BF16):
    x = coarse(*shape, dtype=dtype)
    quantized = dualpath.quantize(x, fmt, **random_state(fmt))
    assert_quantizes(quantized, x, fmt)
    with against_reference():
        dualpath.dequantize(quantized, columnwise=fmt.columnwise)


def quantize_every_pattern(fmt):
    """Blocks hold neighbouring values, so every scale and every tie comes up."""
    x = every_pattern(BF16)
    with against_reference():
        dualpath.quantize(x, fmt, **({"amax": torch.tensor(64.0)} if fmt == NVFP4() else {}))


def quantize_groups(fmt, **given):
    with against_reference():
        sizes = ints([130, 0, 17])
        dualpath.quantize(coarse(160, 144), fmt, group_sizes=sizes, **random_state(fmt), **given)


def activations():
    x, dy = varied(140, 512), varied(140, 256)
    with against_reference():
        dualpath.gated_activation(x, "swiglu", BlockFP8((128, 128), columnwise=True))
        dualpath.gated_activation_backward(dy, x, "geglu", BOTH, with_amax=True)
        dualpath.activation_backward(dy[:, :45], x[:, :45], "silu", MXFP8(E5M2), dbias=True)


def quantize_sequences():
    x = Batch.of([130, 0, 67], heads=(2, 2), dims=(128, 128), rows=(200, 200)).q
    with against_reference():
        for operand in "kv":
            dualpath.quantize_sequences(x, operand, seqlens=ints([130, 0, 67]))


def latent_stream():
    """Its passes outnumber the teams, and the search for a sequence takes two rounds."""
    empty = [0] * 30
    latent.Problem.of([5, *empty, 1, 1, 9], [190, *empty, 3, 330, 70], 16, 64, spare=1).check(True)


def latent_equal_queries():
    """The setup kernel takes two rounds."""
    keys = [70, *[0] * 256, 9, 130]
    latent.Problem.of([1] * len(keys), keys, 2, 16).check(cu_seqlens_q=None)


def append():
    rotary.check_slots()
    for batch in (4, 31, 70):
        rotary.check_packed(batch, advance_q=batch > 32)


def _on(gpus, name, check, *arguments, multiprocessors=2, **options):
    bound = functools.partial(check, *arguments, **options)
    return {f"sm_{gpu} {name}": Case(f"sm_{gpu}", bound, multiprocessors) for gpu in gpus}


def _attention(gpus, flavour, heads=(2, 1)):
    name = f"attention {flavour}"
    whole = _on(gpus, name, attention, flavour, heads, multiprocessors=1)
    short = _on(gpus, f"{name} short", short_attention, flavour, heads, multiprocessors=1)
    split = _on(gpus, f"{name} split", split_attention, flavour, heads, multiprocessors=5)
    return whole | short | split


def _step(gpus, name, *arguments):
    return _on(gpus, f"gemm {name}", training_step, *arguments)


def _routed(gpus, name, sample, **options):
    return _on(gpus, f"routed {name}", check_sample, "quantize_routed", sample, **options)


def _activated(gpus, family, cases):
    each = (_on(gpus, f"{family} {name}", case.check) for name, case in cases.items())
    return {name: case for on_gpus in each for name, case in on_gpus.items()}


_SMALL = Flavour(BF16, (64, 64))
_FP8_CACHE = Flavour(E4M3, (64, 64), page_size=16, queries=BF16)
_SPARSE = [200, 0, 1, *[0] * 31, 41]  # These are more groups than a warp has lanes.
_FEW, _MANY = [5, 0, 17, 30, 9, 20], [40, 0, 270, 90]
_ALTERNATING = [250, 9, 130, 3, 250, 1, 9, 250]
_EVERY_WIDTH = [250, 0, 20, 200, 50, 180, 90, 150, 110, 3]  # Hopper has a loop for each.
CASES = {
    **_attention((80, 90), _SMALL),
    **_attention([120], _SMALL, heads=(1, 1)),
    **_attention((90, 120), serving.PAGED, heads=(3, 1)),
    **_attention((90, 120), serving.FP8),
    **_on([90], "unused rows", serving.check_earlier_queries_change_nothing, 2, multiprocessors=1),
    **_on([90], "fp8 edges", serving.check_fp8_counts_the_visible_keys, [1, -1, 0, 0, -2, -2]),
    **_attention([90], serving.MXFP8),
    **_attention([90], Flavour(FP16, (192, 128))),
    **_attention([90], serving.WIDE),
    **_attention([80], Flavour(FP16, (256, 256))),
    # These share their compiled kernels with tests/ops/attention/test_sm100.py.
    **_attention([100], serving.PLAIN, heads=(4, 1)),
    **_attention([100], Flavour(FP16, (256, 256)), heads=(4, 1)),
    **_attention([100], serving.MXFP8, heads=(4, 1)),
    **_attention([103], serving.FP8, heads=(4, 1)),
    **_on((90, 120), "decode", decode, _SMALL, (4, 1), 1, multiprocessors=3),
    **_on((80, 90, 100), "decode fp8 cache", decode, _FP8_CACHE, (6, 1), 5, multiprocessors=3),
    **_on([90], "equal queries", equal_queries, 20),
    **_on([90], "decode of equal queries", equal_queries, 2),
    **_on([90], "many decodes", many_decodes, multiprocessors=3),
    **_on([90], "many sequences", many_sequences, multiprocessors=4),
    **_on((90, 120), "attention backward 64", attention_backward, (64, 64)),
    **_on(
        (90, 120),
        "attention backward 64 short",
        attention_backward,
        (64, 64),
        short=True,
        multiprocessors=1,
    ),
    **_on([90], "attention backward 128", attention_backward, (128, 128), deterministic=True),
    **_on((90, 120), "attention backward 256", attention_backward, (256, 256), heads=(1, 1)),
    **_on([120], "attention backward 128", attention_backward, (128, 128), heads=(4, 2)),
    **_on([80], "attention backward 128", attention_backward, (128, 128), (3, 1), True),
    **_on((90, 100), "attention backward 192", attention_backward, (192, 128), heads=(1, 1)),
    **_on([90], "attention backward 256 in order", attention_backward, (256, 256), (1, 1), True),
    **_on([90], "attention backward long", attention_backward_long),
    **_on([90], "attention backward long 96", attention_backward_long, (96, 96)),
    **_on([90], "attention backward peaked bfloat16", attention_backward_peaked, BF16),
    **_on([90], "attention backward peaked float16", attention_backward_peaked, FP16),
    **_on([90], "attention backward 80", attention_backward, (80, 96), heads=(3, 1)),
    **_on([90], "attention backward 64 turns", attention_backward_turns, multiprocessors=4),
    **_on([90], "attention backward 64 window", attention_backward_turns, 330, multiprocessors=4),
    **_on((90, 120), "attention backward 512", attention_backward, (512, 512), heads=(1, 1)),
    **_on((90, 120), "attention backward options 72", attention_backward_options, (72, 40), (6, 1)),
    **_on([120], "attention backward options 200", attention_backward_options, (200, 256), (16, 1)),
    **_on([80], "attention backward options 320", attention_backward_options, (320, 264), (2, 2)),
    **_on((80, 90, 100, 103, 120), "merge", merge),
    **_on((80, 100, 120), "merge narrow", merge, 2, 21, FP16),
    **_on((80, 100, 120), "merge groups", merge, 9, 72),
    **_on([80], "gemm bf16", gemm, "rows", [40, 0, 128, 90, 9], 136),
    **_on([90], "gemm bf16", gemm, "rows", _EVERY_WIDTH, 136),
    **_on([90], "gemm bf16 short", gemm, "rows", _ALTERNATING, 64),
    **_on((90, 120), "gemm bf16 few", gemm, "columns", _FEW, 328, multiprocessors=1),
    **_on((90, 120), "gemm fp8", gemm, SQUARES, _MANY, 384),
    # Only the taller tile's warpgroups take turns, whose barrier also gathers a warp's lanes.
    **_on([90], "gemm fp8 turns", gemm, SQUARES, [150, 250, 150], 384),
    **_on([90], "gemm fp8 short", gemm, SQUARES, _ALTERNATING, 128),
    **_on([90], "gemm mxfp8 few short", gemm, MXFP8(), [5, 20, 1] * 3, 32, multiprocessors=1),
    **_on((90, 120), "gemm mxfp8 few", gemm, MXFP8(), _FEW, 288, multiprocessors=1),
    **_on((80, 90), "gemm nvfp4", gemm, NVFP4(swizzle=True), _MANY, 160),
    **_on((80, 90), "gemm bias", checkpoint_gemm, "rows", _MANY, 72, FP16, FP16),
    **_on((80, 90), "gemm mxfp4 few", checkpoint_gemm, MXFP4(), _FEW, 320, BF16, torch.float32),
    **_on((90, 120), "gemm mxfp4", checkpoint_gemm, MXFP4(swizzle=True), _MANY, 160, BF16, BF16),
    **_on([90], "gemm mxfp4 every code", check_every_code, MXFP4(), BF16, range(255)),
    **_on([80], "gemm mxfp4 every code", check_every_code, MXFP4(), FP16, range(255)),
    **_on((80, 90), "gemm nvfp4 runs", checkpoint_gemm, NVFP4(), _FEW, 96, BF16, None, 2),
    **_on((80, 90), "gemm decoded squares few", checkpoint_gemm, SQUARES, _FEW, 400),
    **_on((90, 120), "gemm decoded strips", checkpoint_gemm, BlockFP8(), _MANY, 208, FP16),
    **_step([90], "fp8 dense gradient", "weight_gradient", SQUARES, [176], 264, 72, "dense"),
    **_step((90, 120), "fp8 gradient", "weight_gradient", SQUARES, [600, 0, 1, 40, 0], 136, 328),
    **_step((80, 90), "decoded nvfp4", "forward", NVFP4(), _MANY, 224, 264),
    **_step((80, 90), "decoded mxfp8 columnwise", "input_gradient", MXFP8(), _MANY, 272, 208),
    **_step(
        [90],
        "decoded nvfp4 columnwise",
        "input_gradient",
        NVFP4(swizzle=True),
        _FEW,
        40,
        128,
        "stacked",
    ),
    **_step(
        [90],
        "decoded mxfp8 gradient",
        "weight_gradient",
        MXFP8(swizzle=True),
        [200, 0, 1, 40],
        272,
        144,
    ),
    **_step((80, 90), "decoded nvfp4 gradient", "weight_gradient", NVFP4(), _SPARSE, 40, 24),
    **_step([90], "fp8 many gradients", "weight_gradient", SQUARES, _SPARSE, 16, 24),
    **_step((90, 120), "fp8 bias", "forward", SQUARES, _MANY, 144, 200),
    **_step((90, 120), "fp8 columnwise", "input_gradient", SQUARES, _MANY, 200, 144),
    **_on([100], "gemm mxfp8", block_scaled_gemm, [9], 1024),
    **_on([100], "gemm mxfp8 short", block_scaled_gemm, [250, 1, 2, 3, 4, 130], 32),
    **_on((90, 120), "weight gradient", weight_gradient),
    **_on((80, 90, 100, 120), "mxfp8", quantize, BOTH),
    **_on((80, 90, 100, 120), "nvfp4", quantize, NVFP4(columnwise=True)),
    **_on((100, 120), "mxfp8 every pattern", quantize_every_pattern, MXFP8()),
    **_on((100, 120), "nvfp4 every pattern", quantize_every_pattern, NVFP4()),
    **_on((100, 120), "mxfp8 general", quantize, MXFP8(E5M2), (37, 45), torch.float32),
    **_on((100, 120), "nvfp4 weight", quantize, WEIGHT, (48, 80), FP16),
    **_on((100, 120), "nvfp4 gradient", quantize, GRADIENT),
    **_on((100, 120), "block fp8", quantize, BlockFP8(columnwise=True)),
    **_on((100, 120), "mxfp8 groups", quantize_groups, BOTH),
    **_on((100, 120), "nvfp4 groups", quantize_groups, GRADIENT),
    **_on([100], "nvfp4 groups with amax", quantize_groups, GRADIENT, amax=torch.full((2, 3), 9.0)),
    **_on((100, 120), "activations", activations),
    **_activated((80, 90, 100, 120), "activated nvfp4", activated_nvfp4.CASES),
    **_activated([90], "activated nvfp4 kind", activated_nvfp4.EVERY_KIND),
    **_routed((90, 120), "gathered", 0),
    **_routed((80, 90), "gradient", 1),
    **_routed([90], "paired gradient", 1, whole_runs=True),
    **_routed([90], "interleaved strips", 1, interleave=1, dtype=FP16),
    **_routed([90], "gradient and hidden", 11),
    **_routed([90], "activated and saved", 12),
    **_routed((90, 120), "gradient and hidden apart", 11, whole_runs=False),
    **_routed([90], "interleaved gradient and hidden", 11, interleave=1),
    **_routed((80, 90), "interleaved activated and saved", 12, interleave=1),
    **_routed([90], "activated and saved apart", 12, whole_runs=False),
    **_on([90], "gated gemm", gated_gemm.check_against_reference, "deep"),
    **_on([90], "gated gemm turns", gated_gemm.check_against_reference, "shallow"),
    **{
        f"sm_90 gated gemm {x}": Case("sm_90", functools.partial(gated_gemm.check_case, x))
        for x in gated_gemm.CASES
    },
    **_routed([90], "hidden", 2),
    **_routed((90, 100), "interleaved mxfp8", 3),
    **_routed([90], "plain", 4),
    **_routed((90, 100), "nvfp4 gradient", 7),
    **_routed([90], "nvfp4 hidden", 8),
    **_routed([120], "nvfp4 activated", 9),
    **_routed([80], "nvfp4 gathered", 10),
    **_on((80, 90), "route", check_sample, "moe_route", 0),
    **_on((100, 120), "route int32", check_sample, "moe_route", 1),
    **_on((80, 90), "combine", check_sample, "moe_combine", 0),
    **_on((100, 120), "combine unweighted", check_sample, "moe_combine", 1),
    **_on((90, 100, 120), "sequences", quantize_sequences),
    **_on((80, 90, 100, 120), "latent", latent.check_mixed, 16, 64, multiprocessors=3),
    **_on((90, 120), "latent stream", latent_stream, multiprocessors=3),
    **_on((90, 120), "latent equal queries", latent_equal_queries, multiprocessors=3),
    **_on((80, 90), "latent teams", latent.check_mixed, 100, 0, multiprocessors=6),
    **_on((90, 120), "latent small pages", latent.check_mixed, 5, 48, multiprocessors=8),
    **_on((90, 120), "latent gathered", latent.check_mixed, 24, 1, FP16, multiprocessors=2),
    **_on((80, 90, 100, 120), "append", append),
    **_on((80, 100, 120), "append fp8", rotary.check_slots, E4M3, interleaved=True),
    **_on((100, 120), "rotary", rotary.check_rotary, torch.float32, FP16, 72, 48, True),
}
