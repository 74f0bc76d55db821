"""The op that makes and quantizes an expert layer's rows."""

import pytest
import torch

import dualpath
from dualpath import BlockFP8, dispatch
from dualpath.cute_kernels.quantize import launch_routed
from dualpath.ops.quantize_routed import samples
from dualpath.ops.quantize_routed.api import OP, quantize_routed
from dualpath.runtime import architectures
from dualpath.verify.draw import Draw
from tests.support import DEVICE, offline, opcheck, slow_on_cpu
from tests.support.routed import check_routed

_NAMES = [f"{x['mode']}-{i}" for i, x in enumerate(samples.VARIANTS)]


def sample(index, device=DEVICE, **fixed):
    return samples.sample(Draw(index, device, fixed=samples.VARIANTS[index] | fixed, small=True))


@pytest.mark.parametrize(
    "index",
    [i if i in (0, 1, 2, 8) else slow_on_cpu(i) for i in range(len(_NAMES))],
    ids=_NAMES,
)
def test_rows_and_bytes(path, index):
    if path == "cute" and samples.VARIANTS[index]["ragged"]:
        pytest.skip("Triton takes rows that are not a multiple of 8 values")
    check_routed(sample(index))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "fixed", [{"whole_runs": True}, {"interleave": 1, "dtype": torch.float16}], ids=str
)
def test_other_layouts_of_a_gradient_in_strips(kernel_path, fixed):
    check_routed(sample(1, **fixed))


@pytest.mark.gpu
@pytest.mark.parametrize("interleave", [None, 1, 8])
@pytest.mark.parametrize("index", [11, 12], ids=["gradient", "activated"])
def test_a_companion_whose_tiles_mix_the_operands(kernel_path, allocations, index, interleave):
    check_routed(sample(index, whole_runs=False, interleave=interleave))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["glu", "situ_glu", "clamped_swiglu"])
@pytest.mark.parametrize("index", [1, 2])
def test_padding_stays_zero_whatever_the_activation_makes_of_zero(kernel_path, kind, index):
    given = sample(index, kind=kind, interleave=8)
    check_routed(given | ({"offset": -1.0} if kind == "clamped_swiglu" else {}))


def test_no_rows(path):
    given = sample(0) | {"tokens": torch.zeros(0, dtype=torch.int32, device=DEVICE)}
    outputs = quantize_routed(**given)
    assert not outputs.columnwise_data.view(torch.uint8).any() and not outputs.group_sizes.any()


def test_opcheck():
    opcheck("quantize_routed", None, **sample(4))


def test_bad_input_is_named():
    given = sample(1)
    for change, message in [
        ({"group_sizes": None}, "both or neither"),
        ({"fmt": BlockFP8((128, 128))}, "fmt is"),
        ({"fmt": dualpath.MXFP4()}, "fmt is"),
        ({"row_weights": given["row_weights"][1:]}, "row_weights has shape"),
        ({"dhidden": given["dhidden"][:, 1:]}, "dhidden has shape"),
        ({"companion": True, "fmt": dualpath.MXFP8()}, "companion needs"),
        ({"x_scales": None}, "x_scales is"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            quantize_routed(**given | change)


@pytest.mark.offline
@pytest.mark.parametrize(
    "index",
    [
        pytest.param(i, id=x, marks=[pytest.mark.matrix] * (i != 1))
        for i, x in enumerate(_NAMES)
        if not samples.VARIANTS[i]["ragged"]
    ],
)
def test_the_hopper_kernels_spills(index):
    call = dispatch.prepare(OP, **sample(index, torch.device("cpu")))
    build = launch_routed.build(architectures.named("sm_90"), call)
    # NVFP4's gradient, and one with its companion, park two registers while they make their rows.
    allowed = 8 if (call.tensor_scale or call.companion) and call.gradient else 0
    assert offline.cute_kernel(build, sass=False).spilled <= allowed
