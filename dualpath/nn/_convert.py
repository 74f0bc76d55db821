"""Gives a model's layers a recipe."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from dualpath.nn._linear import Linear
from dualpath.ops.recipes.operands import FLOATS
from dualpath.ops.recipes.table import known_name

Model = TypeVar("Model", bound=torch.nn.Module)


def convert(
    model: Model,
    recipe: str | None,
    filter: Callable[[torch.nn.Module, str], bool] | None = None,
) -> Model:
    """Makes each `torch.nn.Linear` a `dualpath.nn.Linear` in place, and returns `model`.

    Modules and parameters stay the same objects, so ties, hooks and optimizers hold. The experts
    of a transformers model that has `experts_implementation="dualpath"` get the recipe too.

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
        if (isinstance(module, torch.nn.Linear) or _is_experts(module))
        and (filter is None or filter(module, path))
    }
    left: dict[str, list[str]] = {}
    for path, module in chosen.items():
        if reason := _obstacle(module):
            left.setdefault(reason, []).append(f"{path or 'the model'} ({type(module).__name__})")
        elif isinstance(module, torch.nn.Linear):
            if not isinstance(module, Linear):
                module.__class__ = Linear
            vars(module)["recipe"] = name
        else:
            vars(module)["dualpath_recipe"] = name
    for reason, paths in left.items() if name else ():
        warnings.warn(
            f"dualpath.nn.convert left {len(paths)} layers as they were, such as {paths[0]}, "
            f"because {reason}, or leave them out with filter",
            stacklevel=2,
        )
    return model


def _is_experts(module: torch.nn.Module) -> bool:
    """transformers gives these attributes to each module whose experts it can dispatch."""
    return all(hasattr(module, name) for name in ("has_gate", "config", "down_proj"))


def _obstacle(module: Any) -> str | None:
    if isinstance(module, torch.nn.Linear):
        is_plain = type(module) is torch.nn.Linear and "forward" not in vars(module)
        if is_plain or isinstance(module, Linear):
            return None
        return (
            "each is a subclass of torch.nn.Linear or has a forward of its own. Convert a model "
            "before wrapping or parametrizing its layers"
        )
    if getattr(module.config, "_experts_implementation", None) != "dualpath":
        return 'they don\'t run on dualpath. Load the model with experts_implementation="dualpath"'
    if module.down_proj.dtype not in FLOATS:
        return "their weights are already quantized. Load the model dequantized"
    return None
