"""Decides, as a model is built, whether it can run on dualpath."""

import functools
import inspect
import re
import sys
from types import ModuleType
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils.generic import is_flash_attention_requested

from dualpath.integrations._transformers import NAME, PAGED_NAME, fallback

_INTERFACE = re.compile(r"ALL_ATTENTION_FUNCTIONS|AttentionInterface")
_LAYER = re.compile(r"^class \w*Attention\w*\((torch\.)?nn\.Module\)", re.MULTILINE)
_TABLE = re.compile(r"_CLASSES\[[^]]*_attn_implementation")
_EXTENDS_TENSORS = re.compile(r"isinstance\(attention_mask, torch.Tensor\) and \w+\.shape\[2\] >")
_SPARSE = re.compile(r"attention_interface\((\n.*){,16}?\n +(block_)?indices=")


def install() -> None:
    """transformers asks a registered implementation nothing at load, so this wraps its check."""
    check = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(check)
    def checked(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> Any:
        if requested_attention not in (NAME, PAGED_NAME):
            return check(model, requested_attention, *args, **kwargs)
        modules = _modules_of(type(model))
        if obstacle := _obstacle(modules):
            default = check(model, None, *args, **kwargs)
            fallback.report(type(model).__name__, default, obstacle)
            return default
        for module in modules:
            if packs_its_own_tokens(module):
                count_as_flash(sys.modules[module])
        return check(model, requested_attention, *args, **kwargs)

    PreTrainedModel.get_correct_attn_implementation = checked


def count_as_flash(module: ModuleType) -> None:
    """Makes this one module take flash-attn's branches for dualpath too.

    Elsewhere, a model that counted as flash-attn would be refused masks that dualpath can take.
    """
    if hasattr(module, "is_flash_attention_requested"):
        vars(module)["is_flash_attention_requested"] = _is_flash_or_ours


def _is_flash_or_ours(
    config: Any = None, requested_attention_implementation: str | None = None, **options: Any
) -> bool:
    name = requested_attention_implementation if config is None else config._attn_implementation
    if name in (NAME, PAGED_NAME):
        return options.get("version") is None
    return bool(is_flash_attention_requested(config, requested_attention_implementation, **options))


@torch.compiler.assume_constant_result
def packs_its_own_tokens(module: str) -> bool:
    """Whether the module of this name has layers that pass `cu_seq_lens_q` themselves."""
    return _mentions(module, "cu_seq_lens_q=")


@torch.compiler.assume_constant_result
def is_for_eager_only(module: str) -> bool:
    """Eager attention goes by the mask alone, so these layers' `is_causal` may be wrong."""
    flags = ("_supports_sdpa = True", "_supports_flash_attn = True")
    return module.startswith("transformers.models.") and not any(
        _mentions(module, x) for x in flags
    )


@torch.compiler.assume_constant_result
def masks_its_window(module: str) -> bool:
    """Whether a bidirectional layer without a mask has no window, as under eager attention."""
    return module.startswith("transformers.models.") and not packs_its_own_tokens(module)


@torch.compiler.assume_constant_result
def passes_temporal_positions(module: str) -> bool:
    """An image's tokens share one such position, so there a repeated one starts no sequence."""
    takes_first_axis = _mentions(module, "text_position_ids = position_ids[0]")
    return takes_first_axis and not _mentions(module, "text_position_ids = None")


@functools.cache
def _mentions(module: str, text: str) -> bool:
    return text in _source(module)


def _modules_of(model: type) -> list[str]:
    """The names of the modules that define the model's class and its bases."""
    bases = (x for x in model.__mro__ if issubclass(x, PreTrainedModel))
    return [x.__module__ for x in bases if x is not PreTrainedModel]


def _obstacle(modules: list[str]) -> str | None:
    """transformers has no flag for these, and reads the source in its own checks too."""
    source = "".join(map(_source, dict.fromkeys(modules)))
    if _LAYER.search(source) and not _INTERFACE.search(source):
        return "its layers compute attention themselves, and never call a registered function"
    if _TABLE.search(source):
        return "it picks its attention layers from a table of its own"
    if _EXTENDS_TENSORS.search(source):
        return "it adds keys to its mask, but only if that is a tensor"
    if _SPARSE.search(source):
        return "its attention is sparse"
    return None


@functools.cache
def _source(module: str) -> str:
    try:
        return inspect.getsource(sys.modules[module])
    except (KeyError, OSError, TypeError):  # A class from a notebook has none.
        return ""
