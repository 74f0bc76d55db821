"""Parses PTX text into kernels and their statements."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.emulator.faults import Unsupported

_IGNORED = re.compile(r"//.*|/\*(?s:.*?)\*/|^[ \t]*\.(?:loc|file)\s.*", re.M)
_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"([^"]*)"', re.M)
_LOCATION = re.compile(r"\s*\.loc\s+(\d+)\s+(\d+)")
_TOKEN = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+)\s*:(?!:)|(?P<text>[^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(!?[%\w]+)\s+)?([\w.:]+)\s*(.*)", re.S)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*")
_VARIABLE = re.compile(
    r"(?:\.(?:extern|visible)\s+)?\.(?P<space>param|shared|local)(?P<attributes>(?:\s+\.\w+|\s+\d+)+)"
    r"\s+(?P<name>[\w$]+)(?:\[(?P<count>\d*)\])?"
)


class Variable(NamedTuple):
    space: str
    name: str
    size: int  # It is 0 for dynamic shared memory.
    alignment: int


@dataclass(eq=False)
class Scope:
    """A pair of braces. Inline assembly declares its own registers and labels in one."""

    outer: "Scope | None"
    registers: dict = field(default_factory=dict)  # Types by name. `%r<9>` is kept as `%r<>`.
    labels: dict = field(default_factory=dict)

    def register(self, name):
        """Returns the scope that declares a register and its type, or None."""
        kind = self.registers.get(name) or self.registers.get(name.rstrip("0123456789") + "<>")
        return (self, kind) if kind else self.outer and self.outer.register(name)

    def label(self, name):
        return self.labels[name] if name in self.labels else self.outer.label(name)


class Statement(NamedTuple):
    guard: str | None
    opcode: str
    operands: list
    line: int
    scope: Scope
    used_bytes: int | None  # The compiler widens some loads, and says which bytes it wanted.
    source: tuple | None  # The file and line that it was compiled from.

    def __str__(self):
        operands = re.sub(r"\{([^,}]*),[^}]{40,}\}", r"{\1, ...}", ", ".join(self.operands))
        guard = f"@{self.guard} " if self.guard else ""
        text = f"line {self.line}: {guard}{self.opcode} {operands}".rstrip()
        if self.source is None:
            return text
        path, line = self.source
        return f"{text}, near {'/'.join(path.split('/')[-2:])}:{line}"


class Function(NamedTuple):
    name: str
    variables: list
    directives: dict  # Such as {"reqntid": (384, 1, 1)}.
    statements: list

    @property
    def parameters(self):
        return [x for x in self.variables if x.space == "param"]


def split(operands):
    return [x.strip() for x in _OPERAND.findall(operands)]


def parse(text):
    """Returns the module's kernels by name."""
    sources = _sources(text)
    text = _IGNORED.sub(lambda comment: "\n" * comment[0].count("\n"), text)
    shared = re.findall(r"^(?:\.extern |\.visible )?\.shared.*(?=;)", text, re.M)
    functions = {}
    for entry in re.finditer(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)([^{]*)", text):
        name, parameters, tail = entry.groups()
        variables = [_variable(x.strip()) for x in (*split(parameters), *shared)]
        directives = {
            directive: tuple(map(int, re.findall(r"\d+", values)))
            for directive, values in re.findall(r"\.(\w+)([^.]*)", tail)
        }
        statements = _body(text, entry.end(), variables, sources)
        functions[name] = Function(name, variables, directives, statements)
    return functions


def _sources(text):
    """The source of each line, which counts from 1.

    Our inline assembly is put down to the entry point, so it keeps the source of what precedes it.
    The DSL's gets a location for each of its own lines, of which only the first is real.
    """
    files, sources = dict(_FILE.findall(text)), [None]
    in_assembly = located = False
    for line in text.split("\n"):
        if line.endswith(" inline asm"):
            in_assembly, located = "begin" in line, False
        found = not located and _LOCATION.match(line)
        located = located or (in_assembly and bool(found))
        is_real = found and found[2] != "0" and not files[found[1]].endswith("jit/entry.py")
        sources.append((files[found[1]], int(found[2])) if is_real else sources[-1])
    return sources


def _variable(declaration):
    found = _VARIABLE.fullmatch(declaration)
    if not found:
        raise Unsupported(f"the declaration `{declaration}`")
    attributes = found["attributes"]
    element = int(re.search(r"\.[busf](\d+)", attributes)[1]) // 8
    alignment = None if ".ptr" in attributes else re.search(r"\.align\s+(\d+)", attributes)
    count = 1 if found["count"] is None else int(found["count"] or 0)
    alignment = int(alignment[1]) if alignment else element
    return Variable(found["space"], found["name"], element * count, alignment)


def _body(text, position, variables, sources):
    statements, scope, used_bytes = [], None, None
    line, counted = 1, 0
    while True:
        token = _TOKEN.match(text, position)
        start, position = token.start(token.lastgroup), token.end()
        line, counted = line + text.count("\n", counted, start), start
        content = token[token.lastgroup].strip()
        if content == "{":
            scope = Scope(scope)
        elif content == "}":
            scope = scope.outer
            if scope is None:
                return statements
        elif token.lastgroup == "label":
            scope.labels[content] = len(statements)
        elif content.startswith(".reg"):
            _declare_registers(content, scope)
        elif content.startswith(".pragma"):
            mask = re.search(r"used_bytes_mask (\w+)", content)
            used_bytes = int(mask[1], 0) if mask else None
        elif content.startswith("."):
            variables.append(_variable(content))
        elif content:
            guard, opcode, operands = _INSTRUCTION.fullmatch(content).groups()
            facts = line, scope, used_bytes, sources[line]
            statements.append(Statement(guard, opcode, split(operands), *facts))
            used_bytes = None


def _declare_registers(declaration, scope):
    found = re.fullmatch(r"\.reg\s*(?:\.v(\d)\s+)?\.(\w+)\s+(.*)", declaration, re.S)
    width, kind, names = found.groups()
    for name in split(names):
        parts = [f"{name}.{x}" for x in "xyzw"[: int(width)]] if width else [name]
        scope.registers.update({re.sub(r"<\d+>", "<>", part): kind for part in parts})
