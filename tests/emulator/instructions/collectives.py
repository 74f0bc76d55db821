"""Instructions in which a warp's lanes exchange values. They order no accesses to memory."""

import functools

import numpy as np

from tests.emulator.decoding import instruction
from tests.emulator.faults import Illegal
from tests.emulator.instructions.integers import LOGIC
from tests.emulator.lanes import ALL, BOOL, DTYPES, LANES, ONLY, U32, to_bits


def _destinations(operands):
    return [operands.writer(x.strip()) for x in operands[0].split("|")]


@functools.lru_cache(1024)
def _sources(mode, lanes, limits):
    lane, limits = np.frombuffer(lanes, U32) & 31, np.frombuffer(limits, U32)
    segment = limits >> 8 & 31
    bound = LANES & segment | limits & 31 & ~segment
    source = {
        "idx": LANES & segment | lane & ~segment,
        "bfly": LANES ^ lane,
        "up": LANES - lane,
        "down": LANES + lane,
    }[mode]
    valid = source >= bound if mode == "up" else source <= bound
    return np.where(valid, source, LANES), valid


@instruction(r"shfl.sync.(?P<mode>idx|bfly|up|down).b32", converges="members")
def shfl(operands, mode):
    writes = _destinations(operands)
    value, lane, limits = (operands.reader(x, U32) for x in operands[1:4])

    def run(warp, mask):
        sources, valid = _sources(mode, lane(warp).tobytes(), limits(warp).tobytes())
        if mask is not ALL and not mask[sources[mask]].all():
            raise Illegal("a lane reads from one that does not take part")
        for write, result in zip(writes, (value(warp).take(sources), valid), strict=False):
            write(warp, mask, result)

    return run


@instruction(r"elect.sync", converges="members")
def elect(operands):
    write_lane, write_elected = _destinations(operands)

    def run(warp, mask):
        leader = mask.argmax()
        write_lane(warp, mask, np.full(32, leader, U32))
        write_elected(warp, mask, ONLY[leader])

    return run


@instruction(r"vote.sync.(?P<mode>all.pred|any.pred|ballot.b32)", converges="members")
def vote(operands, mode):
    write, read = operands.writer(operands[0]), operands.reader(operands[1], BOOL)

    def run(warp, mask):
        votes = to_bits(read(warp) & mask)
        if mode == "ballot.b32":
            write(warp, mask, np.full(32, votes, U32))
        else:
            write(
                warp,
                mask,
                np.full(32, votes == to_bits(mask) if mode == "all.pred" else votes != 0),
            )

    return run


@instruction(r"redux.sync.(?P<name>add|min|max|and|or|xor).(?P<kind>[bus]32)", converges="members")
def redux(operands, name, kind):
    dtype = DTYPES[kind]
    combine = (LOGIC | {"add": np.add, "min": np.minimum, "max": np.maximum})[name]
    write, read = operands.writer(operands[0]), operands.reader(operands[1], dtype)
    return lambda warp, mask: write(
        warp, mask, np.full(32, combine.reduce(read(warp)[mask], dtype=dtype))
    )


@instruction(r"match.any.sync.(?P<kind>b32|b64)", converges="members")
def match_any(operands, kind):
    write, read = operands.writer(operands[0]), operands.reader(operands[1], DTYPES[kind])

    def run(warp, mask):
        values = read(warp)
        alike = (values[:, None] == values) & mask
        write(warp, mask, (alike << LANES).sum(1).astype(U32))

    return run


@instruction(r"movmatrix.sync.aligned.m8n8.trans.b16", converges="warp")
def movmatrix(operands):
    def transposed(words):
        return np.ascontiguousarray(words).view("u2").reshape(8, 8).T.ravel().view(U32)

    return operands.lanewise(transposed, U32)
