"""A warp's own matrix products, and the fragments that wgmma shares with them."""

import numpy as np

from tests.emulator import floats
from tests.emulator.decoding import instruction
from tests.emulator.lanes import F32, U32


def a_matrix(words, name):
    """The 16 rows that four registers hold. Lane 4g + t has word t of rows g and g + 8."""
    return floats.unpack(
        np.array(words).reshape(2, 2, 8, 4).transpose(1, 2, 0, 3).reshape(16, 8), name
    )


def accumulator_rows(product):
    """A register's 32 lanes in each row, from a product of 16 rows."""
    return product.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, 32)


@instruction(
    r"mma.sync.aligned.m16n8k16.row.col.f32.(?P<a>b?f16).(?P<b>(?P=a)).f32", converges="warp"
)
@instruction(
    r"mma.sync.aligned.m16n8k32.row.col(?:.kind::f8f6f4)?.f32.(?P<a>e4m3|e5m2).(?P<b>e4m3|e5m2).f32",
    converges="warp",
)
def mma(operands, a, b):
    operands.expect(4)
    writes, addends = operands.writers(operands[0]), operands.readers(operands[3], F32)
    left, right = operands.readers(operands[1], U32), operands.readers(operands[2], U32)

    def run(warp, mask):
        rows = a_matrix([read(warp) for read in left], a)
        words = np.array([read(warp) for read in right]).reshape(2, 8, 4)
        columns = floats.unpack(words.transpose(1, 0, 2).reshape(8, 8), b)
        sums = accumulator_rows(rows @ columns.T) + [read(warp) for read in addends]
        for write, values in zip(writes, sums, strict=True):
            write(warp, mask, values)

    return run
