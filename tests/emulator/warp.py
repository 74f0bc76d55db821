"""A warp, which runs its lanes together until they diverge."""

import collections
from typing import Any, NamedTuple

import numpy as np

from tests.emulator.faults import Fault, Illegal, Unsupported
from tests.emulator.lanes import ALL, LANES, from_bits, narrowed, union
from tests.emulator.memory import RANK_SHIFT
from tests.emulator.ordering import WarpOrder

_LANE_BITS = 1 << LANES
_LANE_REGISTERS = {
    "%laneid": LANES,
    "%lanemask_eq": _LANE_BITS,
    "%lanemask_lt": _LANE_BITS - 1,
    "%lanemask_le": 2 * _LANE_BITS - 1,
    "%lanemask_ge": -_LANE_BITS,
    "%lanemask_gt": -2 * _LANE_BITS,
}


class Wait(NamedTuple):
    is_over: Any  # It does whatever follows the wait too, once it returns true.
    reason: Any  # It returns words, for the report of a deadlock.
    polling: bool = False  # The lanes are free to go on, but would seem to loop for nothing.


class Strand:
    """Lanes that are at the same instruction."""

    __slots__ = ("at", "mask", "pc", "polls", "wait")

    def __init__(self, pc, mask):
        self.pc, self.mask, self.wait = pc, mask, None
        self.at = pc  # The last instruction that could wait.
        self.polls = set()  # What it has looked at in vain, since it last got anywhere.


class Warp:
    def __init__(self, block, index, threads):
        grid = block.grid
        self.block, self.grid, self.index = block, grid, index
        self.live = ALL if threads >= 32 else threads > LANES
        self.strand = Strand(0, self.live)
        self.strands = [self.strand]
        self.registers = grid.kernel.slots.initial.copy()
        for slot, (name, dtype) in grid.kernel.slots.special.items():
            self.registers[slot] = np.full(32, self._special(name)).astype(dtype)
        self.register_limit = grid.kernel.registers
        self.order = WarpOrder(
            grid.time,
            grid.initial_clock.copy(),
            block.first_agent + 32 * index,
            index + 13 * block.slot,
            grid.strict,
        )
        self._states = {}
        self.cluster_phases = collections.Counter()

    def __str__(self):
        return f"{self.block}, warp {self.index}"

    def state(self, kind):
        """The warp's one `kind(warp)`, in which a family of instructions keeps its own things."""
        found = self._states.get(kind)
        if found is None:
            found = self._states[kind] = kind(self)
        return found

    def _special(self, name):
        kernel, block = self.grid.kernel, self.block
        if name in kernel.addresses:
            is_shared = kernel.slots.symbols[name] == "shared"
            return kernel.addresses[name] + (block.rank << RANK_SHIFT) * is_shared
        if name.startswith("%tid."):
            shape = self.grid.launch.block
            axis = "xyz".index(name[-1])
            return (32 * self.index + LANES) // int(np.prod(shape[:axis])) % shape[axis]
        values = _LANE_REGISTERS if name in _LANE_REGISTERS else block.special
        if name not in values:
            raise Unsupported(f"the special register {name}")
        return values[name]

    def wait(self, is_over, reason):
        if not is_over():
            self.strand.wait = Wait(is_over, reason)

    def poll(self, key, has_changed, reason):
        """Notes a look that found nothing. Kernels peek, so only a repeated one sleeps."""
        strand = self.strand
        if key in strand.polls:
            strand.wait = Wait(has_changed, reason, polling=True)
        strand.polls.add(key)

    def branch(self, mask, target):
        strand = self.strand
        if mask is strand.mask:
            strand.pc = target
        else:
            self.strands.append(Strand(target, mask))
            strand.mask = strand.mask & ~mask

    def exit(self, mask):
        self.live = self.live & ~mask
        if mask is self.strand.mask:
            self.strands.remove(self.strand)
        else:
            self.strand.mask = self.strand.mask & ~mask
        if not self.strands:
            for state in self._states.values():
                if hasattr(state, "check_exit"):
                    state.check_exit()
            self.block.retire(self)

    def run(self, budget):
        """Runs about `budget` instructions, or until it must wait. Returns how many it ran."""
        segments, visits, strands = self.grid.kernel.segments, self.grid.visits, self.strands
        ran = 0
        while ran < budget and strands:
            strand = strands[0] if len(strands) == 1 else self._choose()
            if strand is None:
                break
            if strand.wait:
                if not strand.wait.is_over():
                    break
                strand.wait = None
            self.strand, pc, mask = strand, strand.pc, strand.mask
            segment = segments[pc]
            try:
                if type(segment) is list:
                    for run in segment:
                        run(self, mask)
                    strand.pc += len(segment)
                    ran += len(segment)
                    visits[pc] += 1
                else:
                    ran += 1
                    visits[pc] += self._control(strand, segment)
            except Exception as error:
                pc += segment.index(run) if type(segment) is list else 0
                place = f"{self.grid}, {self}, {self.grid.kernel.statements[pc]}"
                if not isinstance(error, Fault):
                    raise RuntimeError(f"the emulator failed in {place}") from error
                error.place = error.place or place
                raise
        return ran

    def _control(self, strand, step):
        """Returns whether any lane executed the instruction."""
        strand.at, mask = strand.pc, strand.mask
        if step.guard:
            mask = narrowed(mask, step.guard(self))
            if mask is None:
                strand.pc += 1
                return False
        if mask is not ALL and (step.aligned or step.members):
            members = from_bits(step.members(self).item(mask.argmax())) if step.members else ALL
            missing = members & self.live & ~mask
            if (missing & strand.mask).any():
                raise Illegal("a predicate keeps some lanes from an instruction that needs them")
            if missing.any():
                self._wait_for_lanes(strand)
                return False
        strand.pc += 1
        step.run(self, mask)
        return True

    def _wait_for_lanes(self, strand):
        live = self.live

        def others_came():
            others = (x for x in self.strands if x is not strand and not x.wait)
            return self.live is not live or any(x.pc == strand.pc for x in others)

        strand.wait = Wait(others_came, lambda: "the other lanes of its warp")

    def _choose(self):
        """Takes the strand that is furthest behind, which is how lanes come together again."""
        chosen = None
        for strand in self.strands:
            if strand.wait and strand.wait.is_over():
                strand.wait = None
        for strand in self.strands.copy():
            if strand.wait:
                continue
            if chosen is None or strand.pc < chosen.pc:
                chosen = strand
            elif strand.pc == chosen.pc:
                chosen.mask = union(chosen.mask, strand.mask)
                self.strands.remove(strand)
        return chosen
