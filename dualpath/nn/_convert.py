"""Gives a model's layers a recipe."""

import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

from dualpath.nn._linear import Linear
from dualpath.ops.recipes.table import known_name

Model = TypeVar("Model", bound=torch.nn.Module)


def convert(
    model: Model,
    recipe: str | None,
    filter: Callable[[torch.nn.Module, str], bool] | None = None,
) -> Model:
    """Makes each `torch.nn.Linear` a `dualpath.nn.Linear` in place, and returns `model`.

    Modules and parameters stay the same objects, so ties, hooks and optimizers hold.

    Args:
        recipe: "blockfp8", "mxfp8" or "nvfp4". None returns the layers to torch's arithmetic.
        filter: It takes a layer and its name in `model`, and says whether to convert that layer.
    """
    name = None if recipe is None else known_name(recipe)
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    chosen = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and (filter is None or filter(module, path))
    }
    left = []
    for path, module in chosen.items():
        if type(module) is torch.nn.Linear and "forward" not in vars(module):
            module.__class__ = Linear
        if isinstance(module, Linear):
            module.recipe = name
        elif name is not None:
            left.append(f"{path or 'the model'} ({type(module).__name__})")
    if left:
        warnings.warn(
            f"dualpath.nn.convert left {len(left)} layers as they were, such as {left[0]}, because "
            "each is a subclass of torch.nn.Linear or has a forward of its own. Convert a model "
            "before wrapping or parametrizing its layers, or leave these out with filter",
            stacklevel=2,
        )
    return model
