"""A format is its fields. MXFP4 shares MXFP8's block size, and is still not taken for it."""

import pytest
import torch

from dualpath import MXFP8, NVFP4, BlockFP8, formats
from dualpath.ops.quantize import lower
from dualpath.runtime import architectures, registry
from dualpath.specs.buffers import buffers
from dualpath.specs.quantize import DequantizeCall, FusedCall
from tests.support import DEVICE, assert_same

MXFP4 = formats.encoding_of(formats.MXFP4(columnwise=True))


def run(op, path, call, allocate):
    arch, outputs = architectures.of(DEVICE), allocate(call)
    next(k for k in registry.find(op).kernels if k.path == path).run(arch, call, outputs)
    return outputs


def test_a_new_row_gets_its_own_buffers():
    shapes = [x.shape for columnwise in (False, True) for x in buffers(MXFP4, 200, 96, columnwise)]
    assert shapes == [(200, 48), (256, 4), (96, 100), (128, 8)]


def test_the_reference_quantizes_a_new_row_as_torchao_does():
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    x = torch.randn(64, 96).bfloat16()
    ours = run("quantize", "reference", FusedCall(x.to(DEVICE), encoding=MXFP4), lower.allocate)
    for (_, data, scales), lines in zip(ours.directions, (x, x.T.contiguous()), strict=True):
        their_scales, their_data = to_mx(
            lines, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.RCEIL
        )
        height, width = their_scales.shape
        assert_same(scales[:height, :width].cpu(), their_scales.view(torch.uint8))
        assert_same(data.cpu(), their_data.view(torch.uint8))


@pytest.mark.parametrize(
    "encoding", [MXFP4, MXFP4._replace(scale_order="swizzled")], ids=["rows", "swizzled"]
)
@pytest.mark.parametrize("sizes", [None, [130, 0, 50]], ids=str)
def test_the_kernels_dequantize_a_new_row(kernel_path, encoding, sizes):
    x = torch.randn(200, 96, device=DEVICE).bfloat16()
    sizes = sizes and torch.tensor(sizes, device=DEVICE)
    stored = run(
        "quantize", "reference", FusedCall(x, encoding=encoding, group_sizes=sizes), lower.allocate
    )
    for columnwise, data, scales in stored.directions:
        call = DequantizeCall(data, scales, encoding, columnwise, x.dtype, *x.shape, None, sizes)
        ours, expected = (
            run("dequantize", path, call, lower.allocate_dequantized).values
            for path in (kernel_path, "reference")
        )
        assert_same(ours, expected)
        assert (ours[:180] - x[:180]).norm() < 0.15 * x[:180].norm()


@pytest.mark.parametrize(
    "fmt",
    [
        MXFP8(torch.float8_e5m2, False, True, True),
        BlockFP8((128, 128)),
        BlockFP8(),
        formats.MXFP4(swizzle=True),
        NVFP4(True, True, hadamard=True),
    ],
    ids=str,
)
def test_a_format_survives_its_text(fmt):
    assert formats.from_text(formats.to_text(fmt)) == fmt


def test_the_text_that_saved_programs_hold_stays_readable():
    text = "BlockFP8 block=128x128 rowwise=True columnwise=False dtype=e5m2"
    assert formats.from_text(text) == BlockFP8((128, 128), dtype=torch.float8_e5m2)
