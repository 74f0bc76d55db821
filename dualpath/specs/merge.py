"""The merge's calls, and how both kernel paths split one into launches."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.specs.attention import dense_strides, lse_strides

# Parts are launch arguments, so that nothing is copied. A launch has room for this many.
MOST_PARTS = 8


class MergeCall(NamedTuple):
    """The fields are the arguments of `dualpath.merge_attention`. Valid ones hold tuples."""

    outs: Sequence[Tensor] | Tensor
    lses: Sequence[Tensor] | Tensor
    lse_layout: str = "head_major"

    @property
    def device(self) -> torch.device:
        return self.outs[0].device

    @property
    def lse_token_major(self) -> bool:
        return self.lse_layout == "token_major"


class MergeBackwardCall(NamedTuple):
    dout: Tensor
    dlse: Tensor
    forward: MergeCall

    @property
    def device(self) -> torch.device:
        return self.dout.device


class Part(NamedTuple):
    """An attention result, or the gradient of one."""

    out: Tensor
    lse: Tensor


class Gradients(NamedTuple):
    """Each is contiguous, with the parts along the first axis."""

    douts: Tensor
    dlses: Tensor


class Launch(NamedTuple):
    """At most `MOST_PARTS` parts. With `gradients` it is a backward pass, which reads `merged`."""

    parts: Sequence[Part]
    merged: Part
    lse_token_major: bool
    gradients: Gradients | None = None

    @property
    def max_parts(self) -> int:
        """Kernels are compiled for 2, 4 or 8 parts, and skip those beyond the count."""
        return max(2, 1 << (len(self.parts) - 1).bit_length())

    @property
    def padded_parts(self) -> list[Part]:
        return [*self.parts, *[self.parts[0]] * (self.max_parts - len(self.parts))]

    @property
    def extents(self) -> tuple[int, ...]:
        """The rows, tokens, heads and head size. A row is one head of one token of one entry."""
        shape = self.merged.out.shape
        return math.prod(shape[:-1]), *shape[-3:]

    @property
    def width(self) -> int:
        """How many elements make whole, aligned 16-byte accesses in every tensor; else 1."""
        width = 16 // min(self.parts[0].out.itemsize, self.merged.out.itemsize)
        for out, _ in (*self.parts, self.merged):
            *outer, inner = out.stride()
            if (
                inner != 1
                or out.data_ptr() % 16
                or any(size % width for size in (out.shape[-1], *outer))
            ):
                return 1
        return width

    def strides(self, part: Part) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The part's `dense_strides` and `lse_strides`."""
        return dense_strides(part.out), lse_strides(part.lse, self.lse_token_major)


Launcher = Callable[[Launch], None]


def forward_of(call: MergeCall | MergeBackwardCall) -> MergeCall:
    return call if isinstance(call, MergeCall) else call.forward


def whole(call: MergeCall | MergeBackwardCall, outputs: Part | Gradients) -> Launch:
    """The call as one launch, which may have too many parts."""
    forward = forward_of(call)
    parts = list(map(Part, forward.outs, forward.lses))
    if isinstance(call, MergeCall):
        return Launch(parts, Part(*outputs), forward.lse_token_major)
    return Launch(parts, Part(call.dout, call.dlse), forward.lse_token_major, Gradients(*outputs))


def first_group(call: MergeCall | MergeBackwardCall) -> Launch:
    """A launch with the `max_parts` and `width` of the one for the call's first parts.

    It needs no outputs. They are fresh and so never limit the width, and a part stands in for them.
    """
    forward = forward_of(call)
    parts = list(map(Part, forward.outs, forward.lses))
    merged = parts[0]
    if isinstance(call, MergeBackwardCall) and len(parts) <= MOST_PARTS:
        merged = Part(call.dout, call.dlse)
    return Launch(parts[:MOST_PARTS], merged, forward.lse_token_major)


def run_in_groups(launcher: Launcher, launch: Launch) -> None:
    """Takes any number of parts: merges groups of them in FP32, and then merges the groups."""
    parts, merged, token_major, gradients = launch
    if merged.lse.numel() == 0:
        return
    if len(parts) <= MOST_PARTS:
        launcher(launch)
        return
    groups = [slice(first, first + MOST_PARTS) for first in range(0, len(parts), MOST_PARTS)]

    def one_per_group() -> list[Tensor]:
        return [x.new_empty((len(groups), *x.shape), dtype=torch.float32) for x in merged]

    def unstacked(outs: Tensor, lses: Tensor) -> list[Part]:
        return [Part(outs[i], lses[i]) for i in range(len(groups))]

    results = unstacked(*one_per_group())
    for group, result in zip(groups, results, strict=True):
        launcher(Launch(parts[group], result, token_major))
    if gradients is None:
        run_in_groups(launcher, Launch(results, merged, token_major))
        return
    of_results = Gradients(*one_per_group())
    run_in_groups(launcher, Launch(results, merged, token_major, of_results))
    for group, upstream in zip(groups, unstacked(*of_results), strict=True):
        of_group = Gradients(gradients.douts[group], gradients.dlses[group])
        launcher(Launch(parts[group], upstream, token_major, of_group))
