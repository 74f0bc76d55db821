"""dualpath inside Hugging Face transformers models. Importing this module changes nothing."""

import functools

import torch

from dualpath.errors import UnsupportedError
from dualpath.integrations._transformers import NAME, PAGED_NAME

__all__ = ["register", "swap_gated_activations"]

# Earlier releases describe the cache to a mask function in other terms.
_OLDEST = (5, 4)


def register() -> None:
    """Makes "dualpath" an `attn_implementation` and an `experts_implementation`.

    Calling it again does no harm.
    """
    _check_version()
    _install()


@functools.cache
def _install() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
    from transformers.integrations.moe import ExpertsInterface

    from dualpath.integrations._transformers import (
        attention,
        describe,
        experts,
        loading,
        mxfp4,
        paged,
    )

    AttentionInterface.register(NAME, attention.attend)
    AttentionInterface.register(PAGED_NAME, attention.attend)
    # Without this one, transformers drops padding masks silently.
    AttentionMaskInterface.register(NAME, describe.describe)
    ExpertsInterface.register(NAME, experts.forward)
    FP8ExpertsInterface.register(NAME, experts.fp8_forward)
    loading.install()
    mxfp4.install()
    paged.install()


def swap_gated_activations(model: torch.nn.Module) -> int:
    """Makes the gated MLPs and experts of `model` use `dualpath.gated_activation`, in place.

    Parameters and their names stay as they are. A module that computes anything else, such as the
    exact GeLU, is left alone.

    Returns:
        How many modules now use it. If there are none, it raises `UnsupportedError`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    _check_version()
    from dualpath.integrations import _transformers_mlp

    count = sum(_transformers_mlp.swap(module) for module in model.modules())
    if count == 0:
        raise UnsupportedError(
            f"{type(model).__name__} has no gated MLP that dualpath can take over. It takes those "
            "written like Llama's, Phi-3's, or Mixtral's or gpt-oss's experts, with SiLU, tanh "
            "GeLU, quick GeLU, ReLU, squared ReLU or sigmoid, whose forward nothing has replaced"
        )
    return count


def _check_version() -> None:
    import transformers

    version = transformers.__version__
    if tuple(int(part) for part in version.split(".")[:2]) < _OLDEST:
        raise ImportError(
            f"transformers is version {version}; dualpath needs {_OLDEST[0]}.{_OLDEST[1]} or later"
        )
