"""MXFP4 on every path, and on the emulator where there is no GPU."""

import functools

import pytest
import torch

import dualpath
from dualpath import MXFP4, dispatch
from dualpath.cute_kernels.quantize import launch
from dualpath.runtime import architectures, registry
from tests.emulator import SCHEDULES, emulated
from tests.emulator.cases import WITHOUT_GPU
from tests.support import DEVICE, ROOT, ints, offline
from tests.support.groups import assert_groups_stand_alone, grouped_rows
from tests.support.quantize import (
    assert_quantizes,
    assert_same_bits,
    every_pattern,
    name_of,
    varied,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ROWS, COLUMNS = MXFP4(), MXFP4(rowwise=False, columnwise=True)
BOTH, SWIZZLED = MXFP4(columnwise=True), MXFP4(columnwise=True, swizzle=True)


def on_the_reference(function, *args, **kwargs):
    with dualpath.force("reference"):
        return function(*args, **kwargs)


def round_trip(fmt, shape, dtype):
    x = varied(*shape, dtype=dtype)
    qt = dualpath.quantize(x, fmt, with_amax=True)
    assert_quantizes(qt, x, fmt)
    assert qt.amax == x.abs().max()
    for columnwise in (False, True):
        decode = functools.partial(dualpath.dequantize, qt, dtype, columnwise=columnwise)
        assert_same_bits(decode(), on_the_reference(decode))
        assert (decode() - x).float().norm() < 0.15 * x.float().norm()


def patterns():
    """Blocks hold neighbouring values, so every scale and every tie comes up."""
    x = every_pattern(BF16)
    assert_quantizes(dualpath.quantize(x, ROWS), x, ROWS)


def groups(fmt, columns):
    sizes = [130, 0, 17]
    x = grouped_rows(sizes, 5, columns)
    qt = dualpath.quantize(x, fmt, group_sizes=ints(sizes), with_amax=True)
    assert_groups_stand_alone(qt, x, fmt, sizes)
    for columnwise in (False, True):
        decode = functools.partial(dualpath.dequantize, qt, columnwise=columnwise)
        assert_same_bits(decode(), on_the_reference(decode))


def fake(fmt, shape, dtype):
    x = varied(*shape, dtype=dtype)
    qt = on_the_reference(dualpath.quantize, x, fmt)
    expected = on_the_reference(dualpath.dequantize, qt, dtype, columnwise=not fmt.rowwise)
    assert_same_bits(dualpath.fake_quantize(x, fmt), expected)


def fused(function, *widths, rows, **params):
    call = functools.partial(function, *(varied(rows, width) for width in widths), **params)
    assert_quantizes(call(fmt=SWIZZLED), call(), SWIZZLED)


CHECKS = {
    "both": functools.partial(round_trip, SWIZZLED, (168, 160), BF16),
    "odd": functools.partial(round_trip, BOTH, (37, 45), FP16),
    "fp32": functools.partial(round_trip, BOTH, (2, 20, 36), FP32),
    "patterns": patterns,
    "groups": functools.partial(groups, SWIZZLED, 48),
    "odd groups": functools.partial(groups, BOTH, 141),
    "fake rows": functools.partial(fake, ROWS, (40, 72), BF16),
    "fake columns": functools.partial(fake, COLUMNS, (37, 45), FP32),
    "gated backward": functools.partial(
        fused, dualpath.gated_activation_backward, 96, 192, rows=40, kind="swiglu"
    ),
    # Outside the tensor this activation gives -0, which must not reach the last half byte.
    "negative padding": functools.partial(
        fused, dualpath.gated_activation, 90, rows=37, kind="clamped_swiglu", offset=-1.0
    ),
}
_GPUS = ("sm_80", "sm_90", "sm_100", "sm_120")


@pytest.mark.parametrize("name", CHECKS)
def test_results(path, name):
    CHECKS[name]()


@pytest.mark.parametrize(
    ("gpu", "name"),
    [
        pytest.param(
            gpu,
            name,
            marks=WITHOUT_GPU + [pytest.mark.emulator] * ((gpu, name) != ("sm_90", "both")),
        )
        for gpu in _GPUS
        for name in (CHECKS if gpu == "sm_90" else ("both", "patterns", "fake rows"))
    ],
)
def test_results_on_the_emulator(gpu, name):
    for schedule in SCHEDULES if name in ("both", "groups", "gated backward") else ["late"]:
        with emulated(gpu, schedule=schedule) as device:
            CHECKS[name]()
        assert device.launches


@pytest.mark.parametrize("fmt", [BOTH, SWIZZLED], ids=name_of)
def test_bytes_are_torchaos(fmt):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
    from torchao.prototype.mx_formats.utils import to_blocked

    x = varied(160, 96)
    qt = dualpath.quantize(x, fmt)
    ours = (qt.rowwise_data, qt.rowwise_scales), (qt.columnwise_data, qt.columnwise_scales)
    for (data, scales), lines in zip(ours, (x.cpu(), x.T.contiguous().cpu()), strict=True):
        theirs = to_mx(lines, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.RCEIL)
        their_scales, their_data = (part.view(torch.uint8) for part in theirs)
        assert torch.equal(data.cpu(), their_data)
        if fmt.swizzle:
            assert torch.equal(scales.cpu().flatten(), to_blocked(their_scales))
        else:
            height, width = their_scales.shape
            assert torch.equal(scales[:height, :width].cpu(), their_scales)


def test_blackwell_checks_it_on_first_use(pretend):
    pretend("sm_120")
    op, arch = registry.find("quantize"), architectures.named("sm_120")
    for shape, name in (((64, 64), "cute_quantize"), ((36, 64), "cute_quantize_general")):
        x = torch.ones(shape, dtype=BF16)
        explanation = dualpath.explain("quantize", x, BOTH)
        assert explanation.kernel == name
        assert explanation.evidence[0].startswith("emulated")
        (kernel,) = (each for each in op.kernels if each.name == explanation.kernel)
        call = dispatch.prepare(op, x, BOTH)
        small = op.checks.miniature(call)
        assert not kernel.objections(arch, small)
        assert kernel.build(arch, small) == kernel.build(arch, call)


def test_it_compiles_and_has_a_straight_through_gradient():
    def both(x):
        return dualpath.quantize(x.detach(), BOTH), dualpath.fake_quantize(x, BOTH)

    x = varied(40, 64).requires_grad_()
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")(x)
    assert_same_bits(compiled, both(x))
    assert torch.equal(*torch.autograd.grad(compiled[1], x, x), x)


@pytest.mark.parametrize("option", ["amax", "rng_state"])
def test_it_refuses_the_options_of_nvfp4(option):
    with pytest.raises(ValueError, match=f"{option} was given, but MXFP4"):
        dualpath.quantize(varied(4, 32), ROWS, **{option: torch.ones(2, device=DEVICE)})


def test_version_3_file_still_loads():
    saved = torch.load(ROOT / "tests" / "data" / "quantized-v3.pt", weights_only=True)
    assert_quantizes(saved["mxfp4"], saved["x"], SWIZZLED)
    assert saved["stacked"].rowwise_amax.shape == (2, 2)
    assert_same_bits(dualpath.dequantize(saved["stacked"]), saved["decoded"])


@pytest.mark.offline
@pytest.mark.matrix
@pytest.mark.parametrize("fmt", [ROWS, SWIZZLED], ids=name_of)
def test_hopper_kernels_have_no_spills(fmt):
    call = dispatch.prepare(registry.find("quantize"), torch.ones(128, 512, dtype=BF16), fmt)
    assert not offline.cute_kernel(launch.vector_build(architectures.named("sm_90"), call)).spilled
