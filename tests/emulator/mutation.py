"""Deletes a kernel's waits, barriers and fences one at a time, to see which the emulator misses.

Arrivals and commits are left alone: without them a kernel hangs, which is too easy to notice.
"""

import ast
import functools
import re
from typing import NamedTuple

from tests.emulator.faults import Fault, Unsupported
from tests.emulator.kernel import Kernel
from tests.support import ROOT

_SYNCHRONISES = re.compile(
    r"mbarrier\.(try|test)_wait|bar(rier)?(\.cta)?\.(sync|red)|bar\.warp\.sync|fence|membar"
    r"|(barrier\.cluster|griddepcontrol|cp\.async|cp\.async\.bulk)\.wait|(wgmma|tcgen05)\.(wait|fence)"
)
# This barrier orders nothing. It is there to stop the assembler from predicating a branch.
_HINT = "bar.warp.sync", "control.rarely"
_SCHEDULES = ("late", "random")
UNREACHED, MISSED = "not reached", "missed"


class Site(NamedTuple):
    kernel: Kernel
    index: int

    @property
    def statement(self):
        return self.kernel.statements[self.index]

    @property
    def origin(self):
        """The module and function that it was compiled from."""
        path, line = self.statement.source
        path = ROOT / path[path.rindex("dualpath/cute_kernels") :]
        return f"{path.stem}.{next(x.name for x in _functions(path) if line <= x.end_lineno)}"

    def edit(self, kernel):
        return kernel.without(self.index) if kernel is self.kernel else kernel


@functools.cache
def _functions(path):
    nodes = ast.walk(ast.parse(path.read_text()))
    return sorted((x for x in nodes if isinstance(x, ast.FunctionDef)), key=lambda x: x.lineno)


def sites_of(cases, kernels):
    """Maps the sites in the kernels whose names match to the cases that execute them."""
    sites = {}
    for case in cases:
        for kernel, executed in case.run().executed.items():
            for index, statement in enumerate(kernel.statements):
                site = Site(kernel, index)
                chosen = _SYNCHRONISES.match(statement.opcode) and re.search(kernels, kernel.name)
                if chosen and (statement.opcode, site.origin) != _HINT:
                    sites.setdefault(site, []).extend([case] * (index in executed))
    return sites


def outcome(site, cases):
    """The kind of fault that deleting the site causes, or `MISSED` or `UNREACHED`."""
    for schedule in _SCHEDULES:
        for case in cases:
            try:
                case.run(schedule=schedule, edit=site.edit)
            except Unsupported:
                raise
            except Fault as fault:
                return fault.kind
            except AssertionError:
                return "wrong result"
    return MISSED if cases else UNREACHED
