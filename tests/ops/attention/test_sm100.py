"""The Blackwell attention kernel, on an sm_100 or sm_103 GPU, or on the emulator without a GPU."""

import math
import random

import pytest
import torch

import dualpath
from dualpath import dispatch
from dualpath.integrations.transformers import register
from dualpath.ops.attention.workloads import WORKLOADS
from dualpath.runtime import architectures, registry
from dualpath.specs import attention_metadata as layout
from dualpath.verify import crosscheck
from tests.emulator import SCHEDULES, emulated
from tests.emulator.calibration import forms
from tests.support import (
    DEVICE,
    HAS_GPU,
    ROOT,
    Batch,
    assert_same,
    hub,
    ints,
    plant,
    replace_kernels,
)
from tests.support.serving import (
    E4M3,
    E5M2,
    FP8,
    MXFP8,
    PLAIN,
    UNSCALED,
    WIDE,
    Flavour,
    cast_to_fp8,
    in_fp8,
    rounded_weights_bounds,
    verify_fp8,
)

KERNEL = "cute_attention_sm100"
BF16, FP16 = torch.bfloat16, torch.float16
HEADS = (4, 1)

# One of each way to lay out the warpgroups, the stages and the passes.
FLAVOURS = [
    PLAIN,
    Flavour(FP16, (64, 64), page_size=16),
    Flavour(BF16, (192, 128), page_size=64),
    Flavour(FP16, (256, 256)),
    WIDE,
    FP8._replace(page_size=256),
    Flavour(E5M2, (256, 256)),
    MXFP8,
    Flavour(E5M2, (256, 256), microscaled=True),
]
ODD_SIZES = [
    Flavour(FP16, (40, 24)),
    Flavour(BF16, (96, 192)),
    Flavour(BF16, (256, 128)),
    Flavour(FP16, (320, 264), page_size=32),
    Flavour(E4M3, (64, 64)),
    Flavour(E4M3, (192, 128), microscaled=True),
    Flavour(E4M3, (80, 80), microscaled=True),
]


def each(flavours, default=()):
    """Parametrizes a test. The emulator is slow, so only `default` run unless selected."""
    marked = [
        pytest.param(x, id=str(x), marks=() if x in default else pytest.mark.emulator)
        for x in flavours
    ]
    return pytest.mark.parametrize("flavour", marked)


@pytest.fixture
def schedule():
    return "random"


@pytest.fixture
def blocks():
    return 2


@pytest.fixture
def cross_check(monkeypatch):
    """Triton's kernels for Blackwell don't run on the emulator, so there the reference judges."""
    op = registry.find("varlen_attention")
    if not HAS_GPU:
        replace_kernels(monkeypatch, op, [x for x in op.kernels if x.path != "triton"])
    with dualpath.cross_check():
        yield


@pytest.fixture(autouse=True)
def blackwell(schedule, blocks, general_kernels):
    """It is the emulated device, or None on the real part."""
    if not HAS_GPU:
        with emulated("sm_100", multiprocessors=blocks, schedule=schedule) as device:
            yield device
        assert not forms.uncalibrated(device)
    elif architectures.of(DEVICE).present in ("sm_100", "sm_103"):
        with dualpath.force("cute"):
            yield None
    else:
        pytest.skip("needs an sm_100 or sm_103 GPU, or no GPU at all for the emulator")


def multiprocessors():
    return architectures.of(DEVICE).multiprocessors


def row_errors(ours, truth):
    return (ours - truth).norm(dim=-1) / truth.norm(dim=-1)


@each(FLAVOURS + ODD_SIZES, default=[PLAIN, MXFP8])
def test_several_waves_with_empty_sequences_and_nan_in_the_spare_rows(blackwell, flavour):
    """Two warpgroups' rows, a decode, no keys, no queries, and more queries than keys."""
    times = multiprocessors() // 2
    case = flavour.case([70, 33, 1, 3, 0, 20] * times, [300, 140, 129, 0, 40, 7] * times, HEADS)
    assert dualpath.explain("varlen_attention", **case.given).kernel == KERNEL
    case.check("cute", causal=True)
    if blackwell:
        assert blackwell.launches[-1].grid == (2, 1, 1)


@each(FLAVOURS)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_pipeline_goes_round_under_any_schedule(flavour):
    rng = random.Random(0)
    queries = [rng.choice([1, 5, 40, 70]) for _ in range(9 * multiprocessors())]
    flavour.case(queries, [rng.randrange(300) for _ in queries], HEADS).check("cute")


@each(FLAVOURS, default=[PLAIN, MXFP8])
@pytest.mark.parametrize(("queries", "keys"), [([0, 0], [9, 0]), ([3, 1], [0, 0])], ids=str)
def test_no_live_work(flavour, queries, keys):
    case = flavour.case(queries, keys, HEADS)
    out, lse = case.run()
    assert not out.any()
    assert_same(lse, case.values.oracle(sinks=case.given["sinks"])[1].float())


@each(FLAVOURS)
@pytest.mark.parametrize(
    "options", [{"window": (145, 3)}, {"causal": True, "align": "top_left"}], ids=str
)
def test_masks(flavour, options):
    flavour.case([150, 2, 20], [450, 270, 7], HEADS).check("cute", **options)


@each([PLAIN, WIDE, FP8, MXFP8])
def test_softcap_with_a_window_and_a_group_of_three(flavour):
    case = flavour.case([100, 2], [190, 300], heads=(6, 2))
    case.check("cute", window=(50, 0), softcap=3.0)


@each([PLAIN])
@pytest.mark.parametrize("heads", [(2, 2), (7, 1), (48, 1), (128, 1)], ids=str)
def test_other_groups(flavour, heads):
    tokens = 300 * heads[1] // heads[0]
    flavour.case([tokens, 1, 3], [tokens + 50, 1100, 130], heads).check("cute", causal=True)


@each(FLAVOURS, default=[PLAIN])
@pytest.mark.parametrize("blocks", [4])
def test_long_decodes_are_split(blackwell, flavour):
    case = flavour.case([9, 1], [1600, 40], HEADS)
    case.check("cute", causal=True)
    if blackwell:
        assert any(opcode.startswith("atom.acq_rel") for opcode in blackwell.counts)


@each([PLAIN])
def test_splits_go_round_their_slots(flavour):
    """Short and tall decodes alternate, so a warp without rows must free its slot too."""
    count = layout.split_slots(multiprocessors()) // 2 + 2
    keys = 2 * layout.SHORTEST_DETERMINISTIC_SPLIT
    case = flavour.case([1, 12] * (count // 2), [keys] * (count // 2 * 2), HEADS)
    case.check("cute", deterministic=True)


@each([PLAIN, Flavour(FP16, (256, 256)), WIDE], default=[PLAIN])
def test_scores_that_keep_rising_rescale_the_output(flavour):
    case = flavour.case([70], [500], HEADS)
    case.values.q[:70, :, 0] = 4
    case.values.k[:500, :, 0] = torch.arange(500, device=DEVICE)[:, None] // 100 * 40
    case.check("cute")


@each([PLAIN, MXFP8])
def test_lengths_rewritten_in_place_are_followed(blackwell, flavour):
    """A graph replays the same launches, so those must not depend on any length."""
    case = flavour.case([9, 1, 70], [9, 200, 64], HEADS, room=(70, 1200))
    other = flavour.case([1, 0, 40], [1200, 5, 300], HEADS, room=(70, 1200))
    case.check("cute", causal=True)
    for name, tensor in case.given.items():
        tensor.copy_(other.given[name])
    other.verify("cute", case.run(causal=True), causal=True)
    if blackwell:
        shapes = [(x.kernel, x.grid, x.block) for x in blackwell.launches]
        assert shapes[:2] == shapes[2:]


@each([PLAIN])
def test_dense_with_out_and_a_token_major_lse(flavour):
    spans = [(0, 5), (80, 70)]
    batch = Batch.at(spans, spans, HEADS, flavour.dims, rows=(160, 160))
    dense = [x.unflatten(0, (2, 80)) for x in batch.qkv]
    out = torch.full_like(dense[0], 7)
    options = {"return_lse": True, "lse_layout": "token_major", "out": out}
    _, lse = dualpath.attention(*dense, seqlens_q=ints([5, 70]), **options)
    spare = lse == -math.inf
    assert (out[spare] == 7).all()
    batch.verify((out.masked_fill(spare[..., None], 0).flatten(0, 1), lse.flatten(0, 1).T))


@each([PLAIN])
@pytest.mark.parametrize("size", [1e3, 1e5])
def test_very_large_logits(flavour, size):
    batch = Batch.of([50], [300], heads=HEADS, dims=flavour.dims)
    for x in batch.qkv:
        x *= size
    assert (row_errors(batch.run()[0], batch.oracle()[0]) > 2**-7).float().mean() <= 0.02


@each([FP8])
@pytest.mark.parametrize(("keys", "lead", "place"), [(32_768, 12, 0), (8192, 13, 3000)])
def test_fp8_keeps_the_tail_behind_a_sink(cross_check, flavour, keys, lead, place):
    batch = Batch.of([20], [keys], heads=HEADS, dims=flavour.dims)
    batch.q[..., 0], batch.k[..., 0], batch.k[place] = 8, 0, 0
    batch.k[place, :, 0] = lead * math.sqrt(128) / 8
    batch.v.add_(1)[place] = 0
    fp8 = cast_to_fp8(batch)
    assert row_errors(fp8.run(**UNSCALED)[0], fp8.oracle()[0]).max() <= 0.05


@each([FP8])
def test_descales_of_any_sign(flavour):
    fp8, descales, values = in_fp8(Batch.of([40], [200], heads=HEADS, dims=flavour.dims))
    descales |= {name: -descales[name] for name in ("q_descale", "v_descale")}
    negated = Batch(-values.q, values.k, -values.v, fp8.q_spans, fp8.k_spans)
    verify_fp8("cute", negated, fp8.run(**descales))


@each([FP8, Flavour(E5M2, (256, 256), microscaled=True)])
def test_an_fp8_output_saturates_and_its_amax_comes_before_scaling(flavour):
    case, info = flavour.case([40, 1], [200, 30], HEADS), torch.finfo(E4M3)
    (exact, _), (error, _) = rounded_weights_bounds(case.values, sinks=case.given["sinks"])
    scale = (2 * info.max / exact.abs().max()).float()
    out, _, amax = case.run(out_dtype=E4M3, out_scale=scale, return_amax=True)
    expected = (exact * scale).clamp(-info.max, info.max)
    allowed = error * scale * (1 + info.eps) + expected.abs() * info.eps / 2 + info.max * 2**-10
    assert ((out.double() - expected).abs() <= allowed).all()
    assert abs(amax - exact.abs().max()) <= error.max()


@each([PLAIN, FP8, MXFP8], default=[MXFP8])
def test_debug_mode_is_quiet(cross_check, flavour):
    flavour.case([40, 1], [140, 30], HEADS).check("cute", causal=True)


@each([PLAIN, FP8._replace(page_size=256), MXFP8], default=[PLAIN, MXFP8])
def test_debug_mode_catches_one_wrong_row(monkeypatch, cross_check, flavour):
    """The error is the least that the docs promise to catch."""
    error = 0.15 if flavour.dtype.itemsize == 1 else 0.02
    plant(monkeypatch, "cute", lambda outputs: outputs.out[7, 2].mul_(1 + error))
    with pytest.raises(dualpath.CrossCheckError, match=rf"(?s){KERNEL}.*\nout: 1 of"):
        flavour.case([9], [140], HEADS).run()


@each([PLAIN, FP8._replace(page_size=256), MXFP8])
@pytest.mark.parametrize("name", WORKLOADS.makers)
def test_it_passes_the_workloads_of_its_first_use_check(flavour, name):
    op, arch = registry.find("varlen_attention"), architectures.of(DEVICE)
    given = dispatch.prepare(op, **flavour.case([1], [1], HEADS).given)
    call = WORKLOADS.makers[name](given, arch)
    ours, theirs = (
        crosscheck.result_of(op, arch, op.isolate(call), kernel)
        for kernel in (*(x for x in op.kernels if x.name == KERNEL), op.reference)
    )
    assert crosscheck.mismatch(op, arch, call, ours, theirs, {}) is None


@pytest.mark.emulator
def test_debug_mode_is_quiet_on_a_pretrained_model(cross_check):
    transformers, load = pytest.importorskip("transformers"), hub.fetch("distilbert/distilgpt2")
    register()
    options = {"attn_implementation": "dualpath", "dtype": BF16}
    model = load(transformers.AutoModel, **options).to(DEVICE)
    words = " ".join((ROOT / "LICENSE").read_text().split())
    tokens, seen = load(transformers.AutoTokenizer)(words)["input_ids"][:140], []
    with torch.no_grad(), dispatch.watching(lambda op, _: seen.append(op.name)):
        assert model(ints([tokens]).long()).last_hidden_state.isfinite().all()
    assert len(seen) == model.config.n_layer
