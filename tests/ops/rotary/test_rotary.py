"""`rotary`'s results, gradients, arguments and place in torch."""

import pytest
import torch

import dualpath
from dualpath.runtime import registry
from tests.support import DEVICE, HAS_GPU, assert_same, ints, launches, opcheck
from tests.support.rotary import BF16, assert_rounded, check_rotary, normal, rotated, tables

FP16, FP32 = torch.float16, torch.float32


@pytest.mark.parametrize(
    "form",
    [
        (BF16, FP32, 128, 128, False),
        (BF16, FP32, 584, 288, False),
        (FP32, BF16, 40, 16, False),
        (FP32, FP32, 64, 64, True),
        (FP16, FP16, 72, 48, True),
    ],
    ids=str,
)
def test_against_complex_multiplication(path, form):
    check_rotary(*form)


@pytest.mark.parametrize("interleaved", [False, True])
def test_triton_takes_any_size_and_strides(allocations, interleaved):
    with dualpath.force("triton"):
        check_rotary(BF16, BF16, 21, 6, interleaved)
        x, positions = normal(16, 3, 4).permute(2, 1, 0), ints([4, 9, 0, 9, 2, 9, 1])[::2]
        rotation = {name: x.T.contiguous().T for name, x in tables(5, 16).items()}
        out = dualpath.rotary(x, positions=positions, interleaved=interleaved, **rotation)
    assert_rounded(out, rotated(x, positions, interleaved=interleaved, **rotation))


def test_positions_broadcast(path):
    x, rotation = normal(3, 4, 2, 32), tables(9, 32)
    for positions in (ints([5, 1, 8, 0]), ints([[5], [1], [8]]), ints([[5, 1, 8, 0]]), ints(6)):
        out = dualpath.rotary(x, positions=positions, **rotation)
        assert_rounded(out, rotated(x, positions, **rotation))


def test_what_is_not_rotated_passes_through_even_if_not_finite(path):
    x = normal(2, 1, 32)
    x[:, 0, 16], x[0, 0, 0], x[:, 0, 17] = torch.inf, -torch.inf, torch.nan
    out = dualpath.rotary(x, positions=ints([-1, 1]), **tables(2, 16))
    for part in (0, (1, 0, slice(16, None))):
        torch.testing.assert_close(out[part], x[part], atol=0, rtol=0, equal_nan=True)


def test_empty_inputs(path):
    for shape in ((0, 2, 32), (3, 0, 32), (0, 3, 2, 32)):
        out = dualpath.rotary(normal(*shape), positions=ints(0), **tables(4, 32))
        assert out.shape == shape
    x = normal(3, 2, 32)
    assert_same(dualpath.rotary(x, positions=ints(0), **tables(0, 32)), x)


def test_a_buffer_that_overlaps_x_gets_the_right_result(path):
    both, given = normal(6, 2, 32), tables(9, 32) | {"positions": ints([5, 1, 8, 0, 3])}
    expected = dualpath.rotary(both[:5], **given)
    assert_same(dualpath.rotary(both[:5], **given, out=both[1:]), expected)


def test_in_place_is_one_launch_on_x_itself(monkeypatch):
    launched, given = launches.record_launches(monkeypatch), registry.find("rotary").checks.typical
    given = given(torch.device("cpu"))
    dualpath.rotary(**given, out=given["x"][:])
    ((_, arguments),) = launched
    assert arguments.count(given["x"].data_ptr()) == 2
    assert given["x"]._version == 1


def test_debug_mode_checks_an_in_place_call_once(kernel_path):
    x, given = normal(2, 2, 32), tables(9, 32) | {"positions": ints([5, -1])}
    expected = dualpath.rotary(x, **given)
    with dualpath.cross_check():
        assert_same(dualpath.rotary(x, **given, out=x), expected)


@pytest.mark.parametrize("interleaved", [False, True])
def test_gradients(path, interleaved):
    x, positions = normal(4, 2, 40).requires_grad_(), ints([5, -1, 8, 0])
    rotation, dout = tables(9, 32) | {"interleaved": interleaved}, normal(4, 2, 40)
    source = x.clone()
    out = dualpath.rotary(source, positions=positions, **rotation)
    source.zero_()  # The backward pass keeps no copy of it.
    (dx,) = torch.autograd.grad(out, x, dout.requires_grad_(), create_graph=True)
    wide = x.detach().double().requires_grad_()
    (truth,) = torch.autograd.grad(rotated(wide, positions, **rotation), wide, dout.double())
    assert_rounded(dx, truth)
    assert_same(torch.autograd.grad(dx, dout, x)[0], out)


def test_opcheck_and_compile(kernel_path):
    x, given = normal(4, 2, 32), tables(9, 32) | {"positions": ints([5, 1, 8, 0])}
    opcheck("rotary", kernel_path, x.clone().requires_grad_(), **given)
    opcheck("rotary", kernel_path, x, **given, out=torch.empty_like(x))
    expected = dualpath.rotary(x, **given) * 2
    torch._dynamo.reset()
    compiled = torch.compile(
        lambda x: dualpath.rotary(x, **given, out=x) * 2,
        fullgraph=True,
        dynamic=True,
        backend="inductor" if HAS_GPU else "aot_eager",
    )
    assert_same(compiled(x), expected)
    assert_same(x * 2, expected)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda x: x.double(), "x has dtype torch.float64"),
        ("x", lambda x: x[0], r"x has shape \(2, 32\)"),
        ("cos", lambda x: x.repeat(1, 2), r"cos has shape \(9, 32\); .*1 to 16"),
        ("cos", lambda x: x.requires_grad_(), "cos requires grad"),
        ("sin", lambda x: x.half(), "sin has dtype torch.float16; .*like cos"),
        ("sin", lambda x: x[1:], r"sin has shape \(8, 16\)"),
        ("positions", lambda x: x.float(), "positions has dtype torch.float32"),
        ("positions", lambda x: x[1:], r"it must broadcast to \(4,\)"),
        ("positions", lambda x: x + 1, r"positions\[2\] is 9; cos has 9 rows"),
        ("positions", lambda x: x - 2, r"positions\[3\] is -2"),
        ("out", lambda x: x[:1].expand(4, 2, 32), "its elements must not share memory"),
        ("out", lambda x: x.requires_grad_(), "out requires grad"),
    ],
)
def test_bad_input_is_named(name, change, message):
    given = {"x": normal(4, 2, 32), "positions": ints([5, 1, 8, 0]), **tables(9, 32)}
    given["out"] = torch.empty(4, 2, 32, dtype=BF16, device=DEVICE)
    with dualpath.cross_check(), pytest.raises((TypeError, ValueError), match=message):
        dualpath.rotary(**given | {name: change(given[name])})


@pytest.mark.gpu
@pytest.mark.huge
def test_offsets_beyond_32_bits(kernel_path, gigabytes):
    x, rotation = normal(1, 64, 128).expand(1 << 18 | 9, 64, 128), tables(9, 128)
    positions = torch.arange(len(x), device=DEVICE) % 9
    out = dualpath.rotary(x, positions=positions, **rotation)
    assert_rounded(out[-9:], rotated(x[-9:], positions[-9:], **rotation))
