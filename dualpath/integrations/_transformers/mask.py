"""What a model hands to its layers in place of a (B, 1, Sq, Sk) mask."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import eager_mask

from dualpath.integrations._transformers.keys import Keys


class Mask:
    """Holds what all layers need to know of a batch, in linear memory.

    A layer that computes with it, as if it were a tensor, gets eager attention's mask. It is no
    subclass of `Tensor`, since `torch.compile` couldn't then make one inside a graph.
    """

    ndim = 4

    def __init__(self, keys: Keys | str, request: dict[str, Any], was_read: bool) -> None:
        self.keys = keys  # A string says why ranges can't express the mask.
        self.request = request  # The arguments of transformers' own mask functions.
        self.was_read = was_read  # The host has just waited for the device, so a read is cheap.
        self.shape = (request["batch_size"], 1, request["q_length"], request["kv_length"])
        self.dtype, self.device = request["dtype"], torch.device(request["device"])
        # The first layer that learns of packed sequences leaves its source and result here.
        self.packed: tuple[Tensor, Keys] | None = None
        # The model's `position_ids`, and a copy on the host, if that came with the padding.
        self.positions: tuple[Tensor | None, Tensor | None] = None, None
        self._dense: Tensor | None = None

    def dense(self) -> Tensor:
        if self._dense is None:
            self._dense = eager_mask(**self.request).to(self.device, self.dtype)
        return self._dense

    def to(self, *args: Any, **kwargs: Any) -> "Mask | Tensor":
        """A model that is spread over devices moves its layers' arguments."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if not like.is_floating_point():
            return self.dense().to(like)
        if (like.dtype, like.device) == (self.dtype, self.device):
            return self
        moved = copy.copy(self)
        moved.keys = self.keys if isinstance(self.keys, str) else self.keys.to(like.device)
        moved.dtype, moved.device, moved.packed, moved._dense = like.dtype, like.device, None, None
        return moved

    def contiguous(self) -> "Mask":
        return self

    def dim(self) -> int:
        return self.ndim

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(Mask, Mask.dense, (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_the_tensor(name: str) -> Callable[..., Any]:
    return lambda mask, *args: getattr(mask.dense(), name)(*args)


# Python looks operators up on the class, past `__getattr__`.
for _name in "getitem add radd sub rsub mul rmul truediv neg eq ne lt le gt ge".split():  # noqa: SIM905
    setattr(Mask, f"__{_name}__", _on_the_tensor(f"__{_name}__"))
