"""A warp's own matrix products, and the fragments that wgmma shares with them."""

import numpy as np

from tests.emulator import floats
from tests.emulator.decoding import instruction
from tests.emulator.faults import Unsupported
from tests.emulator.lanes import F32, U16, U32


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
    return _product(operands, a, b, lambda warp, rows, columns: (rows, columns))


@instruction(
    r"mma.sync.aligned.kind::mxf8f6f4.block_scale.scale_vec::1X.m16n8k32.row.col"
    r".f32.(?P<a>e4m3|e5m2).(?P<b>e4m3|e5m2).f32.ue8m0",
    converges="warp",
)
@instruction(
    r"mma.sync.aligned.kind::mxf4nvf4.block_scale.scale_vec::4X.m16n8k64.row.col"
    r".f32.(?P<a>e2m1).(?P<b>e2m1).f32.ue4m3",
    converges="warp",
)
def block_scaled_mma(operands, a, b):
    operands.expect(8)
    name, blocks = ("e4m3", 4) if a == "e2m1" else ("ue8m0", 1)
    scales = [read for i in (4, 6) for read in operands.readers(operands[i], U32)]
    selectors = [read for i in (5, 7) for read in operands.readers(operands[i], U16)]

    def scaled(warp, *factors):
        if any(read(warp).any() for read in selectors):
            raise Unsupported("a block-scaled product whose selectors of scales are not all 0")
        for values, words in zip(factors, scale_words(*(x(warp) for x in scales)), strict=True):
            by_block = floats.unpack(words[:, None], name)[:, :blocks].astype(float)
            yield values * by_block.repeat(values.shape[1] // blocks, 1)

    return _product(operands, a, b, scaled)


def scale_words(of_a, of_b):
    """Lane 4g has the scales of A's row g and of B's column g. The next lane has row g + 8's."""
    return np.concatenate([of_a[0::4], of_a[1::4]]), of_b[0::4].copy()


def _product(operands, a, b, scaled):
    writes, addends = operands.writers(operands[0]), operands.readers(operands[3], F32)
    left, right = operands.readers(operands[1], U32), operands.readers(operands[2], U32)

    def run(warp, mask):
        rows = a_matrix([read(warp) for read in left], a)
        words = np.array([read(warp) for read in right]).reshape(2, 8, 4)
        columns = floats.unpack(words.transpose(1, 0, 2).reshape(8, 8), b)
        rows, columns = scaled(warp, rows, columns)
        sums = accumulator_rows(rows @ columns.T) + [read(warp) for read in addends]
        for write, values in zip(writes, sums.astype(F32, copy=False), strict=True):
            write(warp, mask, values)

    return run
