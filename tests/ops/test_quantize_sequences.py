"""The op that makes MXFP8 attention operands."""

import random

import pytest
import torch

import dualpath
from dualpath import MXFP8, dispatch
from dualpath.cute_kernels.attention.quantize_sequences import launch
from dualpath.runtime import architectures, registry
from tests.support import (
    DEVICE,
    HAS_GPU,
    assert_same,
    back_to_back,
    capture,
    ints,
    no_synchronisation,
    offline,
    opcheck,
    operand,
    prefix,
)
from tests.support.serving import E4M3, E5M2, blank_scales, scale_places

either_direction = pytest.mark.parametrize("name", "kv")


def uneven(spans, heads=2, size=128, dtype=torch.bfloat16, rows=None):
    """Neighbouring blocks get different scales, and rows in no sequence are NaN."""
    x = operand(spans, heads, size, dtype, rows)
    for shape in ((len(x), heads, 1), (size,)):
        x *= 2.0 ** torch.randint(-5, 6, shape, device=DEVICE)
    return x


def expected(x, name, spans, dtype=E4M3):
    """`quantize` on each head of each sequence, placed by the layout's formula."""
    data, scales = torch.zeros_like(x, dtype=torch.uint8), blank_scales(x, len(spans), 0)
    side = "columnwise" if name == "v" else "rowwise"
    fmt = MXFP8(dtype, rowwise=name != "v", columnwise=name == "v")
    for rows, tile, byte in scale_places(name, spans, x.shape[2]):
        token, feature = (torch.arange(n, device=DEVICE) for n in byte.shape)
        place = (token[:, None] // 32, feature) if name == "v" else (token[:, None], feature // 32)
        for head in range(x.shape[1] if len(token) else 0):
            with dualpath.force("reference"):
                qt = dualpath.quantize(x[rows, head], fmt)
            data[rows, head] = getattr(qt, f"{side}_data")
            scales[head, tile, byte] = getattr(qt, f"{side}_scales")[place]
    return data, scales


def run(x, name, dtype=E4M3, **lengths):
    data, scales = dualpath.quantize_sequences(x, name, dtype=dtype, **lengths)
    assert (data.dtype, data.shape) == (dtype, x.shape)
    return data.view(torch.uint8), scales


@either_direction
@pytest.mark.parametrize("size", [64, 72, 192, pytest.param(512, marks=pytest.mark.gpu)])
def test_bytes(path, name, size):
    lengths = [129, 0, 1, 33]
    x = uneven(back_to_back(lengths), size=size, rows=300)
    assert_same(run(x, name, seqlens=ints(lengths)), expected(x, name, back_to_back(lengths)))


@either_direction
@pytest.mark.parametrize(("source", "dtype"), [(torch.bfloat16, E4M3), (torch.float16, E5M2)])
def test_every_bit_pattern_in_order_and_shuffled(path, name, source, dtype):
    patterns = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(source)
    x = torch.cat([patterns, patterns[torch.randperm(2**16)]]).view(1024, 128)
    x = (x.view(2, 128, 512).mT.reshape(1024, 128) if name == "v" else x)[:, None]
    assert_same(run(x, name, dtype, seqlens=ints([1024])), expected(x, name, [(0, 1024)], dtype))


@pytest.mark.parametrize("integer", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("lengths", "spans"),
    [
        ({"cu_seqlens": [1000, 1130, 1137]}, [(0, 130), (130, 7)]),
        ({"cu_seqlens": [140, 270, 277], "rebase": False}, [(140, 130), (270, 7)]),
        ({"cu_seqlens": [0, 290, 300], "seqlens": [5, 7]}, [(0, 5), (290, 7)]),
        ({"cu_seqlens": [0, 150, 20, 2**31 - 1]}, [(0, 150), (150, 0), (150, 150)]),
        ({"cu_seqlens": [-9, 40, 50], "seqlens": [99, -1], "rebase": False}, [(0, 40), (40, 0)]),
        ({"seqlens": [-4, 290, 2**31 - 1, 5]}, [(0, 0), (0, 290), (290, 10), (300, 0)]),
    ],
    ids=str,
)
def test_every_form_of_lengths_even_bad_ones(path, lengths, spans, integer):
    x = uneven(spans, heads=1, rows=300)
    given = {
        name: value if name == "rebase" else ints(value, integer).repeat_interleave(2)[::2]
        for name, value in lengths.items()
    }
    assert_same(run(x, "v", **given), expected(x, "v", spans))


@either_direction
@pytest.mark.parametrize("lengths", [None, [3, 130]], ids=str)
def test_dense_views(path, name, lengths):
    spans = list(zip((0, 130), lengths or (130, 130), strict=True))
    x = uneven(spans)
    view = x.unflatten(0, (2, 130)).transpose(1, 2).contiguous().transpose(1, 2)
    data, scales = run(view, name, seqlens=lengths and ints(lengths))
    assert_same((data.flatten(0, 1), scales), expected(x, name, spans))


@either_direction
@pytest.mark.parametrize("path", ["triton", "reference"], indirect=True)
def test_any_size_and_strides(path, name):
    x = uneven([(0, 40)], size=43)[..., 1::2]
    assert_same(run(x, name, seqlens=ints([40])), expected(x, name, [(0, 40)]))


@pytest.mark.parametrize("form", ["seqlens", "cu_seqlens"])
def test_more_sequences_than_one_step_of_the_scan(kernel_path, form, allocations):
    rng = random.Random(0)
    lengths = [rng.choice([0, 0, 3, 40, 130]) for _ in range(1300 if HAS_GPU else 20)]
    x = uneven(back_to_back(lengths), heads=3 if HAS_GPU else 1, size=64, rows=sum(lengths) + 200)
    given = {form: ints(lengths) if form == "seqlens" else prefix(lengths)}
    result = run(x, "v", **given)
    with dualpath.force("reference"):
        assert_same(result, run(x, "v", **given))


@pytest.mark.parametrize(("rows", "heads", "lengths"), [(0, 2, [0]), (200, 2, []), (5, 0, [5])])
def test_empty(path, rows, heads, lengths):
    x = uneven([], heads, rows=rows)
    spans = [(0, 0)] * len(lengths)
    assert_same(run(x, "q", seqlens=ints(lengths)), expected(x, "q", spans))


@pytest.mark.gpu
@pytest.mark.huge
@pytest.mark.usefixtures("gigabytes")
def test_rows_past_2_to_the_31_elements(kernel_path):
    x = uneven([(0, 130)])
    spread = x.new_empty(130, 2**24 + 2**18)[:, :256].unflatten(1, (2, 128)).copy_(x)
    assert_same(run(spread, "k", seqlens=ints([130])), expected(x, "k", [(0, 130)]))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_synchronisation_and_a_replay_follows_the_lengths(kernel_path, allocations):
    x, lengths = uneven([(0, 900)]), ints([200, 150])
    graph, result = capture(lambda: run(x, "v", seqlens=lengths))
    for values in ([64, 33], [0, 0], [700, 200]):
        lengths.copy_(ints(values))
        graph.replay()
        with no_synchronisation():
            eager = run(x, "v", seqlens=lengths)
        assert_same([result, eager], [expected(x, "v", back_to_back(values))] * 2)


def test_opcheck():
    opcheck("quantize_sequences", None, uneven([(0, 40)]), "v", seqlens=ints([30]))


def test_debug_mode_names_a_bad_length():
    message = r"seqlens\[1\] is 30, which brings the total to 50; x has 40 rows"
    with dualpath.cross_check(), pytest.raises(ValueError, match=message):
        run(uneven([(0, 40)]), "q", seqlens=ints([20, 30]))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": lambda x: x.float()}, TypeError, "x has dtype torch.float32"),
        ({"x": lambda x: x[0]}, ValueError, r"x has shape \(2, 128\)"),
        ({"x": lambda x: x.repeat(1, 1, 5)}, ValueError, "head size 640"),
        ({"operand": "values"}, ValueError, "operand is 'values'"),
        ({"dtype": torch.uint8}, TypeError, "dtype is torch.uint8"),
        ({"seqlens": None}, ValueError, "x has no lengths"),
        ({"seqlens": [40]}, TypeError, "seqlens is a list"),
        ({"cu_seqlens": ints([0, 1, 2])}, ValueError, "seqlens has 1 entries"),
        ({"x": lambda x: x[None], "cu_seqlens": ints([0, 1])}, ValueError, "x is dense"),
        ({"x": lambda x: x.view(2, 20, 2, 128)}, ValueError, "x's shape gives 2 sequences"),
    ],
)
def test_bad_input_is_named(changes, error, message):
    given = {"x": uneven([(0, 40)]), "operand": "q", "seqlens": ints([40])}
    given |= {name: x(given[name]) if callable(x) else x for name, x in changes.items()}
    with pytest.raises(error, match=message):
        dualpath.quantize_sequences(**given)


def _arguments(name):
    x = torch.ones(16, 2, 128, dtype=torch.bfloat16)
    return {"x": x, "operand": name, "seqlens": torch.tensor([16])}


@pytest.mark.offline
@either_direction
def test_hopper_kernel_has_no_spills(name):
    call = dispatch.prepare(registry.find("quantize_sequences"), **_arguments(name))
    assert not offline.cute_kernel(launch.build(architectures.named("sm_90"), call)).spilled
