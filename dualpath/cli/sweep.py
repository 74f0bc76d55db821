"""Runs one call on every path, and names the sample calls of `dualpath compare`."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dualpath import dispatch
from dualpath.errors import BuildError
from dualpath.runtime import architectures, records, registry
from dualpath.runtime.registry import AnyOp
from dualpath.verify import crosscheck
from dualpath.verify.comparison import Result, distance
from dualpath.verify.draw import Draw

CASES_IN_A_ROUND = 16


class Case(NamedTuple):
    """The first round of an op's cases cycles through its variants. Later ones draw their own."""

    op: str
    seed: int
    number: int

    @property
    def name(self) -> str:
        return f"{self.seed}.{self.number}"

    @property
    def variant(self) -> tuple[int, int]:
        """An op's cases with the same variant share their compiled kernels."""
        earlier_rounds, place = divmod(self.number, CASES_IN_A_ROUND)
        return earlier_rounds, place % len(registry.find(self.op).checks.variants)

    def arguments(self, device: torch.device, small: bool | None = None) -> dict[str, Any]:
        checks, (earlier_rounds, place) = registry.find(self.op).checks, self.variant
        fixed = {} if earlier_rounds else checks.variants[place]
        variant = f"{self.op} {self.seed} {self.variant}"
        return checks.sample(Draw(f"{self.op} {self.name}", device, variant, fixed, small))


@dataclass(frozen=True)
class Comparison:
    """What the paths made of one call.

    Attributes:
        errors: Each path's largest absolute error against the reference, by output, or None if it
            is not finite. For an output of bytes, it is the share of them that differ.
        tolerance_used: The largest share of its tolerance that any of a path's errors takes, or
            None if no tolerance would do. Above 1, the path disagrees with the reference.
    """

    op: str
    case: str
    arguments: dict[str, str]
    errors: dict[str, dict[str, float | None]]
    tolerance_used: dict[str, float | None]
    skipped: dict[str, str]
    mismatch: str | None


def compare_cases(cases: list[Case], device: torch.device) -> list[Comparison]:
    return [compare(registry.find(x.op), x.name, x.arguments(device)) for x in cases]


@torch.no_grad()
def compare(
    op: AnyOp, case: str, arguments: dict[str, Any], with_reference: bool = True
) -> Comparison:
    args = op.prepare(op.bind(**arguments))
    call, arguments = op.lower(args), records.to_arguments(args)
    arch = architectures.of(call.device)
    results: dict[str, Result] = {}
    skipped = {}
    for kernel in op.kernels if with_reference else op.kernels[:-1]:
        if kernel.path in results or not kernel.is_listed(arch):
            continue
        reasons = dispatch.objections(kernel, arch, call)
        try:
            if not reasons:
                results[kernel.path] = crosscheck.result_of(op, arch, op.isolate(call), kernel)
        except BuildError as error:
            reasons = (str(error),)
        if reasons:
            skipped[kernel.path] = reasons[0]
    skipped = {path: reason for path, reason in skipped.items() if path not in results}

    errors, used, truth = {}, {}, results.pop("reference", None)
    suspects = list(itertools.combinations(results.values(), 2))
    for path, result in results.items() if truth else ():
        assert truth is not None
        errors[path] = _errors(result.outputs, truth.outputs)
        found = op.checks.differences(call, result, truth._replace(thorough=True))
        nearness = max((difference.nearness for difference in found), default=0.0)
        used[path] = nearness if math.isfinite(nearness) else None
        suspects += [(result, truth)] if nearness > 1 else []
    reports = (crosscheck.mismatch(op, arch, call, a, b, arguments) for a, b in suspects)
    mismatch = next(filter(None, reports), None)
    if mismatch:
        mismatch += crosscheck.dump(op, args, mismatch)
    described = {name: crosscheck.describe(value) for name, value in arguments.items()}
    return Comparison(op.name, case, described, errors, used, skipped, mismatch)


def _errors(outputs: Any, truth: Any) -> dict[str, float | None]:
    errors = {}
    for name, result, expected in zip(outputs._fields, outputs, truth, strict=True):
        if result is not None and result.numel():
            apart = distance(result, expected)
            error = ((apart > 0).float().mean() if result.itemsize == 1 else apart.max()).item()
            errors[name] = error if math.isfinite(error) else None
    return errors
