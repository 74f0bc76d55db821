"""Activations fused with NVFP4. A case may compile CuTe kernels, so tests share their formats."""

import functools
import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import dualpath
from dualpath import MXFP8, NVFP4, dispatch
from dualpath.cli import main
from dualpath.cute_kernels.quantize import launch
from dualpath.runtime import architectures, registry
from tests.support import (
    ALLOCATORS,
    DEVICE,
    HAS_GPU,
    capture,
    ints,
    launches,
    no_synchronisation,
    offline,
    opcheck,
    plant,
)
from tests.support.activated_nvfp4 import CASES, EVERY_KIND
from tests.support.quantize import (
    GRADIENT,
    assert_same_bits,
    random_state,
    varied,
)

ROWWISE = CASES["swiglu"].fmt
COMMON = ["swiglu", "paired", "dbias"]


def call_of(name, **changes):
    case = CASES[name]._replace(**changes)
    return functools.partial(getattr(dualpath, case.name), **case.arguments(), fmt=case.fmt)


@pytest.mark.parametrize("name", CASES)
def test_fused_equals_quantizing_the_plain_result(path, name):
    CASES[name].check()


@pytest.mark.parametrize("kernel_path", ["triton"], indirect=True)
@pytest.mark.parametrize("name", EVERY_KIND)
def test_every_kind(kernel_path, allocations, name):
    """The emulator runs these on the CuTe path, where each is a build of its own."""
    EVERY_KIND[name].check()


@pytest.mark.parametrize("special", [math.nan, math.inf, -0.0, 1e-39])
def test_special_values(kernel_path, allocations, special):
    call = call_of("paired", shape=(32, 128))
    call.keywords["x"][::5, ::7] = special
    state, plain = random_state(GRADIENT), call(fmt=None)
    with dualpath.force("reference"):
        expected = dualpath.quantize(plain, GRADIENT, **state)
    assert_same_bits(call(**state), expected)


@pytest.mark.parametrize("shape", [(0, 48), (5, 0)], ids=str)
def test_empty_input(path, shape):
    call = call_of("identity", shape=shape)
    qt, dbias = call()
    assert_same_bits(qt, dualpath.quantize(call.keywords["dy"], NVFP4()))
    assert dbias.tolist() == [0] * shape[1]


def quantized(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize("name", ["paired", "dbias"])
def test_a_seed_gives_the_bytes_of_the_two_calls(name):
    call, results = call_of(name), []
    for run in (call, lambda: dualpath.quantize(quantized(call(fmt=None)), GRADIENT)):
        torch.manual_seed(5)
        results.append([quantized(run()) for _ in range(3)])
    assert_same_bits(*results)
    assert not torch.equal(results[0][1].rowwise_data, results[0][2].rowwise_data)


@pytest.mark.parametrize("name", COMMON)
def test_the_amax_can_be_found_apart_and_given(path, name):
    call = call_of(name)
    fmt, plain = call.keywords["fmt"], quantized(call(fmt=None))
    amax = dualpath.amax(**{key: x for key, x in call.keywords.items() if key != "dbias"})
    given = {"amax": amax / 2} | random_state(fmt)
    with dualpath.force("reference"):
        assert_same_bits(amax, dualpath.amax(plain, fmt))
        expected = dualpath.quantize(plain, fmt, **given)
    result = call(**given)
    assert_same_bits(quantized(result), expected)
    if name == "dbias":
        assert_same_bits(result[1], call()[1])


def test_autocast_rounds_an_fp32_result_for_the_transform(path):
    x, state = varied(32, 96, dtype=torch.float32), random_state(GRADIENT)
    plain = dualpath.gated_activation(x, "swiglu")
    with torch.autocast(DEVICE.type, torch.bfloat16):
        fused = dualpath.gated_activation(x, "swiglu", GRADIENT, **state)
        with dualpath.force("reference"):
            assert_same_bits(fused, dualpath.quantize(plain, GRADIENT, **state))


@pytest.mark.parametrize("name", COMMON)
@pytest.mark.parametrize("forced", ["cute", "triton"])
@pytest.mark.offline
def test_only_the_outputs_and_the_partial_sums_are_allocated(monkeypatch, forced, name):
    call, sizes = call_of(name, shape=(512, 256)), []
    plain = quantized(call(fmt=None)).nbytes

    def counting(allocate):
        def counted(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            sizes.append(tensor.nbytes)
            return tensor

        return counted

    launched = launches.record_launches(monkeypatch)
    for owner, attribute in ALLOCATORS:
        monkeypatch.setattr(owner, attribute, counting(getattr(owner, attribute)))
    with dualpath.force(forced):
        call()
    # A direction takes 9/32 of a 16-bit result, and the partial sums at most 1/16.
    assert launched and max(sizes) == plain // 4 and sum(sizes) < plain * 2 / 3


@pytest.mark.gpu
@pytest.mark.parametrize("name", COMMON)
def test_peak_memory_is_below_that_of_the_plain_result(kernel_path, name):
    call = call_of(name, shape=(4096 + CASES[name].shape[-2] % 16, 4096))
    plain = quantized(call(fmt=None)).nbytes
    call()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    assert torch.cuda.max_memory_allocated() - before < plain


@pytest.mark.gpu
@pytest.mark.parametrize("name", COMMON)
def test_many_waves_of_tiles(kernel_path, allocations, name):
    CASES[name]._replace(shape=(4096 + CASES[name].shape[-2] % 16, 4096)).check()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("name", ["paired", "dbias"])
def test_a_replay_follows_its_inputs(kernel_path, name):
    call = functools.partial(call_of(name), **random_state(GRADIENT))
    graph, result = capture(call)
    call.keywords["dy"].mul_(0.3)  # An amax that was left over would be too large.
    with no_synchronisation():
        graph.replay()
        expected = call()
    assert_same_bits(result, expected)


@pytest.mark.gpu
def test_each_replay_draws_fresh_bits(kernel_path):
    (graph, qt), drawn = capture(call_of("paired")), set()
    for _ in range(3):
        graph.replay()
        drawn.add(bytes(qt.rowwise_data.flatten().tolist()))
    assert len(drawn) == 3


@pytest.mark.parametrize("name", COMMON)
def test_opcheck(name):
    case = CASES[name]
    opcheck(case.name, None, **case.arguments(), fmt=case.fmt)


def test_one_dynamic_graph_serves_every_size(fresh_compiler):
    def step(x, dy, state):
        amax = dualpath.amax(x, GRADIENT, kind="swiglu", dy=dy)
        return (
            dualpath.gated_activation(x, "swiglu", ROWWISE),
            dualpath.gated_activation_backward(
                dy, x, "swiglu", GRADIENT, amax=amax, rng_state=state
            ),
            dualpath.activation_backward(dy, dy, "gelu", GRADIENT, dbias=True)[1],
        )

    counter = CompileCounterWithBackend("inductor" if HAS_GPU else "aot_eager")
    compiled, frames = torch.compile(step, fullgraph=True, dynamic=True, backend=counter), []
    for rows, columns in ((48, 128), (80, 384)):
        tensors = varied(rows, 2 * columns), varied(rows, columns), *random_state(GRADIENT).values()
        assert_same_bits(compiled(*tensors), step(*tensors))
        frames.append(counter.frame_count)
    assert frames[-1] == frames[0] > 0


@pytest.mark.parametrize("name", COMMON)
def test_debug_mode_catches_a_fault_and_replays_it(kernel_path, monkeypatch, tmp_path, name):
    monkeypatch.setenv("DUALPATH_DUMP_DIR", str(tmp_path))
    call = call_of(name)
    with dualpath.cross_check():
        call()
        with monkeypatch.context() as planted:
            plant(planted, kernel_path, lambda x: x.amax is None or x.rowwise_data[1, 1].add_(1))
            with pytest.raises(dualpath.CrossCheckError, match="rowwise_data: 1 of"):
                call()
    assert main(["compare", "--replay", str(next(tmp_path.iterdir()))]) == 0


@pytest.mark.parametrize("name", CASES)
@pytest.mark.offline
def test_explain_and_the_first_use_check_have_the_fused_kernel(pretend, name):
    pretend("sm_120")
    case, arch = CASES[name], architectures.named("sm_120")
    op, given = registry.find(case.name), case.arguments() | {"fmt": case.fmt}
    chosen = dualpath.explain(case.name, **given).kernel
    assert chosen == "cute_quantize" + "_general" * name.startswith("general")
    kernel, call = next(x for x in op.kernels if x.name == chosen), dispatch.prepare(op, **given)
    small = op.checks.miniature(call)
    assert kernel.build(arch, small) == kernel.build(arch, call)
    assert kernel.build(arch, call).module == launch.ACTIVATED_NVFP4
    assert not kernel.objections(arch, small)


@pytest.mark.offline
@pytest.mark.parametrize(
    "gpu",
    ["sm_90", *(pytest.param(x, marks=pytest.mark.matrix) for x in ("sm_80", "sm_100", "sm_120"))],
)
@pytest.mark.parametrize("name", COMMON)
def test_common_kernels_have_no_spills(name, gpu):
    case = CASES[name]
    call = dispatch.prepare(registry.find(case.name), **case.arguments(), fmt=case.fmt)
    build = launch.vector_build(architectures.named(gpu), call)
    assert not offline.cute_kernel(build, sass=False).spilled


X = torch.ones(4, 64, dtype=torch.bfloat16, device=DEVICE)
AMAX, STATE = X.new_ones(2, dtype=torch.float32), X.new_ones(2, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dualpath.activation(X.half(), "relu", GRADIENT), TypeError, "hadamard needs"),
        (lambda: dualpath.activation(X.float(), "relu", GRADIENT), TypeError, "hadamard needs"),
        (lambda: dualpath.amax(X.float(), GRADIENT, kind="relu"), TypeError, "hadamard needs"),
        (lambda: dualpath.activation(X, "relu", amax=AMAX), ValueError, "only NVFP4"),
        (lambda: dualpath.gated_activation(X, "glu", MXFP8(), amax=AMAX), ValueError, "only NVFP4"),
        (lambda: dualpath.activation(X, "relu", GRADIENT, amax=AMAX[0]), ValueError, "amax has"),
        (lambda: dualpath.activation(X, "relu", rng_state=STATE), ValueError, "stochastically"),
        (lambda: dualpath.amax(X, NVFP4(), dy=X), TypeError, "dy was given without a kind"),
        (lambda: dualpath.amax(X, NVFP4(), limit=1), TypeError, "limit was given without a kind"),
        (lambda: dualpath.amax(X, NVFP4(), kind="relu", limit=1), TypeError, "no parameter limit"),
        (lambda: dualpath.amax(X, NVFP4(), kind="glu", limit=1), TypeError, "no parameter limit"),
        (lambda: dualpath.amax(X, NVFP4(), kind="tanh"), ValueError, "kind is 'tanh'"),
        (lambda: dualpath.amax(X, NVFP4(), kind="glu", dy=X), ValueError, "dy has shape"),
        (lambda: dualpath.amax(X, MXFP8(), kind="glu"), ValueError, "only NVFP4"),
        (
            lambda: dualpath.amax(X, NVFP4(), kind="glu", group_sizes=ints([4])),
            ValueError,
            "takes no groups",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
