"""Quantization under torch.compile, autograd, pytrees, saving and debug mode."""

import dataclasses

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils import _pytree as pytree

import dualpath
from dualpath import MXFP8, BlockFP8, formats
from dualpath.cli import main
from dualpath.runtime import registry
from dualpath.specs.activations import Activation
from tests.support import HAS_GPU, ROOT, on_gpu, opcheck, plant, replace_kernels, slow_on_gpu
from tests.support.quantize import BOTH, assert_quantizes, assert_same_bits, name_of, varied

STRIPS = BlockFP8(columnwise=True)

pytestmark = pytest.mark.usefixtures("fresh_compiler")


@pytest.mark.parametrize(
    ("name", "fmt", "dbias"),
    [
        ("activation", None, False),
        ("activation_backward", None, True),
        ("activation_backward", STRIPS, True),
    ],
    ids=name_of,
)
def test_opcheck(kernel_path, name, fmt, dbias):
    x, dy = (varied(8, 160).requires_grad_(fmt is None) for _ in range(2))
    operands = (dy, x) if dbias else (x,)
    opcheck(name, kernel_path, *operands, "gelu", fmt, **{"dbias": True} if dbias else {})


def test_opcheck_of_dequantize(kernel_path):
    opcheck("dequantize", kernel_path, dualpath.quantize(varied(8, 160), BOTH), torch.float16)


def quantizing(x):
    y = dualpath.gated_activation(x, "clamped_swiglu", BOTH, limit=2.0, with_amax=True)
    dx, dbias = dualpath.activation_backward(x, x, "silu", BlockFP8(columnwise=True), dbias=True)
    return y, dx, dbias, dualpath.dequantize(y, columnwise=True), dualpath.dequantize(dx)


def training(x):
    return dualpath.fake_quantize(
        dualpath.activation(dualpath.gated_activation(x, "swiglu"), "gelu"), MXFP8()
    )


@pytest.mark.parametrize("function", [slow_on_gpu(quantizing), on_gpu(training)])
def test_one_dynamic_graph_serves_every_size(kernel_path, function):
    counter = CompileCounterWithBackend("inductor" if HAS_GPU else "aot_eager")
    compiled, frames = torch.compile(function, fullgraph=True, dynamic=True, backend=counter), []
    for shape in ((2, 70, 320), (3, 52, 576), (5, 60, 640)):
        x = varied(*shape).requires_grad_()
        results = compiled(x), function(x)
        if function is training:
            results = [(y.detach(), torch.autograd.grad(y, x, y.detach())) for y in results]
        assert_same_bits(*results)
        frames.append(counter.frame_count)
    assert frames[-1] == frames[0] > 0


def test_overrides_carry_to_the_backward_pass(kernel_path, monkeypatch):
    x = varied(4, 64).requires_grad_()
    with dualpath.cross_check():
        y = dualpath.activation(x, "silu")
    plant(monkeypatch, kernel_path, lambda outputs: outputs.values.add_(1))
    with (
        dualpath.force("reference"),
        pytest.raises(
            dualpath.CrossCheckError, match=f"activation_backward on \\w+: {kernel_path}_"
        ),
    ):
        y.sum().backward()


def test_quantized_results_do_not_require_grad():
    qt = dualpath.activation(varied(4, 128).requires_grad_(), "relu", STRIPS, with_amax=True)
    assert [tensor.requires_grad for tensor in pytree.tree_leaves(qt)] == [False] * 5


@pytest.mark.parametrize("fmt", [MXFP8(), STRIPS, BlockFP8((128, 128))], ids=name_of)
def test_pytree_and_saving(tmp_path, fmt):
    x = varied(2, 5, 160)
    qt = pytree.tree_map(lambda tensor: tensor.cpu(), dualpath.quantize(x, fmt, with_amax=True))
    torch.save({"weight": qt}, tmp_path / "model.pt")
    loaded = torch.load(tmp_path / "model.pt", weights_only=True)["weight"]
    assert_same_bits(loaded, qt)
    assert loaded.rowwise_scales.stride() == qt.rowwise_scales.stride()
    assert_quantizes(loaded, x, fmt)


def test_version_1_file_still_loads():
    saved = torch.load(ROOT / "tests" / "data" / "quantized-v1.pt", weights_only=True)
    for qt, fmt in zip(saved["quantized"], (BOTH, STRIPS, BlockFP8((128, 128))), strict=True):
        assert_quantizes(qt, saved["x"], fmt)
        assert qt.amax == saved["x"].abs().max()


def test_file_from_a_later_version_is_refused(monkeypatch, tmp_path):
    with monkeypatch.context() as later:
        later.setattr(formats, "_SAVED_VERSION", 99)
        torch.save(dualpath.quantize(varied(1, 32), MXFP8()), tmp_path / "later.pt")
    with pytest.raises(ValueError, match=r"version 99.*upgrade dualpath"):
        torch.load(tmp_path / "later.pt", weights_only=True)


FAULTS = {
    "rowwise_data": lambda outputs: outputs.rowwise_data[3, 5].bitwise_xor_(1),
    "columnwise_scales": lambda outputs: outputs.columnwise_scales[-1, -1].fill_(255),
    "amax": lambda outputs: outputs.amax.mul_(1.001),
    "dbias": lambda outputs: outputs.dbias[7].add_(1),
}


@pytest.mark.parametrize("output", FAULTS)
def test_planted_fault_is_caught_and_replays(kernel_path, monkeypatch, tmp_path, output):
    x, dy = varied(40, 96), varied(40, 96)
    monkeypatch.setenv("DUALPATH_DUMP_DIR", str(tmp_path))
    with monkeypatch.context() as planted:
        plant(
            planted,
            kernel_path,
            lambda outputs: outputs.amax is not None and FAULTS[output](outputs),
        )
        with (
            dualpath.cross_check(),
            pytest.raises(dualpath.CrossCheckError, match=f"{output}: 1 of"),
        ):
            dualpath.activation_backward(dy, x, "gelu", BOTH, dbias=True, with_amax=True)
        replay = ["compare", "--replay", str(next(tmp_path.iterdir()))]
        assert main(replay) == 1
    assert main(replay) == 0


def test_wrong_activation_is_caught_though_its_bytes_are_consistent(kernel_path, monkeypatch):
    def confused(kernel):
        def run(arch, call, outputs):
            kernel.run(arch, call._replace(activation=Activation("qgelu")), outputs)

        return dataclasses.replace(kernel, run=run) if kernel.path == kernel_path else kernel

    op = registry.find("activation")
    replace_kernels(monkeypatch, op, [confused(kernel) for kernel in op.kernels])
    with dualpath.cross_check(), pytest.raises(dualpath.CrossCheckError):
        dualpath.activation(varied(40, 96), "gelu", BOTH)
