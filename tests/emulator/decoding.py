"""Turns statements into closures, once for each kernel.

A closure takes a warp and the mask of its active lanes. Registers, constants and special registers
are all slots in one list for each warp.
"""

import ast
import functools
import re
from typing import Any, NamedTuple

import numpy as np

from tests.emulator import ptx
from tests.emulator.faults import Unsupported
from tests.emulator.lanes import ALL, BOOL, DTYPES, S64, U32, UNSIGNED, Undefined

_POISON = 0xFFDEFFDEFFDEFFDE  # It is NaN in every float of 16 bits or more.


class Definition(NamedTuple):
    pattern: re.Pattern
    decode: Any
    control: bool  # It may branch or wait, or it counts only when a lane really executes it.
    converges: str | None  # "warp" waits for all lanes, "members" for the last operand's.


_definitions = []


def instruction(pattern, control=False, converges=None):
    """Registers the decoder of the opcodes that match in full. Named groups become its keywords."""

    def register(decode):
        compiled = re.compile(pattern.replace(".", r"\."))
        _definitions.append(Definition(compiled, decode, control or bool(converges), converges))
        return decode

    return register


@functools.cache
def definition_of(opcode):
    for definition in _definitions:
        if found := definition.pattern.fullmatch(opcode):
            return definition, found.groupdict()
    raise Unsupported(f"the instruction {opcode}")


def nothing(warp, mask):
    pass


class Slots:
    """The layout of a kernel's registers."""

    def __init__(self, symbols):
        self.symbols = symbols
        self.initial = []
        self.special = {}  # Slots and dtypes by name, for each warp to fill in.
        self._known = {}

    def find(self, text, scope, dtype):
        """Returns the slot of an operand, and the dtype of what it holds."""
        if declared := scope.register(text):
            owner, kind = declared
            held = DTYPES[kind] if kind == "pred" else UNSIGNED[DTYPES[kind].itemsize]
            return self._slot((owner, text), _POISON, held), held
        if text == "_":
            return self._slot(text, _POISON, dtype), dtype
        if text[0] == "%" or text in self.symbols:
            slot = self._slot((text, dtype), 0, dtype)
            self.special[slot] = text, dtype
            return slot, dtype
        return self._slot((text, dtype), _literal(text, dtype), dtype), dtype

    def _slot(self, key, bits, dtype):
        if key not in self._known:
            self._known[key] = len(self.initial)
            self.initial.append(_filled(bits, dtype))
        return self._known[key]


@functools.cache
def _filled(bits, dtype):
    if dtype is BOOL:
        return np.full(32, bits != 0)
    return np.full(32, bits % (1 << 8 * dtype.itemsize), UNSIGNED[dtype.itemsize]).view(dtype)


def _literal(text, dtype):
    if text[:2] in ("0f", "0F", "0d", "0D"):
        return int(text[2:], 16)
    if dtype.kind == "f":
        return int(np.array(float(text), dtype).view(UNSIGNED[dtype.itemsize]))
    return integer(text)


def integer(text):
    """The value of a constant expression."""
    try:
        tree = ast.parse(text.strip().rstrip("U"), mode="eval")
    except SyntaxError:
        tree = None
    arithmetic = (ast.Expression, ast.Constant, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop)
    if tree is None or not all(isinstance(node, arithmetic) for node in ast.walk(tree)):
        raise Unsupported(f"the operand {text}")
    return eval(compile(tree, "<ptx>", "eval"))


class Operands(list):
    """A statement's operands as text, with the means to read and write them."""

    def __init__(self, statement, slots):
        super().__init__(statement.operands)
        self.statement, self.line, self._slots = statement, statement.line, slots

    def expect(self, *counts):
        if len(self) not in counts:
            raise Unsupported(f"{self.statement.opcode} with {len(self)} operands")

    def slot(self, text, dtype=U32):
        return self._slots.find(text, self.statement.scope, dtype)

    def register_type(self, text):
        declared = self.statement.scope.register(text)
        return declared and declared[1]

    def vector(self, text):
        if text[0] == "{":
            return ptx.split(text[1:-1])
        return [x for x in (f"{text}.{c}" for c in "xyzw") if self.register_type(x)] or [text]

    def reader(self, text, dtype):
        """A register that is wider than `dtype` gives its low bits."""
        if text[0] == "!":
            read = self.reader(text[1:], dtype)
            return lambda warp: ~read(warp)
        slot, held = self.slot(text, dtype)
        if held.itemsize != dtype.itemsize:
            bits = UNSIGNED[dtype.itemsize]
            return lambda warp: warp.registers[slot].view(held).astype(bits).view(dtype)

        def read(warp):
            values = warp.registers[slot]
            return values if values.dtype is dtype else values.view(dtype)

        return read

    def readers(self, text, dtype):
        return [self.reader(x, dtype) for x in self.vector(text)]

    def writer(self, text):
        """A register that is wider than the values extends them, by their sign if they have one."""
        if text == "_":
            return lambda warp, mask, values: None
        slot, held = self.slot(text)
        size = held.itemsize

        def write(warp, mask, values):
            if values.itemsize != size:
                is_float = values.dtype.kind == "f"
                values = (values.view(UNSIGNED[values.itemsize]) if is_float else values).astype(
                    held
                )
            if mask is not ALL:
                old = warp.registers[slot]
                old = old.values if type(old) is Undefined else old
                values = np.where(mask, values, old.view(values.dtype))
            warp.registers[slot] = values

        return write

    def writers(self, text):
        return [self.writer(x) for x in self.vector(text)]

    def address(self, text):
        """Reads `[base + offset]` as 64-bit integers."""
        base, _, offset = text.strip("[] ").partition("+")
        base, offset = base.strip(), integer(offset) if offset else 0
        slot, held = self.slot(base, S64)
        offsets = _filled(offset, held if held is U32 else S64)
        if held is U32:
            return lambda warp: (warp.registers[slot].view(U32) + offsets).astype(S64)
        return lambda warp: warp.registers[slot].view(S64) + offsets

    def lanewise(self, function, *dtypes):
        """The closure of `first = function(*others)`, where the others have these dtypes."""
        self.expect(1 + len(dtypes))
        sources = list(zip(self[1:], dtypes, strict=True))
        write, reads = self.writer(self[0]), [self.reader(*source) for source in sources]
        if len(reads) == 1:
            (x,) = reads
            return lambda warp, mask: write(warp, mask, function(x(warp)))
        if len(reads) == 2:
            x, y = reads
            return lambda warp, mask: write(warp, mask, function(x(warp), y(warp)))
        if len(reads) == 3:
            x, y, z = reads
            return lambda warp, mask: write(warp, mask, function(x(warp), y(warp), z(warp)))
        return lambda warp, mask: write(warp, mask, function(*[read(warp) for read in reads]))
