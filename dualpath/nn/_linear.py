"""torch's linear layer, with a recipe."""

import torch
from torch import Tensor

from dualpath.ops.linear.api import linear
from dualpath.ops.recipes.table import known_name


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, whose three GEMMs follow `recipe`: "blockfp8", "mxfp8", "nvfp4" or None.

    The parameters keep their names and dtypes, and the state dict holds nothing else.
    """

    __module__ = "dualpath.nn"  # Pickled models name the class by this.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str | None = None,
    ) -> None:
        name = None if recipe is None else known_name(recipe)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.recipe = name

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, recipe=self.recipe)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe!r}"
