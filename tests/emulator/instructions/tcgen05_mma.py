"""The tensor core's products, and its copies from shared to tensor memory."""

import functools
from typing import NamedTuple

import numpy as np

from tests.emulator import floats
from tests.emulator.decoding import instruction
from tests.emulator.faults import Illegal, Unsupported
from tests.emulator.floats import FORMATS
from tests.emulator.instructions import matrix_descriptors as descriptors
from tests.emulator.instructions.tcgen05 import GROUP, TensorOrder, blocks_of
from tests.emulator.lanes import BOOL, F32, U8, U32, U64, active, parts
from tests.emulator.ordering import SHARED_PROXY

_FP8 = {0: "e4m3", 1: "e5m2"}
_TYPES = {"f16": {0: "f16", 1: "bf16"}, "f8f6f4": _FP8, "mxf8f6f4": _FP8, "mxf4nvf4": {1: "e2m1"}}
# The bits of an instruction descriptor that give the types, the majors, N and M.
_COMMON_BITS = 0x3F << 7 | 3 << 15 | 0x3F << 17 | 0x1F << 24
_FP32_ACCUMULATORS, _SCALE_BITS = 1 << 4, 3 << 4 | 1 << 23 | 3 << 29
_NO_REUSE = r"(?:.collector::a::discard)?"  # This is the default.
_A_COLUMNS = 8  # An instruction takes 32 bytes along K.
_SCALE_ADDRESS = (1 << 30) - 1  # Compilers leave the number of the scale's byte above it.


class _Shape(NamedTuple):
    """What an instruction descriptor says. Each pair has A's value, and then B's."""

    columns: int
    types: tuple
    k_major: tuple
    scale_type: str
    scale_bytes: tuple


@functools.cache
def _shape(word, kind, blocks):
    scaled = kind.startswith("mx")
    rest = word & ~_COMMON_BITS & ~(_SCALE_BITS * scaled)
    types = tuple(_TYPES[kind].get(word >> shift & 7) for shift in (7, 10))
    rows, columns = (word >> 24 & 31) * 16, (word >> 17 & 63) * 8
    if rest != (0 if scaled else _FP32_ACCUMULATORS) or None in types or rows != 128 * blocks:
        raise Unsupported(f"the instruction descriptor {word:#x} of kind::{kind}")
    if not 0 < columns <= 256 or columns % 16:
        raise Illegal(f"a product of {rows} rows can't have {columns} columns")
    k_major = not word >> 15 & 1, not word >> 16 & 1
    scale_type = "ue8m0" if word >> 23 & 1 else "e4m3"
    return _Shape(columns, types, k_major, scale_type, (word >> 29 & 3, word >> 4 & 3))


def _scales(block, address, rows, first_byte, count, name):
    """Row r's scales are in lane r % 32 of column r // 32, in every quarter of the lanes."""
    words = block.tensor.view(address, 128, -(-rows // 32))
    quarters = parts(words, U8).reshape(-1, 4, 32, 4).transpose(1, 0, 2, 3).reshape(4, -1, 4)
    codes = quarters[:, :rows, first_byte : first_byte + count]
    if (codes != codes[0]).any():
        raise Unsupported("scales that differ between the four quarters of tensor memory's lanes")
    return FORMATS[name].decode(codes[0])


@instruction(rf"tcgen05.mma.{GROUP}.kind::(?P<kind>f16|f8f6f4){_NO_REUSE}", control=True)
@instruction(
    rf"tcgen05.mma.{GROUP}.kind::(?P<kind>mxf8f6f4).block_scale(?:.block32|.scale_vec::1X)?"
    + _NO_REUSE,
    control=True,
)
@instruction(
    rf"tcgen05.mma.{GROUP}.kind::(?P<kind>mxf4nvf4).block_scale(?:.block16|.scale_vec::4X)"
    + _NO_REUSE,
    control=True,
)
def mma(operands, group, kind):
    scaled, a_in_tensor = kind.startswith("mx"), operands[1][0] == "["
    disabled = operands.readers(operands.pop(4), U32) if operands[4][0] == "{" else []
    operands.expect(7 if scaled else 5)
    scales = [operands.address(x) for x in operands[4:-1]]
    reads = [
        operands.address(operands[0]),
        operands.address(operands[1]) if a_in_tensor else operands.reader(operands[1], U64),
        operands.reader(operands[2], U64),
        operands.reader(operands[3], U32),
        operands.reader(operands[-1], BOOL),
        *scales,
    ]
    size, name = 2 if kind == "f16" else 1, f"tcgen05.mma cta_group::{group} kind::{kind}"

    def start(warp, lane, d, a, b, word, accumulates, *scale_addresses):
        grid, order, blocks = warp.grid, warp.state(TensorOrder), blocks_of(warp, group)
        shape = _shape(word, kind, len(blocks))
        if a_in_tensor and not shape.k_major[0]:
            raise Illegal("an A in tensor memory must be K-major")
        left = a_in_tensor or descriptors.locate(
            a, descriptors.TCGEN05, 128, shape.k_major[0], size
        )
        share = shape.columns // len(blocks)
        right = descriptors.locate(b, descriptors.TCGEN05, share, shape.k_major[1], size)
        scale_places = [
            (address & _SCALE_ADDRESS, rows, byte)
            for address, rows, byte in zip(
                scale_addresses, (128, shape.columns), shape.scale_bytes, strict=False
            )
        ]
        facts = [
            f"N={shape.columns}",
            " by ".join(shape.types),
            "A in tensor memory" if a_in_tensor else f"A {left.form}",
            f"B {right.form}",
            *[f"{shape.scale_type} scales from bytes {shape.scale_bytes}"] * scaled,
        ]
        grid.forms.update(f"{name} {fact}" for fact in facts)

        operation, in_tensor = order.start("mma", operands.line, lane)
        in_shared = operation.access(SHARED_PROXY)
        for block in blocks:
            tensor = block.tensor
            inputs = [(address, -(-rows // 32)) for address, rows, _ in scale_places]
            inputs += [(a, _A_COLUMNS)] * a_in_tensor + [(d, shape.columns)] * accumulates
            for address, columns in inputs:
                tensor.shadow.read(tensor.cells(address, 128, columns), 1, in_tensor, grid.strict)
            tensor.shadow.write(tensor.cells(d, 128, shape.columns), 1, in_tensor)
            for matrix in [right] if a_in_tensor else [left, right]:
                matrix.check(block.shared, in_shared, grid.strict)

        def finish():
            columns = np.concatenate([right.values(x.shared, shape.types[1]) for x in blocks])
            for block in blocks:
                if a_in_tensor:
                    rows = floats.unpack(block.tensor.view(a, 128, _A_COLUMNS).T, shape.types[0])
                else:
                    rows = left.values(block.shared, shape.types[0])
                factors = [rows, columns]
                for i, place in enumerate(scale_places):
                    count = 4 if kind == "mxf4nvf4" else 1
                    by_block = _scales(block, *place, count, shape.scale_type).astype(float)
                    factors[i] = factors[i] * by_block.repeat(rows.shape[1] // count, 1)
                _multiply(block.tensor.view(d, 128, shape.columns).view(F32), *factors, accumulates)

        grid.schedule.post(order, finish)

    def run(warp, mask):
        for lane in active(mask):
            if any(read(warp)[lane] for read in disabled):
                raise Unsupported("a product that leaves out some lanes")
            start(warp, lane, *[read(warp).item(lane) for read in reads])

    return run


def _multiply(accumulators, rows, columns, accumulates):
    """It goes by quarters, which are too small for BLAS to start threads on."""
    quarters = columns @ rows.reshape(4, 32, -1).transpose(0, 2, 1)
    product = quarters.transpose(1, 0, 2).reshape(accumulators.shape)
    accumulators[...] = accumulators + product if accumulates else product


@instruction(rf"tcgen05.cp.{GROUP}.(?:32x128b.warpx4|warpx4.32x128b)", control=True)
def cp(operands, group):
    """It copies 32 rows of 16 bytes into four columns of every quarter of the lanes."""
    address, descriptor = operands.address(operands[0]), operands.reader(operands[1], U64)

    def start(warp, lane):
        order, blocks, place = (
            warp.state(TensorOrder),
            blocks_of(warp, group),
            address(warp).item(lane),
        )
        source = descriptors.locate(
            descriptor(warp).item(lane), descriptors.TCGEN05, 32, k_bytes=16
        )
        warp.grid.forms.add(f"tcgen05.cp from {source.form}")
        operation, access = order.start("mma", operands.line, lane)
        for block in blocks:
            source.check(block.shared, operation.access(SHARED_PROXY), warp.grid.strict)
            block.tensor.shadow.write(block.tensor.cells(place, 128, 4), 1, access)

        def finish():
            for block in blocks:
                words = source.bytes(block.shared).view(U32)
                block.tensor.view(place, 128, 4)[...] = np.tile(words.T, 4)

        warp.grid.schedule.post(order, finish)

    def run(warp, mask):
        for lane in active(mask):
            start(warp, lane)

    return run
