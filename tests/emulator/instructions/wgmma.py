"""Hopper's asynchronous warpgroup products. Each warp computes its own 16 rows."""

import operator

import numpy as np

from tests.emulator.decoding import instruction, integer
from tests.emulator.faults import Race
from tests.emulator.instructions import matrix_descriptors as descriptors
from tests.emulator.instructions.mma import a_matrix, accumulator_rows
from tests.emulator.lanes import ALL, BOOL, F32, U32, U64, Pending, uniform
from tests.emulator.ordering import SHARED_PROXY, Operation


class _Accumulators:
    def __init__(self, count):
        self.registers = [Pending(self, row) for row in range(count)]
        self.ready, self.rows, self.line, self.time = False, None, None, None

    def read_early(self):
        raise Race(f"no wgmma.wait_group has covered the result of the wgmma at line {self.line}")


class _Products:
    def __init__(self, warp):
        self.engine = warp.block.engine(("a wgmma of warp", warp.index))
        self.pending, self.groups, self.latest = [], [], 0
        self.fenced = False


@instruction(r"wgmma.fence.sync.aligned", converges="warp")
def fence(operands):
    def run(warp, mask):
        warp.state(_Products).fenced = True

    return run


@instruction(r"wgmma.commit_group.sync.aligned", converges="warp")
def commit_group(operands):
    def run(warp, mask):
        products = warp.state(_Products)
        products.groups.append(products.latest)
        products.fenced = False

    return run


@instruction(r"wgmma.wait_group.sync.aligned", converges="warp")
def wait_group(operands):
    left_pending = integer(operands[0])

    def run(warp, mask):
        products = warp.state(_Products)
        if len(products.groups) > left_pending:
            time = products.groups[-1 - left_pending]
            warp.order.complete(ALL, products.engine, time)
            for result in products.pending:
                result.ready = result.time <= time
            products.pending = [x for x in products.pending if not x.ready]

    return run


_SHAPE = r"wgmma.mma_async.sync.aligned.m64n(?P<columns>\d+)"


@instruction(rf"{_SHAPE}k16.f32.(?P<a>b?f16).(?P<b>(?P=a))", converges="warp")
@instruction(rf"{_SHAPE}k32.f32.(?P<a>e4m3|e5m2).(?P<b>e4m3|e5m2)", converges="warp")
def wgmma(operands, columns, a, b):
    slots = [operands.slot(x)[0] for x in operands.vector(operands[0])]
    in_registers, size, line = operands[1][0] == "{", 2 if "16" in a else 1, operands.line
    left = operands.readers(operands[1], U32 if in_registers else U64)
    right, accumulates = operands.reader(operands[2], U64), operands.reader(operands[3], BOOL)
    sign_a, sign_b, *transposes = map(integer, operands[4:])
    a_k_major, b_k_major = (not x for x in [0, 0, *transposes][-2:])

    def operand(warp, descriptor, rows, k_major, name):
        matrix = descriptors.locate(
            uniform(descriptor(warp)), descriptors.WGMMA, rows, k_major, size
        )
        warp.grid.forms.add(f"wgmma {name} {matrix.form}")
        return matrix

    def run(warp, mask):
        products, shared, registers = warp.state(_Products), warp.block.shared, warp.registers
        held = [registers[slot] for slot in slots]
        result = getattr(held[0], "result", None)
        chained = result in products.pending and all(map(operator.is_, held, result.registers))
        if not products.fenced and (in_registers or not chained):
            raise Race("no wgmma.fence orders the wgmma after the other uses of its registers")
        operation = Operation(warp.order, None, products.engine, line)
        access, strict = operation.access(SHARED_PROXY), warp.grid.strict
        warp.block.visit(operation.stamp)
        if in_registers:
            rows = a_matrix([read(warp) for read in left], a)
        else:
            matrix = operand(warp, left[0], 64, a_k_major, "A").rows_of(warp.index % 4)
            matrix.check(shared, access, strict)
            rows = matrix.values(shared, a)
        matrix = operand(warp, right, int(columns), b_k_major, "B")
        matrix.check(shared, access, strict)
        sums = accumulator_rows(sign_a * sign_b * rows @ matrix.values(shared, b).T)
        if uniform(accumulates(warp)):
            sums = sums + (result.rows if chained else np.array([x.view(F32) for x in held]))
        if not chained:
            result = _Accumulators(len(slots))
            products.pending.append(result)
            for slot, register in zip(slots, result.registers, strict=True):
                registers[slot] = register
        result.rows, result.line = sums, line
        result.time = products.latest = operation.time

    return run
