"""A decoded kernel: its instructions in segments, and the places of its variables."""

import copy
from typing import Any, NamedTuple

from tests.emulator import instructions  # noqa: F401  Importing them registers them.
from tests.emulator.decoding import Operands, Slots, definition_of, nothing
from tests.emulator.faults import Fault
from tests.emulator.lanes import ALL, BOOL, U32, narrowed
from tests.emulator.memory import FIRST_SHARED_BYTE

_ASYNC_PROXY = ("cp.async.bulk", "cp.reduce", "wgmma", "tcgen05", "mbarrier")


class Step(NamedTuple):
    run: Any
    guard: Any
    control: bool
    aligned: bool
    members: Any  # It reads the mask of the lanes that must arrive together, if there is one.


class Kernel:
    """`segments[pc]` is a `Step` that may branch or wait, or a list of closures that can't."""

    def __init__(self, function, registers):
        self.function, self.registers = function, registers
        self.name, self.statements = function.name, function.statements
        self.uses_async_proxy = any(x.opcode.startswith(_ASYNC_PROXY) for x in self.statements)
        self.addresses, self.sizes = _lay_out(function.variables)
        self.slots = Slots({x.name: x.space for x in function.variables})
        self._steps = [self._decode(statement) for statement in self.statements]
        self.segments = self._segments()

    def without(self, index):
        """This kernel with one instruction deleted. A deleted wait reports success at once."""
        statement, mutant = self.statements[index], copy.copy(self)
        run = nothing
        if "_wait" in statement.opcode and statement.opcode.startswith("mbarrier"):
            write = Operands(statement, self.slots).writer(statement.operands[0])

            def run(warp, mask):
                write(warp, mask, ALL)

        mutant._steps = self._steps.copy()
        mutant._steps[index] = Step(run, self._steps[index].guard, True, False, None)
        mutant.segments = mutant._segments()
        return mutant

    def _decode(self, statement):
        operands = Operands(statement, self.slots)
        try:
            definition, modifiers = definition_of(statement.opcode)
            run = definition.decode(operands, **modifiers)
        except Fault as fault:
            fault.place = f"{self.name[:60]}, {statement}"
            raise
        guard = statement.guard and operands.reader(statement.guard, BOOL)
        members = operands.reader(operands[-1], U32) if definition.converges == "members" else None
        return Step(run, guard, definition.control, definition.converges == "warp", members)

    def _segments(self):
        scopes = {x.scope for x in self.statements}
        targets = {index for scope in scopes for index in scope.labels.values()}
        segments, body = [None] * len(self._steps), None
        for index, step in enumerate(self._steps):
            if step.control:
                segments[index], body = step, None
                continue
            if body is None or index in targets:
                segments[index] = body = []
            body.append(_guarded(step) if step.guard else step.run)
        return segments


def _guarded(step):
    run, guard = step.run, step.guard

    def guarded(warp, mask):
        mask = narrowed(mask, guard(warp))
        if mask is not None:
            run(warp, mask)

    return guarded


def _lay_out(variables):
    """Returns each variable's address, and where each space's static variables end."""
    addresses, ends = {}, {"param": 0, "local": 0, "shared": FIRST_SHARED_BYTE}
    for variable in sorted(variables, key=lambda x: x.size == 0):
        start = -(-ends[variable.space] // variable.alignment) * variable.alignment
        addresses[variable.name], ends[variable.space] = start, start + variable.size
    return addresses, ends
