"""The random choices behind an op's sample calls."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

Choice = TypeVar("Choice")


@dataclass
class Draw:
    """Options, which decide what is compiled, are drawn apart from sizes and values.

    Calls with the same `variant` and `fixed` therefore share their compiled kernels.

    Attributes:
        seed: It decides the sizes and values.
        variant: It decides the options. The default is `seed`.
        fixed: Options that are given instead of drawn.
        small: Sizes that Triton's interpreter can get through. It is the default on a CPU.
    """

    seed: object
    device: torch.device
    variant: object = None
    fixed: Mapping[str, Any] = field(default_factory=dict)
    small: bool | None = None

    def __post_init__(self) -> None:
        self.rng = random.Random(f"values {self.seed}")
        self.generator = torch.Generator().manual_seed(self.rng.getrandbits(32))
        self.variant = self.seed if self.variant is None else self.variant
        self.small = self.device.type == "cpu" if self.small is None else self.small

    def option(self, name: str, choices: Sequence[Choice]) -> Choice:
        drawn = random.Random(f"{self.variant} {name}").choice(choices)
        chosen: Choice = self.fixed.get(name, drawn)
        return chosen

    def flag(self, name: str, one_in: int = 2) -> bool:
        return self.option(name, [True] + [False] * (one_in - 1))

    def normal(self, *shape: int) -> torch.Tensor:
        """FP32 values on the CPU, so that a seed gives the same call on any device."""
        return torch.randn(shape, generator=self.generator)

    def uniform(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=self.generator)

    def integers(self, low: int, end: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, end, shape, generator=self.generator)
