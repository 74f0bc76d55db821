"""MXFP8 attention, beyond what test_flavours.py asks of every flavour."""

import pytest
import torch

import dualpath
from tests.support import DEVICE, Batch, assert_same, ints, plant
from tests.support.serving import E4M3, E5M2, MXFP8, Flavour, in_mxfp8, scale_places, verify_mxfp8

LENGTHS = [20, 1], [140, 40]
HEADS = (4, 1)


@pytest.mark.parametrize("name", "qkv")
def test_a_live_ff_is_nan_in_its_own_sequence(path, name):
    case = MXFP8.case(*LENGTHS, HEADS)
    clean = case.run()[0]
    spans = case.values.q_spans if name == "q" else case.values.k_spans
    _, tile, byte = list(scale_places(name, spans, 128))[1]
    case.given[f"{name}_descale"][0, tile[-1, 70], byte[-1, 70]] = 255
    expected = torch.zeros_like(clean, dtype=torch.bool)
    row = expected[case.values.q_spans[1][0]]
    {"q": row[0], "k": row, "v": row[:, 70]}[name].fill_(True)
    assert_same(case.run()[0].nan_to_num(7), clean.masked_fill(expected, 7))


def test_scales_beyond_the_range_of_fp16(path):
    case = MXFP8.case(*LENGTHS, HEADS)
    out, lse = case.run()
    for name, shift in (("q", 50), ("k", -50), ("v", 90)):
        scales = case.given[f"{name}_descale"]
        scales.copy_(torch.where(scales == 255, 255, scales.int() + shift))
    assert_same(case.run(), (out * 2.0**90, lse))


def test_scales_may_be_e8m0_views_with_spare_tiles(path):
    case = MXFP8.case(*LENGTHS, HEADS)
    expected = case.run()
    for name in ("q_descale", "k_descale", "v_descale"):
        wider = torch.nn.functional.pad(case.given[name].transpose(0, 1), (4, 8, 0, 1, 0, 3))
        case.given[name] = wider[:, :-1, 4:-8].transpose(0, 1).view(torch.float8_e8m0fnu)
    assert_same(case.run(), expected)


@pytest.mark.parametrize("dims", [(20, 20), (72, 300), (160, 40)], ids=str)
@pytest.mark.parametrize("path", ["triton", "reference"], indirect=True)
def test_any_head_size_and_any_stride_of_scales(path, dims):
    case = Flavour(E5M2, dims, microscaled=True).case([9], [140], (1, 1))
    for name in ("q_descale", "k_descale", "v_descale"):
        case.given[name] = case.given[name].repeat_interleave(2, 2)[..., 1::2]
    case.check(path)


@pytest.mark.parametrize("size", [96, pytest.param(80, marks=pytest.mark.gpu)])
def test_a_head_size_that_leaves_a_block_of_padding(path, size):
    Flavour(E4M3, (size, size), microscaled=True).case([9], [40], HEADS).check(path)


def test_dense_counts_tiles_from_the_rows_in_use(path):
    spans = [(0, 5), (130, 129)]
    fp8, scales, values = in_mxfp8(Batch.at(spans, spans, (1, 1), (64, 64), rows=(260, 260)))
    dense = [x.unflatten(0, (2, 130)) for x in fp8.qkv]
    out, lse = dualpath.attention(*dense, seqlens_q=ints([5, 129]), **scales, return_lse=True)
    verify_mxfp8(path, values, (out.flatten(0, 1), lse.transpose(0, 1).flatten(1)))


def test_tiles_are_counted_from_clamped_lengths(path):
    case = MXFP8.case([3, 4], [130, 100], HEADS, room=(4, 130))
    expected = case.run()
    case.given["seqlens_k"][0] = 10**6
    assert_same(case.run(), expected)


def test_from_16_bits_to_an_fp8_output_and_back(path):
    batch, operands = Batch.of(*LENGTHS, heads=HEADS, dims=(128, 128), rows=(30, 200)), {}
    for name, x in zip("qkv", batch.qkv, strict=True):
        lengths = batch.prefixes["cu_seqlens_q" if name == "q" else "cu_seqlens_k"]
        operands[name], operands[f"{name}_descale"] = dualpath.quantize_sequences(
            x, name, cu_seqlens=lengths
        )
    scale = torch.tensor(100.0, device=DEVICE)
    out, amax = dualpath.varlen_attention(
        **operands, **batch.prefixes, out_dtype=E4M3, out_scale=scale, return_amax=True
    )
    exact = batch.oracle()[0]
    # Q, K, V and the output are each rounded to E4M3: a relative deviation under 2^-4 / sqrt(3).
    assert (out.double() / 100 - exact).norm() <= 2 * 2**-4 / 3**0.5 * exact.norm()
    torch.testing.assert_close(amax, out.float().abs().max() / 100, rtol=2**-4, atol=0)


def test_cross_check_covers_it(monkeypatch):
    case = MXFP8.case([9], [40], HEADS)
    with dualpath.force("triton"), dualpath.cross_check():
        case.run()
        plant(monkeypatch, "triton", lambda outputs: outputs.out.mul_(0.95))
        with pytest.raises(dualpath.CrossCheckError, match="\nout: "):
            case.run()


def test_it_traces_whole_with_its_quantizer():
    def attend(qkv, lengths):
        given = {}
        for name, x in zip("qkv", qkv, strict=True):
            given[name], scales = dualpath.quantize_sequences(x, name, seqlens=lengths)
            given[f"{name}_descale"] = scales.view(torch.float8_e8m0fnu)
        return dualpath.varlen_attention(**given, seqlens_q=lengths)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in ([140, 9], [300, 5, 77]):
        qkv = Batch.of(lengths, heads=HEADS, dims=(128, 128)).qkv
        assert_same(compiled(qkv, ints(lengths)), attend(qkv, ints(lengths)))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k_descale": lambda x: None}, ValueError, "k_descale is missing"),
        ({"v_descale": lambda x: x.new_ones(1).float()}, TypeError, "or all three MXFP8 scales"),
        ({"q_descale": lambda x: x.char()}, TypeError, "q_descale has dtype torch.int8"),
        ({"k_descale": lambda x: x[:, 1:]}, ValueError, r"k_descale has.*\(1, at least 3, 512\)"),
        ({"q_descale": lambda x: x[:1]}, ValueError, r"q_descale has.*\(4, at least 2, 512\)"),
        ({"v_descale": lambda x: x[0]}, ValueError, r"v_descale has shape \(3, 512\)"),
        ({"v_descale": lambda x: x[..., :256]}, ValueError, "512 per 128 features"),
        ({"k": lambda x: x.view(E5M2)}, TypeError, "k has dtype torch.float8_e5m2"),
        ({"v": lambda x: x.requires_grad_()}, ValueError, "v requires grad.*no gradients"),
        (
            dict.fromkeys("kv", lambda x: x[None, :128])
            | {"page_table": lambda _: ints([[0]] * 2)},
            ValueError,
            "page_table was given with MXFP8",
        ),
    ],
)
def test_bad_input_is_named(changes, error, message):
    case = MXFP8.case(*LENGTHS, HEADS)
    case.given |= {name: change(case.given.get(name)) for name, change in changes.items()}
    with pytest.raises(error, match=message):
        case.run()
