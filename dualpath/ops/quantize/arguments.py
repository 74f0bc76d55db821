"""The records of the quantization family. Their fields are the public functions' arguments."""

from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor

from dualpath.formats import Format, QuantizedTensor


class QuantizeArguments(NamedTuple):
    x: Tensor
    fmt: Format
    group_sizes: Tensor | None = None
    with_amax: bool = False
    amax: Tensor | None = None
    rng_state: Tensor | None = None


class AmaxArguments(NamedTuple):
    """With a `kind`, the amax is that of an activation's result, and with `dy` of its gradient."""

    x: Tensor
    fmt: Format
    group_sizes: Tensor | None = None
    kind: str | None = None
    dy: Tensor | None = None
    interleave: int | None = None
    limit: float | None = None
    alpha: float | None = None
    offset: float | None = None
    beta1: float | None = None
    beta2: float | None = None


class FakeQuantizeArguments(NamedTuple):
    x: Tensor
    fmt: Format
    amax: Tensor | None = None
    rng_state: Tensor | None = None


class DequantizeArguments(NamedTuple):
    qt: QuantizedTensor
    dtype: torch.dtype = torch.bfloat16
    columnwise: bool = False


class ActivationArguments(NamedTuple):
    x: Tensor
    kind: str
    fmt: Format | None = None
    with_amax: bool = False
    amax: Tensor | None = None
    rng_state: Tensor | None = None


class ActivationBackwardArguments(NamedTuple):
    dy: Tensor
    x: Tensor | None
    kind: str
    fmt: Format | None = None
    dbias: bool = False
    with_amax: bool = False
    amax: Tensor | None = None
    rng_state: Tensor | None = None


class GatedArguments(NamedTuple):
    """A parameter that is None takes its default in `specs.activations.Activation`."""

    x: Tensor
    kind: str
    fmt: Format | None = None
    with_amax: bool = False
    interleave: int | None = None
    limit: float | None = None
    alpha: float | None = None
    offset: float | None = None
    beta1: float | None = None
    beta2: float | None = None
    amax: Tensor | None = None
    rng_state: Tensor | None = None


class GatedParameters(TypedDict, total=False):
    """The fields above that come as `**params`. A test keeps the two in step."""

    interleave: int | None
    limit: float
    alpha: float
    offset: float
    beta1: float
    beta2: float


_GATED_PARAMETERS = tuple(GatedParameters.__annotations__)


class GatedBackwardArguments(NamedTuple):
    dy: Tensor
    forward: GatedArguments

    @property
    def fmt(self) -> Format | None:
        return self.forward.fmt


# These records say how their result is quantized, in fields of the same names.
Quantizing = QuantizeArguments | ActivationArguments | ActivationBackwardArguments | GatedArguments


def parameters_of(args: object) -> dict[str, Any]:
    """The gated parameters that a record was given."""
    given = {name: getattr(args, name, None) for name in _GATED_PARAMETERS}
    return {name: value for name, value in given.items() if value is not None}
