"""NVFP4 and groups under torch.compile, CUDA graphs, saving, debug mode and the sanitizers."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils import _pytree as pytree

import dualpath
from dualpath import NVFP4, BlockFP8, dispatch
from dualpath.cli import main
from dualpath.cute_kernels.quantize import launch
from dualpath.runtime import architectures, registry
from tests.support import (
    DEVICE,
    HAS_GPU,
    ROOT,
    capture,
    ints,
    no_synchronisation,
    offline,
    on_gpu,
    opcheck,
    plant,
    sanitize,
)
from tests.support.quantize import (
    BOTH,
    GRADIENT,
    WEIGHT,
    assert_quantizes,
    assert_same_bits,
    coarse,
    name_of,
    random_state,
    varied,
)

STRIPS = BlockFP8(columnwise=True)


@pytest.mark.parametrize(
    ("name", "fmt", "grouped"),
    [
        ("quantize", GRADIENT, True),
        ("quantize", STRIPS, True),
        ("amax", GRADIENT, False),
        ("fake_quantize", NVFP4(), False),
    ],
    ids=name_of,
)
def test_opcheck(name, fmt, grouped):
    x = varied(40, 48).requires_grad_(name == "fake_quantize")
    given = {"group_sizes": ints([19, 7])} if grouped else {}
    given |= random_state(fmt) if name == "quantize" else {}
    opcheck(name, None, x, fmt, **given)


def test_opcheck_of_dequantize():
    qt = dualpath.quantize(varied(40, 48), GRADIENT, group_sizes=ints([19, 7]))
    opcheck("dequantize", None, qt, columnwise=True)


def everything(x, sizes, state):
    amax = dualpath.amax(x, GRADIENT, group_sizes=sizes)
    fp4 = dualpath.quantize(x, GRADIENT, group_sizes=sizes, amax=amax, rng_state=state)
    fp8 = dualpath.quantize(x, STRIPS, group_sizes=sizes, with_amax=True)
    decoded = [dualpath.dequantize(qt, columnwise=True) for qt in (fp4, fp8)]
    return (
        fp4,
        fp8,
        decoded,
        dualpath.fake_quantize(x, NVFP4()),
        dualpath.activation(x, "gelu", NVFP4()),
    )


def test_one_dynamic_graph_serves_every_size():
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("inductor" if HAS_GPU else "aot_eager")
    compiled, frames = torch.compile(everything, fullgraph=True, dynamic=True, backend=counter), []
    for shape, sizes in (((140, 272), [19, 7, 90]), ((333, 400), [0, 200, 5, 128])):
        arguments = (varied(*shape), ints(sizes), random_state(GRADIENT)["rng_state"])
        assert_same_bits(compiled(*arguments), everything(*arguments))
        frames.append(counter.frame_count)
    assert frames[-1] == frames[0] > 0


def test_compiled_calls_draw_fresh_bits():
    torch._dynamo.reset()

    @torch.compile(fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")
    def twice(x):
        return [dualpath.quantize(x, GRADIENT).rowwise_data for _ in range(2)]

    x = varied(32, 48)
    assert len({bytes(data.flatten().tolist()) for data in (*twice(x), *twice(x))}) == 4


@pytest.mark.gpu
def test_each_replay_draws_fresh_bits_and_follows_manual_seed(kernel_path):
    x = varied(32, 48)
    graph, qt = capture(lambda: dualpath.quantize(x, GRADIENT))
    drawn = []
    for _ in range(2):
        torch.manual_seed(3)
        for _ in range(3):
            graph.replay()
            drawn.append(bytes(qt.rowwise_data.flatten().tolist()))
    assert drawn[:3] == drawn[3:]
    assert len(set(drawn)) == 3


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_synchronisation_and_the_current_stream(kernel_path):
    x, others = varied(140, 272), (ints([19, 7, 90]), random_state(GRADIENT)["rng_state"])
    expected, late = everything(x, *others), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        with no_synchronisation():
            results = everything(late.copy_(x), *others)
            dualpath.quantize(x, GRADIENT)
        assert_same_bits(results, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(120_064, 36_864), (65_600 * 128, 16)], ids=str)
@pytest.mark.huge
@pytest.mark.usefixtures("gigabytes")
def test_last_group_of_a_huge_tensor(kernel_path, shape):
    """The first has more than 2^31 bytes of data in each direction."""
    tail = torch.randn(128, shape[1], dtype=torch.bfloat16, device=DEVICE)
    tail[-1, -1] = 100

    def quantize_whole(fmt, **options):
        """The input is freed at once, so that the test fits a 24 GB card."""
        x = torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_()
        x[-128:] = tail
        quantized = dualpath.quantize(x, fmt, **options)
        del x
        torch.cuda.empty_cache()  # Or a small tensor would take a part of its block, and pin it.
        return quantized

    for fmt in (GRADIENT, STRIPS):
        state = random_state(fmt)
        whole = quantize_whole(fmt, group_sizes=ints([shape[0] - 128, 128]), **state)
        alone = dualpath.quantize(tail, fmt, group_sizes=ints([0, 128]), **state)
        assert_same_bits(whole.split()[1], alone.split()[1])
        decoded = dualpath.dequantize(whole, columnwise=True)[-128:].clone()
        assert_same_bits(decoded, dualpath.dequantize(alone, columnwise=True))
        del whole
        torch.cuda.empty_cache()
    whole, alone = quantize_whole(NVFP4()), dualpath.quantize(tail, NVFP4())
    assert torch.equal(whole.rowwise_data[-128:], alone.rowwise_data)
    assert torch.equal(whole.rowwise_scales[-128:], alone.rowwise_scales)


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.exhaustive
def test_sanitizer(kernel_path, tool):
    sanitize(tool, "nvfp4", kernel_path)


def test_pytree_and_saving(tmp_path):
    qt = dualpath.quantize(varied(40, 48), GRADIENT, group_sizes=ints([19, 7]))
    torch.save(pytree.tree_map(lambda tensor: tensor.cpu(), qt), tmp_path / "saved.pt")
    assert_same_bits(torch.load(tmp_path / "saved.pt", DEVICE, weights_only=True), qt)


def test_version_2_file_still_loads():
    saved = torch.load(ROOT / "tests" / "data" / "quantized-v2.pt", weights_only=True)
    assert_quantizes(saved["whole"], saved["x"], WEIGHT)
    for qt, fmt in zip(saved["grouped"], (GRADIENT, BOTH, STRIPS), strict=True):
        for i, (part, rows) in enumerate(zip(qt.split(), saved["x"].split([19, 17]), strict=True)):
            assert_quantizes(part, rows, fmt, group=i)


@pytest.mark.parametrize("output", ["rowwise_data", on_gpu("amax"), on_gpu("group_sizes")])
def test_planted_fault_is_caught_and_replays(kernel_path, monkeypatch, tmp_path, output):
    monkeypatch.setenv("DUALPATH_DUMP_DIR", str(tmp_path))
    fmt, sizes = (GRADIENT, ints([19, 7])) if HAS_GPU else (NVFP4(stochastic=True), None)
    with monkeypatch.context() as planted:
        plant(planted, kernel_path, lambda outputs: getattr(outputs, output).view(-1)[1].add_(1))
        with (
            dualpath.cross_check(),
            pytest.raises(dualpath.CrossCheckError, match=f"{output}: 1 of"),
        ):
            dualpath.quantize(coarse(40, 48), fmt, group_sizes=sizes)
    assert main(["compare", "--replay", str(next(tmp_path.iterdir()))]) == 0


MATRIX, SIZES = torch.ones(128, 512, dtype=torch.bfloat16), torch.tensor([19, 7])


@pytest.mark.offline
@pytest.mark.parametrize(
    ("name", "x", "fmt", "options"),
    [
        ("quantize", MATRIX, GRADIENT, {"group_sizes": SIZES}),
        ("quantize", MATRIX, STRIPS, {"group_sizes": SIZES}),
        ("fake_quantize", MATRIX.float()[:, :45], WEIGHT, {}),
    ],
    ids=["nvfp4", "fp8", "general"],
)
def test_hopper_kernels_have_no_spills(name, x, fmt, options):
    call = dispatch.prepare(registry.find(name), x, fmt, **options)
    build = launch.vector_build if x.is_contiguous() else launch.general_build
    assert not offline.cute_kernel(build(architectures.named("sm_90"), call)).spilled
