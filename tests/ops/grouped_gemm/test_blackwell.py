"""The grouped GEMMs for sm_10x and sm_12x, on such a GPU, or on the emulator without a GPU."""

import dataclasses

import pytest
import torch

import dualpath
from dualpath import MXFP4, MXFP8, NVFP4, BlockFP8, dispatch
from dualpath.ops.grouped_gemm.api import grouped_gemm_weight_gradient, quantized_weight_gradient
from dualpath.runtime import architectures, registry
from dualpath.verify import crosscheck
from tests.emulator import SCHEDULES, emulated, uncalibrated
from tests.support import DEVICE, HAS_GPU, assert_same, ints, offline
from tests.support.gemm import E5M2, SQUARES, Problem, Step, assert_rounded, encoded
from tests.support.kernel_families import CALLS

BF16, FP16 = torch.bfloat16, torch.float16
MX, FP4 = MXFP8(swizzle=True), NVFP4(columnwise=True, swizzle=True, hadamard=True)
PASSES = ["forward", "input_gradient", "weight_gradient"]
# Tiles of every width or height, in groups that start at odd rows.
SIZES = {"sm_100": [250, 0, 1, 150, 300, 70], "sm_120": [121, 0, 1, 70, 40]}
# The depth and the features. Both end within a tile, and the stages wrap around.
EXTENTS = {"sm_100": (544, 288), "sm_120": (160, 96)}


def each(names, values, default=()):
    """Parametrizes a test. The emulator is slow, so only `default` run unless selected."""
    rows = [x if isinstance(x, tuple) else (x,) for x in values]
    marked = [
        pytest.param(*row, marks=() if x in default else pytest.mark.emulator)
        for x, row in zip(values, rows, strict=True)
    ]
    return pytest.mark.parametrize(names, marked, ids=str)


def on_both(formats, default=()):
    """On sm_12x, BlockFP8 is the warp-MMA kernel's."""
    rows = [
        (gpu, x) for gpu in SIZES for x in formats if gpu == "sm_100" or type(x) is not BlockFP8
    ]
    return each(["gpu", "fmt"], rows, default)


@pytest.fixture
def gpu():
    return "sm_100"


@pytest.fixture
def schedule():
    return "random"


@pytest.fixture
def blackwell(gpu, schedule):
    """Two pairs of blocks race for tiles in the random schedule, and else one takes them all."""
    if not HAS_GPU:
        with emulated(gpu, 4 if schedule == "random" else 2, schedule=schedule) as device:
            yield
        assert not uncalibrated(device)
    elif architectures.real(DEVICE).family is architectures.named(gpu).family:
        with dualpath.force("cute"):
            yield
    else:
        pytest.skip(f"needs a GPU like {gpu}, or no GPU at all for the emulator")


@each(["schedule"], SCHEDULES, ["late"])
@each(["order", "dtype"], [("rows", BF16), ("columns", FP16)], [("rows", BF16)])
def test_16_bits(blackwell, order, dtype):
    problem = Problem.of(SIZES["sm_100"], 200, 328, order, dtype, tail=70)
    (problem.with_bias(torch.float32) if order == "columns" else problem).check()


@each(["schedule"], SCHEDULES, ["late"])
def test_weight_gradient_in_16_bits(blackwell):
    sizes = [410, 0, 1, 70]
    left, right = (torch.randn(sum(sizes) + 3, n, device=DEVICE).to(BF16) for n in (264, 200))
    left[-3:] = right[-3:] = torch.nan
    out = grouped_gemm_weight_gradient(left, right, ints(sizes).cumsum(0).int())
    parts = zip(left[:-3].double().split(sizes), right[:-3].double().split(sizes), strict=True)
    assert_rounded(out, torch.stack([x.T @ y for x, y in parts]))


@each(["schedule"], SCHEDULES, ["late"])
@each(["name"], PASSES, ["forward"])
@on_both([MX, FP4, SQUARES], [("sm_100", FP4), ("sm_120", MX)])
def test_training_step(blackwell, gpu, fmt, name):
    sizes, extents = SIZES[gpu], EXTENTS[gpu]
    if name == "weight_gradient":
        sizes, extents = [sizes[0] + sizes[4], 0, 1], (extents[0] // 2, extents[1])
    getattr(Step.of(fmt, sizes, *extents), f"check_{name}")()


@each(["schedule"], SCHEDULES, ["late"])
@each(
    ["weights", "dtype"],
    [(MXFP4(), BF16), (NVFP4(swizzle=True), FP16), (MXFP8(E5M2), BF16), (SQUARES, FP16)],
    [(MXFP4(), BF16)],
)
def test_decoded_weights(blackwell, weights, dtype):
    Problem.of([150, 0, 1, 70], 544, 264, weights, dtype, a_fmt="plain").with_bias().check()


@each(["weights", "features"], [(SQUARES, 256), (BlockFP8(), 136)], [(SQUARES, 256)])
def test_block_fp8_with_one_scale_for_a_tile_or_for_each_feature(blackwell, weights, features):
    Problem.of(SIZES["sm_100"], 400, features, weights).check()


@on_both([MXFP8(), NVFP4(swizzle=True)])
def test_rows_quantized_without_groups(blackwell, fmt):
    """Neither operand's groups start on a tile of scales, and the scales' padding holds NaN."""
    (a, exact_a), (b, exact_b) = encoded(fmt, (171, 288)), encoded(fmt, (3, 136, 288))
    problem = Problem(a, b, [29, 0, 140], exact_a, exact_b.mT, FP16)
    (problem.with_amax_runs(2) if isinstance(fmt, NVFP4) else problem).check()


@on_both([MX, NVFP4(block_2d=True)])
def test_stacked_weights(blackwell, fmt):
    Step.of(fmt, [9, 20], 64, 128, layout="stacked").check_input_gradient()


@on_both([MX, NVFP4(), SQUARES])
def test_weight_gradient_without_groups(blackwell, fmt):
    Step.of(fmt, [288], 144, 96, layout="dense").check_weight_gradient()


@on_both([MX, FP4])
def test_more_groups_than_a_warp_reads_at_once(blackwell, fmt):
    Step.of(fmt, [3, *[0] * 31, 17, 130, 2], 32, 32).check_forward()


@each(["gpu"], SIZES)
def test_the_operands_may_differ_in_type(blackwell):
    step = Step.of(MX, [40, 70], 64, 32)
    step = dataclasses.replace(step, dy=Step.of(MXFP8(E5M2, swizzle=True), [40, 70], 64, 32).dy)
    step.check_input_gradient()


@on_both([MX, FP4, BlockFP8()])
def test_nan_stays_in_its_group(blackwell, fmt):
    fmt, sizes = dataclasses.replace(fmt, columnwise=True), ints([20, 7, 9])
    clean = torch.randn(36, 32, device=DEVICE).bfloat16()
    dirty = clean.clone()
    dirty[20:27] = torch.nan
    with dualpath.force("reference"):
        operands = [dualpath.quantize(x, fmt, group_sizes=sizes) for x in (clean, dirty)]
    assert_same(*(quantized_weight_gradient(x, x)[::2] for x in operands))


def chosen(family, arch):
    """The op, the call and the kernel for one of `CALLS`."""
    name, given = CALLS[family]
    op = registry.find(name)
    call = dispatch.prepare(op, **given)
    kernel = next(x for x in op.kernels if x.is_listed(arch) and not x.objections(arch, call))
    assert kernel.name.endswith("sm120" if arch.capability >= 120 else "sm100")
    return op, call, kernel


_SCALED = [f"gemm {x} {y}" for x in ("mxfp8", "nvfp4") for y in ("step", "columnwise", "gradient")]
_OTHERS = ["gemm rows many", "weight gradient", "gemm squares step", "gemm squares gradient"]
_OTHERS += ["gemm strips many", "gemm mxfp4 bias many", "gemm nvfp4 runs many", "gemm mxfp8 many"]
_FAMILIES = [("sm_100", x) for x in _OTHERS + _SCALED]
_FAMILIES += [("sm_120", x) for x in _SCALED]


@each(["gpu", "family"], _FAMILIES)
def test_it_takes_the_workloads_of_its_first_use_check(blackwell, gpu, family):
    """Only the empty one is small enough to emulate for every kernel."""
    arch = architectures.of(DEVICE)
    op, given, kernel = chosen(family, arch)
    assert kernel.needs_isolation(arch)
    makers = kernel.workloads.makers
    for name in makers if HAS_GPU else makers.keys() - kernel.workloads.timed:
        call = makers[name](given, arch)
        assert not kernel.objections(arch, call)
        assert kernel.build(arch, call) == kernel.build(arch, given)
        if HAS_GPU or name == "empty":
            results = (crosscheck.result_of(op, arch, call, x) for x in (kernel, op.reference))
            assert crosscheck.mismatch(op, arch, call, *results, {}) is None


@pytest.mark.offline
@pytest.mark.matrix
@pytest.mark.parametrize(("gpu", "family"), _FAMILIES)
def test_it_builds_without_spills(gpu, family):
    arch = architectures.named({"sm_100": "sm_103", "sm_120": "sm_121"}[gpu])
    _, call, kernel = chosen(family, arch)
    for build in set(kernel.every_build(arch, call)):
        compiled = offline.cute_kernel(build, sass=False)
        assert not compiled.spilled
        assert max(compiled.shared) <= arch.family.shared_bytes


def reasons(arch, kernel, *operands, **options):
    op = registry.find("grouped_gemm")
    (found,) = (x for x in op.kernels if x.name == f"cute_grouped_gemm_{kernel}")
    return " ".join(found.objections(arch, dispatch.prepare(op, *operands, **options)))


@pytest.mark.parametrize(
    ("arch", "kernel", "weights", "reason"),
    [
        (("sm_103",), "sm100", "rows", ""),
        (("sm_110",), "sm100", "rows", "it is for sm_100 and sm_103, not sm_110"),
        (("sm_100", 1, "sm_90"), "sm100", "rows", "it needs an sm_100 itself"),
        (("sm_100",), "sm100", BlockFP8(dtype=E5M2), "it takes no BlockFP8 operands of two"),
        (("sm_120",), "sm120", "rows", "it takes only MXFP8 or NVFP4 in both operands"),
        (("sm_120", 1, "sm_90"), "sm120", "rows", "it needs an sm_120 itself"),
    ],
    ids=str,
)
def test_what_each_kernel_takes(arch, kernel, weights, reason):
    problem = Problem.of([5, 9], weights=weights)
    found = reasons(architectures.named(*arch), kernel, problem.a, problem.b, problem.offsets)
    assert found.startswith(reason) and bool(found) == bool(reason)


@pytest.mark.parametrize("gpu", SIZES)
@pytest.mark.parametrize(
    ("fmt", "features", "layout", "reason"),
    [
        (MXFP8(), 128, "grouped", "b's columnwise MXFP8 scales aren't swizzled"),
        (MX, 96, "stacked", "b's stacked matrices have 96 rows; they need a multiple of 128"),
        (NVFP4(), 63, "grouped", "a has 63 columns; it needs an even number"),
    ],
    ids=str,
)
def test_scales_must_come_in_whole_words(gpu, fmt, features, layout, reason):
    step = Step.of(fmt, [5, 9], 32, features, layout=layout)
    given = step.dy, step.weights, ints([5, 14])
    found = reasons(architectures.named(gpu), gpu.replace("_", ""), *given, columnwise=True)
    assert found.startswith(reason)
