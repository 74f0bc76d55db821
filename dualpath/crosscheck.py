"""Runs a call on two kernels, compares the results and reports a disagreement."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dualpath import dumps, settings
from dualpath.architectures import Architecture
from dualpath.errors import BuildError, CrossCheckError
from dualpath.registry import Call, Kernel, Op, Outputs

_WORST_SHOWN = 3


@dataclass(frozen=True)
class Difference:
    """Where one output of two runs differs by more than the tolerance."""

    output: str
    count: int
    total: int
    worst: list[tuple[int, ...]]


def run(
    op: Op, arch: Architecture, call: Call, kernel: Kernel, others: Sequence[Kernel]
) -> Outputs:
    """`kernel`'s outputs, if the first of `others` that builds agrees with them."""
    untouched = op.isolate(call)
    outputs = run_poisoned(op, arch, call, kernel)
    for other in others:
        try:
            expected = run_isolated(op, arch, untouched, other)
        except BuildError:
            continue
        tolerance = tolerance_for(op, arch, untouched, other, expected)
        if differences(outputs, expected, tolerance):
            text = report(op, arch, untouched, {kernel: outputs, other: expected})
            raise CrossCheckError(text + dump(op, call, text))
        break
    return outputs


def run_poisoned(op: Op, arch: Architecture, call: Call, kernel: Kernel) -> Outputs:
    """Fresh outputs start as NaN, so that an element left unwritten can't pass by luck."""
    outputs = op.allocate(call)
    for output in outputs:
        if output is not None and not any(output is argument for argument in call):
            output.fill_(math.nan)
    kernel.run(arch, call, outputs)
    return outputs


def run_isolated(op: Op, arch: Architecture, call: Call, kernel: Kernel) -> Outputs:
    return run_poisoned(op, arch, op.isolate(call), kernel)


def tolerance_for(
    op: Op, arch: Architecture, call: Call, kernel: Kernel, outputs: Outputs
) -> Outputs:
    return op.tolerance(call, outputs, lambda variant: run_isolated(op, arch, variant, kernel))


def distance(a: Tensor, b: Tensor) -> Tensor:
    """|a - b|, but 0 where both are NaN or the same infinity, and infinite where one is NaN."""
    same = (a == b) | (a.isnan() & b.isnan())
    return (a.float() - b.float()).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)


def differences(first: Outputs, second: Outputs, tolerance: Outputs) -> list[Difference]:
    found = []
    for name, a, b, allowed in zip(first._fields, first, second, tolerance, strict=True):
        if a is None:
            continue
        excess = distance(a, b) - allowed.nan_to_num(0.0, 0.0)
        count = int((excess > 0).sum())
        if count:
            flat = excess.flatten().topk(min(count, _WORST_SHOWN)).indices.cpu()
            places = torch.stack(torch.unravel_index(flat, a.shape), dim=1).tolist()
            found.append(Difference(name, count, a.numel(), [tuple(place) for place in places]))
    return found


def report(op: Op, arch: Architecture, call: Call, results: dict[Kernel, Outputs]) -> str:
    """Describes a disagreement between two results, with the reference as the judge."""
    (kernel, outputs), (other, expected) = results.items()
    reference = op.reference
    truth = results.get(reference) or run_isolated(op, arch, call, reference)
    tolerance = tolerance_for(op, arch, call, reference, truth)
    lines = [f"{op.name} on {arch.name}: {kernel.name} and {other.name} disagree."]
    lines += [f"  {name}: {describe(value)}" for name, value in op.arguments(call).items()]
    for difference in differences(outputs, expected, tolerance):
        name = difference.output
        lines.append(
            f"{name}: {difference.count} of {difference.total} elements differ. The worst:"
        )
        for place in difference.worst:
            values = (
                f"{source.path} {getattr(result, name)[place].item():.6g}"
                for source, result in (results | {reference: truth}).items()
            )
            lines.append(f"  {name}{list(place)}: {', '.join(values)}")
    if reference in results:
        suspect = other if kernel is reference else kernel
        lines.append(f"The reference is one of the two, so {suspect.name} is the one in error.")
    else:
        right = [k.name for k in results if not differences(results[k], truth, tolerance)]
        lines.append(f"The reference agrees with {' and '.join(right) or 'neither'}.")
    return "\n".join(lines)


def describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}, strides {value.stride()}"


def dump(op: Op, call: Call, text: str) -> str:
    """Saves the call if asked to. Returns the line that says what happened."""
    directory = settings.dump_directory()
    if directory is None:
        return "\nSet DUALPATH_DUMP_DIR to save the inputs."
    try:
        path = dumps.save(directory, op.name, op.arguments(call), text)
    except (OSError, RuntimeError) as error:
        return f"\nThe inputs could not be saved in {directory}: {error}"
    return f"\nTo run it again: dualpath compare --replay {path}"
