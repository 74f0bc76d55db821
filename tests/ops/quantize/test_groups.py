"""Grouped quantization: each group equals itself alone, and nothing sees the rows after them."""

import dataclasses
import math

import pytest
import torch
from torch import profiler
from torch.utils import _pytree as pytree

import dualpath
from dualpath import MXFP8, NVFP4, BlockFP8
from dualpath.formats import BUFFERS
from tests.support import DEVICE, capture, ints, on_gpu
from tests.support.groups import assert_groups_stand_alone, grouped_rows
from tests.support.quantize import (
    BOTH,
    E5M2,
    GRADIENT,
    WEIGHT,
    assert_same_bits,
    coarse,
    name_of,
    random_state,
)

STRIPS, SQUARES = BlockFP8(columnwise=True), BlockFP8((128, 128), columnwise=True)
MAIN_FORMATS = [GRADIENT, BOTH, STRIPS]


def quantize(x, fmt, sizes, **options):
    options |= random_state(fmt) if isinstance(fmt, NVFP4) else {"with_amax": True}
    return dualpath.quantize(x, fmt, group_sizes=sizes, **options)


@pytest.mark.parametrize(
    ("fmt", "sizes", "spare", "columns"),
    [
        (GRADIENT, [19, 0, 33], 9, 48),
        (BOTH, [19, 0, 33], 9, 48),
        (STRIPS, [19, 0, 33], 9, 48),
        *(on_gpu(fmt, [0, 130, 0, 17, 256, 1, 64, 511, 0], 300, 272) for fmt in MAIN_FORMATS),
        *(on_gpu(fmt, [0, 0], 70, 48) for fmt in MAIN_FORMATS),
        *(on_gpu(fmt, [1, 1, 1], 0, 48) for fmt in MAIN_FORMATS),
        on_gpu(WEIGHT, [130, 0, 17, 1], 5, 141),
        on_gpu(MXFP8(E5M2, columnwise=True), [130, 0, 17, 1], 5, 141),
        on_gpu(SQUARES, [130, 0, 17, 700], 5, 656),
    ],
    ids=name_of,
)
def test_each_group_equals_itself_alone(path, fmt, sizes, spare, columns):
    x = grouped_rows(sizes, spare, columns)
    qt = quantize(x, fmt, ints(sizes))
    assert_groups_stand_alone(qt, x, fmt, sizes)
    for columnwise in (False, True):
        with dualpath.force("reference"):
            alone = [dualpath.dequantize(part, columnwise=columnwise) for part in qt.split()]
        expected = torch.cat([*alone, x.new_zeros(spare, columns)])
        assert_same_bits(dualpath.dequantize(qt, columnwise=columnwise), expected)


@pytest.mark.parametrize("fmt", [WEIGHT, MXFP8(columnwise=True), SQUARES], ids=name_of)
def test_other_layouts_on_the_reference(fmt):
    sizes = [130, 0, 17]
    x = grouped_rows(sizes, 5, 141)
    with dualpath.force("reference"):
        assert_groups_stand_alone(quantize(x, fmt, ints(sizes)), x, fmt, sizes)


@pytest.mark.parametrize("fmt", [GRADIENT, BOTH], ids=name_of)
def test_multiples_of_128_lie_back_to_back_as_in_transformer_engine(fmt):
    sizes = [256, 0, 128]
    qt = quantize(grouped_rows(sizes, 128, 256), fmt, ints(sizes))
    for name in BUFFERS:
        joined = torch.cat([getattr(part, name).flatten() for part in qt.split()])
        assert torch.equal(getattr(qt, name).flatten()[: len(joined)], joined)
        assert getattr(qt.split()[0], name).data_ptr() == getattr(qt, name).data_ptr()


@pytest.mark.parametrize("fmt", MAIN_FORMATS, ids=name_of)
def test_split_has_the_strides_of_quantizing_alone(fmt):
    x = grouped_rows([19, 33], 0, 272)
    part, alone = quantize(x, fmt, ints([19, 33])).split()[1], quantize(x[19:], fmt, None)
    for a, b in zip(*map(pytree.tree_leaves, (part, alone)), strict=True):
        assert a.shape == b.shape
        assert all(
            i == j or size == 1 for i, j, size in zip(a.stride(), b.stride(), a.shape, strict=True)
        )


@pytest.mark.gpu
@pytest.mark.parametrize("fmt", MAIN_FORMATS, ids=name_of)
def test_thousands_of_groups_and_a_long_one(kernel_path, allocations, fmt):
    sizes = [0] * 2100
    sizes[::13], sizes[1000] = torch.randint(40, (162,)).tolist(), 128 * 140 + 3
    x = grouped_rows(sizes, 3, 48)
    assert_groups_stand_alone(quantize(x, fmt, ints(sizes, torch.int64)), x, fmt, sizes)


@pytest.mark.parametrize("fmt", [on_gpu(GRADIENT), STRIPS], ids=name_of)
@pytest.mark.parametrize(
    ("sizes", "rows", "columns"), [([], 5, 48), ([], 0, 48), ([0], 0, 48), ([2], 5, 0)], ids=str
)
def test_nothing_to_quantize(path, fmt, sizes, rows, columns):
    qt = quantize(grouped_rows([0], rows, columns), fmt, ints(sizes))
    *buffers, kept_sizes = pytree.tree_leaves(qt)
    assert kept_sizes.tolist() == sizes
    assert not any(buffer.float().any() for buffer in buffers)
    assert not dualpath.dequantize(qt, columnwise=True).any()


@pytest.mark.parametrize(
    ("given", "dtype", "clamped"),
    [
        ([-(2**40), 7, 2**32, 1], torch.int64, [0, 7, 33, 0]),
        on_gpu([-3, 2**31 - 1, 2**31 - 1], torch.int32, [0, 40, 0]),
        on_gpu([30, 30], torch.int32, [30, 10]),
    ],
    ids=str,
)
def test_bad_sizes_are_clamped_and_debug_mode_names_them(path, given, dtype, clamped):
    x, sizes = coarse(40, 48), ints(given, dtype).repeat_interleave(2)[::2]
    assert_groups_stand_alone(quantize(x, STRIPS, sizes), x, STRIPS, clamped)
    message = r"group_sizes(\[0\] is -\d+| sums to 60; there are only 40 rows)"
    with dualpath.cross_check(), pytest.raises(ValueError, match=message):
        quantize(x, STRIPS, sizes)


@pytest.mark.parametrize("fmt", [NVFP4(), on_gpu(GRADIENT)], ids=name_of)
def test_amax_alone_and_passed_in(path, fmt):
    x, sizes = grouped_rows([19, 33], 9, 48), ints([19, 33])
    amax = dualpath.amax(x, fmt, group_sizes=sizes)
    assert amax[0].tolist() == [x[:19].abs().max().item(), x[19:52].abs().max().item()]
    given = (2 * amax).T.contiguous().T if fmt.hadamard else 2 * amax[0]
    halved = quantize(x, fmt, sizes, amax=given)
    assert torch.equal(halved.rowwise_amax, 2 * amax[0])
    with dualpath.force("reference"):
        assert_same_bits(halved, quantize(x, fmt, sizes, amax=2 * amax))


def test_debug_mode_names_a_bad_amax():
    with dualpath.cross_check(), pytest.raises(ValueError, match="amax holds nan"):
        dualpath.quantize(coarse(4, 16), NVFP4(), amax=torch.tensor(math.nan, device=DEVICE))


@pytest.mark.gpu
@pytest.mark.parametrize("fmt", MAIN_FORMATS, ids=name_of)
def test_graph_follows_new_sizes(kernel_path, allocations, fmt):
    x, sizes = grouped_rows([100, 200, 0], 400, 272), ints([100, 200, 0])
    options = random_state(fmt) or {"with_amax": True}
    graph, qt = capture(lambda: dualpath.quantize(x, fmt, group_sizes=sizes, **options))
    for new in ([0, 513, 187], [3, 0, 40], [0, 0, 0]):
        x.copy_(grouped_rows(new, 700 - sum(new), 272))
        sizes.copy_(ints(new))
        graph.replay()
        assert_groups_stand_alone(qt, x, fmt, new)


@pytest.mark.gpu
@pytest.mark.parametrize("fmt", MAIN_FORMATS, ids=name_of)
def test_launches_do_not_depend_on_the_groups(kernel_path, fmt):
    x, counts = coarse(1000, 48), []
    for sizes in (ints([500] * 2), ints([500] * 2), ints([1] * 1000)):
        with profiler.profile(
            activities=[profiler.ProfilerActivity.CUDA], acc_events=True
        ) as profile:
            dualpath.quantize(x, fmt, group_sizes=sizes)
            torch.cuda.synchronize()
        counts.append(sum(event.device_type.name == "CUDA" for event in profile.events()))
    assert 2 <= counts[1] == counts[2] <= 5


def test_damaged_sizes_do_not_make_dequantize_read_outside(path):
    qt = quantize(grouped_rows([19], 9, 48), STRIPS, ints([28]))
    damaged = dataclasses.replace(qt, group_sizes=ints([10**6]))
    assert_same_bits(dualpath.dequantize(damaged), dualpath.dequantize(qt))
