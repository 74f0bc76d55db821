"""What only a GPU can check: the reciprocal, huge tensors, graphs, streams and memory."""

import gc

import pytest
import torch
import triton
import triton.language as tl
from cutlass import Float32, Int32, Int64, cute
from torch.utils import _pytree as pytree

import dualpath
from dualpath import MXFP8, BlockFP8
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.jit import cache
from dualpath.cute_kernels.jit.cache import Build
from dualpath.cute_kernels.jit.target import target_of
from dualpath.runtime import architectures
from dualpath.triton_kernels.common.arithmetic import reciprocal
from tests.support import DEVICE, capture, no_synchronisation, sanitize
from tests.support.quantize import BOTH, assert_same_bits, varied

pytestmark = pytest.mark.gpu


@triton.jit
def triton_reciprocals(values):
    at = values + tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(at, reciprocal(tl.load(at), True))


@cute.kernel
def cute_reciprocals(address: Int64):
    values = ptx.global_array(Float32, address)
    at = cute.arch.block_idx()[0] * 256 + cute.arch.thread_idx()[0]
    values[at] = ptx.refined_reciprocal(values[at])


def entry_point(_):
    @cute.jit
    def launch(address: Int64, blocks: Int32):
        cute_reciprocals(address).launch(grid=[blocks, 1, 1], block=[256, 1, 1])

    return launch, Int64(0), Int32(0)


def test_fast_reciprocal_equals_the_division_for_every_value_it_gets(kernel_path):
    if torch.version.hip:
        pytest.skip("AMD GPUs always divide")
    binade = torch.arange(1 << 23, dtype=torch.int32, device=DEVICE)
    run_cute = None
    if kernel_path == "cute":
        run_cute = cache.compile_kernel(Build(__name__, None, target_of(architectures.of(DEVICE))))
    wrong = 0
    for exponent in range(-126, 126):
        values = (binade + ((exponent + 127) << 23)).view(torch.float32)
        # An FP64 quotient has the bits to spare that make rounding it again exact.
        expected = (1 / values.double()).float()
        if run_cute:
            run_cute(values.data_ptr(), len(values) // 256)
        else:
            triton_reciprocals[(len(values) // 256,)](values, enable_fp_fusion=False)
        wrong += (values != expected).sum()
    assert wrong == 0


@pytest.mark.parametrize("shape", [(80_000, 36_864), (65_600 * 32, 64)], ids=str)
@pytest.mark.huge
@pytest.mark.usefixtures("gigabytes")
def test_last_rows_of_a_huge_tensor(kernel_path, shape):
    x = torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_()
    fmt, tail = MXFP8(columnwise=True), x[-128:]
    for function in (
        lambda x: dualpath.quantize(x, fmt),
        lambda x: dualpath.gated_activation_backward(x[:, : shape[1] // 2], x, "swiglu", fmt),
    ):
        whole, alone = function(x), function(tail)
        for ours, expected in zip(
            pytree.tree_leaves(whole), pytree.tree_leaves(alone), strict=True
        ):
            assert torch.equal(ours[-len(expected) :], expected)
    assert torch.equal(dualpath.dequantize(whole)[-128:], dualpath.dequantize(alone))


def everything(x):
    y = dualpath.gated_activation(x, "swiglu", BOTH, with_amax=True)
    dx = dualpath.activation_backward(x, x, "gelu", BlockFP8(columnwise=True), dbias=True)
    return y, dx, dualpath.dequantize(y), dualpath.fake_quantize(x, MXFP8())


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_synchronisation_and_the_current_stream(kernel_path):
    x = varied(256, 512)
    expected, late = everything(x), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        with no_synchronisation():
            results = everything(late.copy_(x))
        assert_same_bits(results, expected)


def test_graph_follows_new_values(kernel_path, allocations):
    x = varied(256, 512)
    graph, results = capture(lambda: everything(x))
    for scale in (8, 0.25):
        x.copy_(varied(256, 512) * scale)
        graph.replay()
        assert_same_bits(results, everything(x))


@pytest.mark.parametrize("dbias", [False, True])
def test_only_dbias_takes_extra_memory(kernel_path, dbias):
    x = varied(1024, 512)
    gc.collect()  # What earlier tests left behind must not be freed during the call.
    torch.cuda.reset_peak_memory_stats()
    _kept = dualpath.activation_backward(x, x, "gelu", BOTH, dbias=dbias)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() == dbias * 32 * 512 * 4


def test_sizes_are_in_no_compile_key(kernel_path):
    from dualpath.triton_kernels.quantize.fused import fused_quantize

    counts = set()
    for rows, columns in ((128, 256), (1, 64), (77, 4160), (4096, 192)):
        dualpath.gated_activation(varied(rows, columns), "swiglu", BOTH)
        counts.add(len(cache._loaded) + len(fused_quantize.device_caches[0][0]))
    assert len(counts) == 1


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.exhaustive
def test_sanitizer(kernel_path, tool):
    sanitize(tool, "quantize", kernel_path)
