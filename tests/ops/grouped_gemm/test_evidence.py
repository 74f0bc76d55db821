"""Which kernel takes each kind of call, and what those of Blackwell are first tried on."""

import pytest
import torch
from torch import Tensor

import dualpath
from dualpath import dispatch
from dualpath.ops.grouped_gemm import workloads
from dualpath.runtime import architectures, records, registry
from dualpath.verify import crosscheck, isolated, judge
from tests.emulator import emulated
from tests.emulator.cases import WITHOUT_GPU
from tests.support.kernel_families import CALLS

pytestmark = pytest.mark.offline

KERNELS = {
    "rows many": "cute_grouped_gemm_{}",
    "squares many": "cute_grouped_gemm_{}",
    "rows bias many": "cute_grouped_gemm_{}",
    "mxfp4 bias few": "cute_grouped_gemm_{}",
    "decoded squares many": "cute_grouped_gemm_{}",
    "nvfp4 runs many": "cute_grouped_gemm_{}",
    "squares columnwise": "cute_grouped_gemm_{}",
    "squares gradient": "cute_quantized_gradient_{}",
    "nvfp4 step": "cute_grouped_gemm_decoded",
    "mxfp8 columnwise": "cute_grouped_gemm_decoded",
    "nvfp4 gradient": "cute_quantized_gradient_decoded",
}
GRADIENTS = [family for family in KERNELS if family.endswith("gradient")]


@pytest.mark.parametrize(("gpu", "suffix"), [("sm_90", "sm90"), ("sm_89", "sm80")])
@pytest.mark.parametrize("family", KERNELS)
def test_explain_tells_what_has_run(pretend, family, gpu, suffix):
    name, given = CALLS[f"gemm {family}"]
    pretend(gpu)
    chosen = dualpath.explain(name, **given)
    assert chosen.kernel == KERNELS[family].format(suffix)
    assert ("played" in str(chosen.evidence)) == (gpu != "sm_90")


def workloads_of(family, arch):
    """The op, its kernel, and the untimed workloads that a child process would make."""
    name, given = CALLS[f"gemm {family}"]
    op = registry.find(name)
    call = dispatch.prepare(op, **given)
    kernel = next(k for k in op.kernels if k.is_listed(arch) and not k.objections(arch, call))
    blank = records.replace(call, Tensor, lambda _, x: isolated._Blank.of(x).tensor(x.device))
    makers = kernel.workloads.makers
    made = [makers[name](blank, arch) for name in makers if name not in kernel.workloads.timed]
    for each in made:
        assert not kernel.objections(arch, each)
        assert kernel.build(arch, each) == kernel.build(arch, call)
    return op, kernel, made


@pytest.mark.parametrize("family", KERNELS)
def test_workloads_take_the_kernel_of_the_call(monkeypatch, family):
    monkeypatch.setattr(workloads, "_MOST_MEAN_ROWS", 100)
    workloads_of(family, architectures.named("sm_100"))


def test_a_child_learns_which_way_weights_are_contiguous():
    name, given = CALLS["gemm columns many"]
    weights = dispatch.prepare(registry.find(name), **given).weights
    assert isolated._Blank.of(weights).tensor(torch.device("cpu")).stride() == (0, 1, 0)


@pytest.mark.emulator
@pytest.mark.parametrize("family", [pytest.param(x, marks=WITHOUT_GPU) for x in GRADIENTS])
def test_weight_gradients_pass_their_first_workloads(monkeypatch, family):
    monkeypatch.setattr(workloads, "_MOST_MEAN_ROWS", 100)
    with emulated("sm_100", multiprocessors=2) as device:
        op, kernel, made = workloads_of(family, device.arch)
        for call in made[:2]:
            tried, truth = (
                crosscheck.result_of(op, device.arch, call, k) for k in (kernel, op.reference)
            )
            assert not judge.disagreement(op, device.arch, call, tried, truth)
