"""Debug mode passes right expert layers on awkward inputs, and still sees small faults in them."""

import math

import pytest
import torch
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

import dualpath
from dualpath.ops.moe.api import moe_backward
from dualpath.reference import moe as reference
from dualpath.runtime import registry
from tests.support import DEVICE, HAS_GPU
from tests.support.faults import plant_fault, scaled
from tests.support.moe import GPT_OSS, Layer

BF16, FP16 = torch.bfloat16, torch.float16
OPS = [registry.find("moe"), registry.find("moe_backward")]
KINDS = ("normal", "constant", "positive", "cancelling", "outliers", "tiny", "integers")
# Each is tokens, choices, experts, hidden and inner.
SHAPES = {
    "usual": (40, 4, 3, 128, 64),
    "large hidden": (6, 2, 2, 8192, 16),
    "large inner": (6, 2, 2, 16, 14336),
    "many rows": (100_000, 1, 1, 8, 8),
}


class Truncating(TorchFunctionMode):
    """Multiplies as tensor cores do: 16 products at a time, and truncating each sum to FP32."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ not in ("matmul", "__matmul__") or args[1].ndim != 2:
            return function(*args, **kwargs or {})
        left, right = (pad(x, (0, -x.shape[1] % 16)) for x in (args[0], args[1].T))
        total = left.new_zeros(len(left), len(right))
        for a, b in zip(left.split(16, 1), right.T.split(16), strict=True):
            total.addmm_(a, b).view(torch.int64).bitwise_and_(-1 << 29)
        return total


def as_a_gpu_adds(run, call, outputs):
    """Without a GPU, this stands in for the kernel. It sums an expert's rows in one run."""
    if HAS_GPU:
        return run(call, outputs)
    with pytest.MonkeyPatch.context() as patch, Truncating():
        patch.setattr(reference, "_MOST_ROWS", 1 << 30)
        return run(call, outputs)


def awkward(kind, sizes, dtype, **options):
    layer = Layer.of(*SHAPES.get(sizes, sizes), dtype=dtype, ids="uniform", **options)
    given = layer.given | {"dout": layer.upstream() / 8}
    for name in ("x", "up", "down", "dout"):
        x, depth = given[name].float(), given[name].shape[-1]
        shrink = 2 / depth**0.5 if name in ("up", "down") else 0.5
        if kind == "constant":
            x = torch.full_like(x, 0.7 * x.std().item() * shrink)
        elif kind in ("positive", "cancelling"):
            x = x.abs() * shrink
            x[..., depth // 2 :] *= -1 if kind == "cancelling" and x.ndim == 3 else 1
        elif kind == "outliers":
            x = x * torch.randn(depth, device=DEVICE).mul(1.5).exp().clamp(max=60) / 6
        elif kind == "tiny":
            x = x * (8e-3 if name in ("x", "dout") else 1)
        elif kind == "integers":  # Many sums are then exact ties.
            step = 2 ** math.floor(math.log2(x.std()) - 3)
            x = (x / step).round() * step
        given[name] = x.to(dtype)
    dout = given.pop("dout")
    return Layer(given, layer.options, {}), dout


def passes_debug_mode(layer, dout):
    with dualpath.cross_check():
        out, gradients = layer.gradients(dout)
    assert all(x.isfinite().all() and x.any() for x in (out, gradients["up"]))


@pytest.mark.parametrize(
    ("kind", "shape", "dtype"),
    [
        pytest.param(kind, shape, dtype, marks=[pytest.mark.exhaustive] * (not by_default))
        for kind in KINDS
        for shape in SHAPES
        for dtype in (BF16, FP16)
        for by_default in [
            shape == "usual" or ("large" in shape and (kind, dtype) == ("positive", FP16))
        ]
    ],
)
def test_no_false_alarm(monkeypatch, kernel_path, kind, shape, dtype):
    for op in OPS:
        plant_fault(monkeypatch, op, kernel_path, as_a_gpu_adds)
    passes_debug_mode(*awkward(kind, shape, dtype))


@pytest.mark.exhaustive
def test_no_false_alarm_as_a_sum_of_one_sign_loses_over_many_batches(monkeypatch, kernel_path):
    plant_fault(monkeypatch, OPS[1], kernel_path, as_a_gpu_adds)
    layer, dout = awkward("positive", (600_000, 1, 1, 8, 8), FP16)
    with dualpath.cross_check():
        gradients = moe_backward(dout / 4, dout.new_ones(len(dout), 16), **layer.given)
    assert gradients.dup.isfinite().all()


@pytest.mark.parametrize(
    "kind", [pytest.param(x, marks=[pytest.mark.exhaustive] * (x != "constant")) for x in KINDS]
)
@pytest.mark.parametrize("options", [GPT_OSS, {"activation": "geglu"}], ids=["gpt-oss", "geglu"])
def test_no_false_alarm_from_a_kernels_own_roundings(kernel_path, kind, options):
    passes_debug_mode(*awkward(kind, "usual", FP16 if kind == "tiny" else BF16, **options))


@pytest.mark.parametrize(
    ("shape", "output"),
    [
        ("large hidden", "out"),
        ("large hidden", "dexpert_weights"),
        ("large inner", "out"),
        ("large inner", "dx"),
        ("many rows", "dup"),
        pytest.param("many rows", "ddown", marks=pytest.mark.exhaustive),
    ],
)
def test_a_fault_of_3_percent_is_caught_in_long_sums(monkeypatch, kernel_path, shape, output):
    for op in OPS:
        factor = 1.03 if output in op.outputs._fields else 1
        name = output if output in op.outputs._fields else op.outputs._fields[0]
        plant_fault(monkeypatch, op, kernel_path, scaled(name, factor))
    with pytest.raises(dualpath.CrossCheckError, match=f"\n{output}: "):
        passes_debug_mode(*awkward("normal", shape, BF16))
