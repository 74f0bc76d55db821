"""Deletes a kernel's waits, barriers and fences one at a time, to see which the emulator misses.

Arrivals and commits are left alone: without them a kernel hangs, which is too easy to notice.
"""

import re
from typing import NamedTuple

from tests.emulator.faults import Fault, Unsupported
from tests.emulator.kernel import Kernel

_SYNCHRONISES = re.compile(
    r"mbarrier\.(try|test)_wait|bar(rier)?(\.cta)?\.(sync|red)|bar\.warp\.sync|barrier\.cluster\.wait"
    r"|fence|membar|griddepcontrol\.wait|cp\.async\.(bulk\.)?wait|(wgmma|tcgen05)\.(wait|fence)"
)
_SCHEDULES = ("late", "random")
UNREACHED, MISSED = "not reached", "missed"


class Site(NamedTuple):
    kernel: Kernel
    index: int

    @property
    def statement(self):
        return self.kernel.statements[self.index]

    def edit(self, kernel):
        return kernel.without(self.index) if kernel is self.kernel else kernel


def sites_of(case):
    """Maps each site in the case's kernels to the parts of the case that execute it."""
    sites = {}
    for part in case.parts():
        for kernel, executed in part.run().executed.items():
            for index, statement in enumerate(kernel.statements):
                if _SYNCHRONISES.match(statement.opcode):
                    sites.setdefault(Site(kernel, index), []).extend([part] * (index in executed))
    return sites


def outcome(site, parts):
    """The kind of fault that deleting the site causes, or `MISSED` or `UNREACHED`."""
    for schedule in _SCHEDULES:
        for part in parts:
            try:
                part.run(schedule=schedule, edit=site.edit)
            except Unsupported:
                raise
            except Fault as fault:
                return fault.kind
            except AssertionError:
                return "wrong result"
    return MISSED if parts else UNREACHED


def outcomes(case):
    return {site: outcome(site, parts) for site, parts in sites_of(case).items()}
