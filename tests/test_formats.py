"""A format survives the text that torch ops take it as."""

import pytest
import torch

from dualpath import MXFP4, MXFP8, NVFP4, BlockFP8, formats


@pytest.mark.parametrize(
    "fmt",
    [
        MXFP8(torch.float8_e5m2, False, True, True),
        BlockFP8((128, 128)),
        BlockFP8(),
        MXFP4(swizzle=True),
        NVFP4(True, True, hadamard=True),
    ],
    ids=str,
)
def test_a_format_survives_its_text(fmt):
    assert formats.from_text(formats.to_text(fmt)) == fmt


def test_the_text_that_saved_programs_hold_stays_readable():
    text = "BlockFP8 block=128x128 rowwise=True columnwise=False dtype=e5m2"
    assert formats.from_text(text) == BlockFP8((128, 128), dtype=torch.float8_e5m2)
