"""dualpath as a flash attention provider for `torch.nn.attention`.

Importing this module lists "dualpath" among torch's providers, and changes no call.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.attention

from dualpath.errors import UnsupportedError
from dualpath.integrations import _aten_cudnn, _aten_flash

__all__ = ["activate"]

_NAME = "dualpath"


def activate() -> None:
    """Runs `varlen_attn` and flash SDPA on dualpath, forward and backward, in the whole process.

    Calls that dualpath can't serve, such as those for a debug mask, stay on torch's own kernel.
    `torch.nn.attention.restore_flash_attention_impl()` undoes this.
    """
    torch.nn.attention.activate_flash_attention_impl(_NAME)


class _Overrides:
    """Puts the adapters in front of torch's kernels for one dispatch key, until `remove`."""

    def __init__(self, key: str = "CUDA") -> None:
        if torch.version.hip:
            raise UnsupportedError("the provider needs a CUDA build: ROCm's flash ops differ")
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, adapter in (_aten_flash.ADAPTERS | _aten_cudnn.ADAPTERS).items():
                if hasattr(torch.ops.aten, name):  # Some are newer than torch 2.11.
                    # torch has already recorded its own backward for the op.
                    self._override(name, key, torch.no_grad()(adapter))
            for name, adapter in _aten_flash.AUTOGRAD_ADAPTERS.items():
                self._override(name, f"Autograd{key}", adapter)

    def _override(self, name: str, key: str, adapter: Callable[..., Any]) -> None:
        self._library.impl(name, _kernel(f"aten::{name}", key, adapter), key, with_keyset=True)

    def remove(self) -> None:
        # Garbage collection would do this too, but a stray reference would put it off.
        self._library._destroy()


def _kernel(op: str, key: str, adapter: Callable[..., Any]) -> Callable[..., Any]:
    built_in: Any = None
    if torch._C._dispatch_has_computed_kernel_for_dispatch_key(op, key):
        built_in = torch.library.get_kernel(op, key)

    @torch.compiler.disable
    def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
        result = adapter(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if built_in is None:
            raise UnsupportedError(f"dualpath can't serve this call, and torch has no {key} {op}")
        return built_in.call_boxed(keyset, *args, **kwargs)

    return kernel


torch.nn.attention.register_flash_attention_impl(_NAME, register_fn=_Overrides)
