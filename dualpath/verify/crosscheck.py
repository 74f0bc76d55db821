"""Runs a call on two paths, and reports a disagreement."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dualpath.errors import BuildError, CrossCheckError
from dualpath.formats import QuantizedTensor
from dualpath.runtime import records, settings
from dualpath.runtime.architectures import Architecture
from dualpath.runtime.registry import AnyOp, Args, Call, Kernel, Op, Outputs
from dualpath.verify import dumps
from dualpath.verify.comparison import Difference, Result, exact_differences, failures


@torch.no_grad()
def run(
    op: Op[Args, Call, Outputs],
    arch: Architecture,
    args: Args,
    call: Call,
    kernel: Kernel,
    others: Sequence[Kernel],
) -> Outputs:
    """`kernel`'s outputs, if the first of `others` that builds agrees with them."""
    untouched = op.isolate(call)
    chosen = result_of(op, arch, call, kernel)
    for other in others:
        try:
            second = result_of(op, arch, op.isolate(untouched), other)
        except BuildError:
            continue
        text = mismatch(op, arch, untouched, chosen, second, records.to_arguments(args))
        if text:
            raise CrossCheckError(text + dump(op, args, text))
        break
    return chosen.outputs


def run_fusion(
    kernel: Kernel[Call, Outputs], arch: Architecture, call: Call, outputs: Outputs, apart: Outputs
) -> Outputs:
    """A fusion's outputs, if they are those of its ops, which have had their own checks."""
    _poison(outputs)
    kernel.run(arch, call, outputs)
    given = ("fused", outputs), ("apart", apart)
    fused, separate = (Result(name, name, found, lambda _: None) for name, found in given)
    if found := failures(exact_differences(call, fused, separate)):
        title = f"{kernel.name} on {arch.name} disagrees with the ops that it fuses."
        raise CrossCheckError("\n".join([title, *_listing(found, fused, separate)]))
    return outputs


def _poison(outputs: Any, spared: Collection[str] = ()) -> None:
    """Fresh outputs start as NaN or FF, so that an element left unwritten can't pass by luck."""
    for name, output in outputs._asdict().items():
        if output is not None and name not in spared:
            output.fill_(math.nan if output.is_floating_point() else 255)


def result_of(op: AnyOp, arch: Architecture, call: Call, kernel: Kernel) -> Result:
    outputs = op.allocate(call)
    _poison(outputs, op.buffers(call))
    kernel.run(arch, call, outputs)

    def rerun(variant: Call) -> Any:
        takers = (
            k for k in op.kernels if k.path == kernel.path and not k.objections(arch, variant)
        )
        return result_of(op, arch, op.isolate(variant), next(takers, op.reference)).outputs

    return Result(kernel.path, kernel.name, outputs, rerun)


def mismatch(
    op: AnyOp,
    arch: Architecture,
    call: Call,
    first: Result,
    second: Result,
    arguments: Mapping[str, object],
) -> str | None:
    """Describes how two results disagree, with the reference as the judge. None if they agree."""
    found = failures(op.checks.differences(call, first, second))
    if not found:
        return None
    lines = [f"{op.name} on {arch.name}: {first.kernel} and {second.kernel} disagree."]
    lines += [f"  {name}: {describe(value)}" for name, value in arguments.items()]
    lines += _listing(found, first, second)
    kernels = [result for result in (first, second) if result.path != "reference"]
    if len(kernels) == 1:
        lines.append(
            f"The reference is one of the two, so {kernels[0].kernel} is the one in error."
        )
    else:
        truth = result_of(op, arch, op.isolate(call), op.reference)
        right = [
            result.kernel
            for result in kernels
            if not failures(op.checks.differences(call, result, truth))
        ]
        lines.append(f"The reference agrees with {' and '.join(right) or 'neither'}.")
    return "\n".join(lines)


def _listing(found: Sequence[Difference], first: Result, second: Result) -> Iterator[str]:
    for name, count, total, worst, _, counts in found:
        yield f"{name}: {count} of {total} {counts} differ. The worst:"
        for place, a, b in worst:
            yield f"  {name}{list(place)}: {first.path} {a:.6g}, {second.path} {b:.6g}"


def describe(value: Any) -> str:
    if isinstance(value, QuantizedTensor):
        return f"{value.format} of shape {list(value.shape)}"
    if isinstance(value, (tuple, list)) and value and isinstance(value[0], Tensor):
        return "; ".join(map(describe, value))
    if not isinstance(value, Tensor):
        return repr(value)
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}, strides {value.stride()}"


def dump(op: Op[Args, Any, Any], args: Args, text: str) -> str:
    """Saves the call if asked to. Returns the line that says what happened."""
    directory = settings.dump_directory()
    if directory is None:
        return "\nSet DUALPATH_DUMP_DIR to save the inputs."
    try:
        path = dumps.save(directory, op.name, records.to_arguments(args), text)
    except (OSError, RuntimeError) as error:
        return f"\nThe inputs could not be saved in {directory}: {error}"
    return f"\nTo run it again: dualpath compare --replay {path}"
