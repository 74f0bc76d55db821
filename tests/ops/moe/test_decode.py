"""The CuTe kernels for a decode of a few tokens."""

import pytest
import torch

import dualpath
from dualpath import MXFP4, MXFP8, NVFP4, BlockFP8, dispatch
from dualpath.runtime import architectures, registry
from dualpath.verify import crosscheck
from tests.support import DEVICE, assert_same, capture
from tests.support.gemm import E5M2, SQUARES
from tests.support.moe import GPT_OSS, Layer
from tests.support.streaming import EVERY_SCHEDULE, case, on

pytestmark = pytest.mark.usefixtures("allocations")

KERNEL = "cute_moe_decode"
FP16 = torch.float16
PLAIN, FP4 = {"weights": "rows"}, GPT_OSS | {"weights": MXFP4()}
OTHERS = {
    "nvfp4": {
        "weights": NVFP4(swizzle=True),
        "dtype": FP16,
        "activation": "geglu",
        "interleave": 8,
    },
    "fp8": {"weights": (MXFP8(E5M2), BlockFP8()), "activation": "situ_glu", "interleave": 11},
    "squares": {"weights": SQUARES, "biases": torch.float32},
    "columns": GPT_OSS | {"weights": "columns", "dtype": FP16, "interleave": 2},
}
KINDS = {"plain": PLAIN, "fp4": FP4} | OTHERS


def explain(layer, **changes):
    return dualpath.explain("moe", **layer.given | layer.options | changes)


def check(layer):
    assert explain(layer).kernel == KERNEL
    return layer.check()


def with_counts(counts, top_k):
    """Ids that give each expert its count of rows, and the rest to none."""
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    ids = torch.cat([ids, torch.full((-len(ids) % top_k,), -1)])
    return ids[torch.randperm(len(ids))].view(-1, top_k).to(DEVICE)


@pytest.mark.parametrize("schedule", EVERY_SCHEDULE)
@pytest.mark.parametrize(
    ("kind", "gpu", "inner"),
    [
        case("plain", "sm_90", 88, default=True),
        case("fp4", "sm_90", 88),
        case("fp4", "sm_80", 160),
        case("nvfp4", "sm_120", 176),
        case("fp8", "sm_80", 88),
        case("squares", "sm_90", 176),
        case("columns", "sm_100", 88),
        case("fp4", "sm_90", 160),
    ],
)
def test_blocks_that_start_and_end_within_tiles(kind, gpu, inner, schedule):
    layer = Layer.of(9, 3, 4, 416, inner, **KINDS[kind])
    with on(gpu, 5, schedule):
        check(layer)


@pytest.mark.parametrize(
    ("kind", "gpu"), [case("plain", "sm_90"), case("fp4", "sm_90"), case("nvfp4", "sm_120")]
)
def test_every_height_and_an_expert_with_several_token_tiles(kind, gpu):
    counts = [1, 0, 9, 24, 25, 0, 33, 48, 0, 0, 0, 64 + 49]
    ids = with_counts(counts, 2)
    layer = Layer.of(len(ids), 2, len(counts), 160, 32, ids=ids, **KINDS[kind])
    with on(gpu, 3):
        check(layer)


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "ids"),
    [
        case(1, 2, 8, "uniform", default=True),
        case(1, 1, 1, "one"),
        case(3, 11, 5, "mixed"),
        case(40, 2, 3, "one"),
        case(4, 2, 3, "none", default=True),
        case(2, 3, 1024, "uniform"),
        case(130, 8, 40, "sparse"),
    ],
)
def test_routings(tokens, top_k, experts, ids):
    if ids == "sparse":  # As under expert parallelism, most choices are of other ranks.
        ids = with_counts([70, 0, 3, *[0] * (experts - 4), 9, tokens * top_k - 82], top_k)
    layer = Layer.of(tokens, top_k, experts, 136 if experts < 9 else 16, 8, ids=ids)
    with on("sm_90", 6):
        check(layer)


@pytest.mark.parametrize("kind", [case("plain"), case("fp4")])
def test_a_pipeline_that_wraps_and_crosses_feature_tiles(kind):
    layer = Layer.of(2, 1, 1, 1056, 160, ids="one", **KINDS[kind])
    with on("sm_90", 1):
        check(layer)


def test_strided_arguments_of_other_types():
    layer = Layer.of(5, 3, 4, 64, 24, id_dtype=torch.int32, weight_dtype=FP16)
    given = layer.given
    for name in ("expert_ids", "expert_weights"):
        given[name] = given[name].T.contiguous().T
    for name in ("x", "up", "down"):
        given[name] = torch.cat([given[name], given[name] * torch.nan], -1).chunk(2, -1)[0]
    buffer = torch.zeros(64, 11, dtype=torch.bfloat16, device=DEVICE)
    with on("sm_90", 3):
        expected = check(layer)
        assert_same(layer.run(out=buffer[:, 1::2].T), expected)
    assert not buffer[:, ::2].any()


@pytest.mark.parametrize("gpu", [case("sm_90")])
def test_the_result_does_not_depend_on_the_order_of_warps(gpu):
    layer, results = Layer.of(20, 3, 3, 264, 72), []
    for schedule in ("eager", "late", "random"):
        with on(gpu, 7, schedule):
            results.append(check(layer))
    assert all(torch.equal(results[0], other) for other in results)


@pytest.mark.parametrize("kind", [case("plain"), case("fp4")])
def test_the_miniature_takes_the_same_kernel_and_agrees_with_the_reference(kind):
    layer, op = Layer.of(2, 2, 8, 64, 32, **KINDS[kind]), registry.find("moe")
    call, kernel = dispatch.prepare(op, **layer.given | layer.options), op.kernels[0]
    with on("sm_90", 3):
        arch, small = architectures.of(DEVICE), op.checks.miniature(call)
        assert not kernel.objections(arch, small)
        assert kernel.build(arch, small) == kernel.build(arch, call)
        results = [crosscheck.result_of(op, arch, small, x) for x in (kernel, op.reference)]
    assert [x.count_over for x in op.checks.differences(small, *results)] == [0]


@pytest.mark.parametrize(
    ("sizes", "reason"),
    [
        ((65, 2, 4, 64, 32), "it is for decodes"),
        ((1, 2, 1025, 8, 8), "up has 1025 matrices; it takes up to 1024"),
        ((1, 2, 4, 64, 12), "the inner size is 12"),
        ((1, 2, 4, 60, 32), "x has rows that don't start and end on 16-byte boundaries"),
    ],
)
def test_refusals_name_their_cause(sizes, reason, pretend):
    pretend("sm_90")
    assert reason in explain(Layer.of(*sizes)).rejected[KERNEL][0]


def test_precompiling_any_size_builds_a_decode_and_a_prefill():
    op, arch = registry.find("moe"), architectures.named("sm_90")
    for tokens in (1, 500):
        calls = op.other_sizes(dispatch.prepare(op, **Layer.of(tokens).given))
        takers = [next(k for k in op.kernels if not k.objections(arch, call)) for call in calls]
        assert [kernel.name for kernel in takers] == [KERNEL, "cute_moe_sm90"]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["plain", "fp4"])
def test_a_graph_of_full_size_layers_follows_new_routing(kind):
    layer = Layer.of(16, 4, 16, 2880, 1440, **KINDS[kind])
    with dualpath.force("cute"):
        graph, outs = capture(lambda: [layer.run() for _ in range(3)])
    for ids in ("uniform", "one", "none", "skewed"):
        layer.reroute(ids)
        graph.replay()
        layer.verify(outs[0])
        assert all(torch.equal(outs[0], out) for out in outs)
