"""Turns transformers' request for a mask into ranges of keys, once for all layers."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode
from transformers.masking_utils import eager_mask, sdpa_mask

from dualpath.integrations._transformers import packing
from dualpath.integrations._transformers.keys import (
    Keys,
    closing_gaps,
    is_readable,
    real_before,
    without_padding,
)
from dualpath.integrations._transformers.mask import Mask

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_ELEMENTS_AT_ONCE = 1 << 25
_BANDS = ("causal_mask_function", "bidirectional_mask_function")


def describe(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: MaskFunction,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool | None = None,  # Only bidirectional masks get this.
    config: Any = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Mask | Tensor | None:
    """Query i is token `q_offset + i` of its row, and key j is token `kv_offset + j`."""
    if isinstance(attention_mask, Mask):  # `generate` prepares it, and the model asks again.
        return attention_mask
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # A static cache advances it in place.
    request: dict[str, Any] = {
        "batch_size": batch_size, "q_length": q_length, "kv_length": kv_length,
        "q_offset": q_offset, "kv_offset": kv_offset, "mask_function": mask_function,
        "attention_mask": attention_mask, "use_vmap": use_vmap, "dtype": dtype, "device": device,
    }  # fmt: skip
    if attention_mask is not None and attention_mask.ndim != 2:
        return eager_mask(**request)
    real = None if attention_mask is None else _columns(attention_mask, kv_offset, kv_length)
    name, causal = getattr(mask_function, "__name__", ""), allow_is_bidirectional_skip is None
    if name in _BANDS:  # A model that calls this itself may pass hints that its function belies.
        causal, local_size = name == _BANDS[0], None
    diagonal = q_offset - kv_offset
    ends_together = not isinstance(diagonal, Tensor) and diagonal + q_length == kv_length

    # transformers builds a band from one of two functions, and intersects it with a window or
    # with chunks. It forbids skipping a mask to which it has added anything else.
    is_known = not use_vmap and (name in _BANDS or name == "and_mask")
    may_skip = bool(allow_is_causal_skip or allow_is_bidirectional_skip)
    may_be_packed = real is None and ends_together and 1 < q_length == kv_length
    starts = None
    if is_known and name not in _BANDS and may_be_packed and not may_skip:
        starts = _starts(mask_function, batch_size, q_offset, q_length, device)
        is_known = starts is not None
    # The kernels put the last query's diagonal on the last key, or on the last filled slot.
    if causal:
        is_band = is_known and (isinstance(diagonal, Tensor) or diagonal + q_length <= kv_length)
    else:
        is_band = is_known and (local_size is None or ends_together)
    if local_size is not None and local_size == getattr(config, "attention_chunk_size", None):
        is_band, local_size = is_band and kv_offset + kv_length <= local_size, None
    if not is_band:
        return Mask(_measured(request, real, is_known), request, real is not None or not is_known)

    keys = Keys(causal, (None, None) if local_size is None else (local_size - causal, local_size))
    if causal and not ends_together:
        filled = torch.full((batch_size,), q_length, dtype=torch.int32, device=device) + diagonal
        keys = keys.changed(lengths=filled)
    if real is not None:
        keys = without_padding(keys, real, q_length, diagonal, may_skip)
    elif starts is not None:
        # transformers has just read the positions, unless it can't.
        starts = starts.cpu() if is_readable(starts) else starts
        keys = packing.by_starts(keys, starts, torch.device(device))
    hides_nothing = may_skip and not causal and local_size is None and keys.ranges is None
    if hides_nothing and getattr(config, "is_causal", True):
        return None  # As under eager attention. A decoder made bidirectional may still be packed.
    mask = Mask(keys, request, real is not None)
    if real is not None and causal and 1 < q_length == kv_length and is_readable(real):
        # The first layer needs the positions, and reading them there would leave the GPU idle.
        # Only the caller has them. The layer uses this copy only if it gets the same tensor.
        positions = sys._getframe(1).f_locals.get("position_ids")
        if isinstance(positions, Tensor) and is_readable(positions):
            mask.positions = positions, positions.cpu()
    return mask


def _columns(padding: Tensor, first: int, count: int) -> Tensor:
    """A static cache has more slots than the padding mask has columns."""
    if first or padding.shape[1] != count:
        padding = padding[:, first : first + count]
        padding = pad(padding, (0, count - padding.shape[1]))
    return padding.bool()


class _Unions(TorchFunctionMode):
    """Notices `or_masks`, which starts from zeros. Unlike a closure, this can be traced."""

    def __init__(self) -> None:
        super().__init__()
        self.found = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.new_zeros:
            self.found = True
        return function(*args, **(kwargs or {}))


def _starts(
    function: MaskFunction, batch: int, first: int | Tensor, count: int, device: torch.device | str
) -> Tensor | None:
    """Flags the tokens that don't see the one before, or is None if blocks widen the mask."""
    entries = torch.arange(batch, device=device)[:, None]
    tokens = first + torch.arange(1, count, device=device)[None]
    arguments, unions = (entries, entries[:1], tokens, tokens - 1), _Unions()
    with unions:
        continues = function(*arguments)
    return None if unions.found else pad(~continues.expand(batch, -1), (1, 0), value=True)


def _measured(request: dict[str, Any], real: Tensor | None, is_ranges: bool) -> Keys | str:
    """Evaluates any mask function. `is_ranges` promises one range a query, padding aside."""
    probe = torch.empty(0, device=request["device"])
    if not is_readable(probe) and not is_ranges:
        return "a custom mask can't be examined while a graph is traced or captured"
    start, end, count = _hulls(request)
    whole = Keys(ranges=torch.stack([start, end], -1), real=real)
    if real is None and is_ranges:
        return whole
    if not is_readable(probe):
        assert real is not None
        return closing_gaps(Keys(), real, start, end)
    spans = [(end - start).clamp(min=0)]
    if real is not None:
        spans.append((real_before(real, end) - real_before(real, start)).clamp(min=0))
    fits = (torch.stack(spans) == count).flatten(1).all(1).tolist()
    if fits[0]:
        return whole
    if real is not None and fits[1]:
        return closing_gaps(Keys(), real, start, end)
    return "the mask gives a query more than one range of keys"


def _hulls(request: dict[str, Any]) -> list[Tensor]:
    """Each query's first key, the one after its last, and how many it sees, all as (B, Sq)."""
    queries, count = request["q_length"], request["kv_length"]
    slots = torch.arange(count, dtype=torch.int32, device=request["device"])

    def of(first: int, rows: int) -> Tensor:
        part = {"q_offset": request["q_offset"] + first, "q_length": rows}
        seen = sdpa_mask(**{**request, **part}, allow_is_causal_skip=False)[:, 0]
        start, end = slots.where(seen, count).amin(-1), (slots + 1).where(seen, 0).amax(-1)
        return torch.stack([start, end, seen.sum(-1, dtype=torch.int32)])

    if torch.compiler.is_compiling():  # The compiler never stores the mask.
        return list(of(0, queries))
    step = max(1, _ELEMENTS_AT_ONCE // max(1, request["batch_size"] * count))
    firsts = range(0, max(queries, 1), step)
    return list(torch.cat([of(first, min(step, queries - first)) for first in firsts], -1))
