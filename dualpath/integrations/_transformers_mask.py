"""Turns a transformers mask into lengths, once per forward pass and without reading the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dualpath.errors import UnsupportedError

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class Rows(NamedTuple):
    """The tokens that count on one side of a dense batch."""

    lengths: Tensor  # (B,)
    order: Tensor | None = None  # (B, S) indices that put those tokens first, unless they are.
    places: Tensor | None = None  # This is the inverse of `order`.


class Mask(NamedTuple):
    """What a model hands from `describe` to its layers.

    It is not a tensor, so a layer that does its own arithmetic on masks fails instead of
    misreading it.
    """

    causal: bool
    window: tuple[int | None, int | None]
    key_slots: int
    queries: Rows | None = None
    keys: Rows | None = None
    cu_seqlens: Tensor | None = None  # It covers the flattened batch, if that may be packed.

    @property
    def ndim(self) -> int:
        """`generate` feeds a prepared mask back in, and transformers asks whether it is 2-D."""
        return 4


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
    device: torch.device | str = "cpu",
    **_: Any,
) -> Mask:
    """Query i is token `q_offset + i` of its row, and key j is token `kv_offset + j`."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    _refuse_other_patterns(attention_mask, use_vmap, config, local_size, kv_offset + kv_length)
    causal = allow_is_bidirectional_skip is None
    window = (None, None) if local_size is None else (local_size - causal, local_size)
    # Keys up to the last query. The rest are a static cache's empty slots.
    filled = q_offset + q_length - kv_offset
    ends_together = not isinstance(filled, Tensor) and filled == kv_length
    if not causal and local_size is not None and not ends_together:
        raise UnsupportedError(
            "dualpath supports a bidirectional sliding window only in self-attention without a "
            "static cache"
        )
    has_diagonal = causal or local_size is not None
    # transformers forbids skipping a mask whenever it has added something to it.
    altered = q_length > 1 and not (allow_is_causal_skip or allow_is_bidirectional_skip)
    if altered and causal:
        tokens = q_offset + torch.arange(q_length - 1, device=device)
        torch._assert_async(
            ~_sees(mask_function, batch_size, tokens, tokens + 1).any(),
            "dualpath does not support causal masks with bidirectional blocks, such as images",
        )

    if attention_mask is not None:
        real = _window_of(attention_mask, kv_offset, kv_length)
        if not has_diagonal:  # In cross-attention, the padding says nothing about the queries.
            return Mask(causal, window, kv_length, keys=_rows(real))
        slots = torch.arange(kv_length, device=device)
        real = real & (slots < filled)
        if local_size is not None:
            _assert_window_spans_no_gap(real, local_size + (not causal))
        queries = real.index_select(1, torch.arange(q_length, device=device) + (filled - q_length))
        return Mask(causal, window, kv_length, _rows(queries), _rows(real))
    if has_diagonal and not ends_together:
        lengths = torch.zeros(batch_size, dtype=torch.int64, device=device) + filled
        return Mask(causal, window, kv_length, keys=Rows(lengths))
    if altered and ends_together and q_length == kv_length:
        tokens = q_offset + torch.arange(1, q_length, device=device)
        continues = _sees(mask_function, batch_size, tokens, tokens - 1)
        return Mask(causal, window, kv_length, cu_seqlens=prefix_of(continues))
    return Mask(causal, window, kv_length)


def prefix_of(continues: Tensor) -> Tensor:
    """Where sequences start, from `(B, S - 1)` flags that token `s + 1` follows on from token s.

    Only the device knows how many there are, so empty ones pad the count to one per token.
    """
    begun = torch.nn.functional.pad(~continues, (1, 0), value=True).flatten().cumsum(0)
    sequences = torch.arange(begun.shape[0] + 1, device=begun.device)
    return torch.searchsorted(begun, sequences, right=True, out_int32=True)


def _refuse_other_patterns(
    padding: Tensor | None, custom: bool, config: Any, local_size: int | None, tokens: int
) -> None:
    if custom:
        raise UnsupportedError(
            "this model changes its mask with or_mask_function or and_mask_function, which "
            "dualpath does not support"
        )
    if padding is not None and padding.ndim != 2:
        raise UnsupportedError(
            f"attention_mask has shape {tuple(padding.shape)}; dualpath takes only a "
            "(batch, tokens) padding mask"
        )
    chunk = getattr(config, "attention_chunk_size", None)
    if chunk is not None and chunk == local_size and tokens > chunk:
        raise UnsupportedError(
            f"attention_chunk_size is {chunk} and there are {tokens} tokens, but dualpath does "
            "not support chunked attention"
        )


def _sees(mask_function: MaskFunction, batch: int, queries: Tensor, keys: Tensor) -> Tensor:
    """The model's own mask along one diagonal, as `(B, len(queries))`."""
    entries = torch.arange(batch, device=queries.device)[:, None]
    head = queries.new_zeros(1, 1)
    return mask_function(entries, head, queries[None], keys[None]).expand(batch, -1)


def _window_of(padding: Tensor, first: int, count: int) -> Tensor:
    """A static cache has more slots than the padding mask has columns."""
    columns = padding[:, first : first + count]
    return torch.nn.functional.pad(columns, (0, count - columns.shape[1]))


def _rows(real: Tensor) -> Rows:
    slots = torch.arange(real.shape[1], device=real.device).expand_as(real)
    so_far, lengths = real.cumsum(1), real.sum(1)
    places = torch.where(real, so_far - 1, lengths[:, None] + slots - so_far)
    return Rows(lengths, torch.zeros_like(places).scatter(1, places, slots), places)


def _assert_window_spans_no_gap(real: Tensor, width: int) -> None:
    """Closing a gap would pull keys into the window, unless it already holds the whole row."""
    so_far, lengths = real.cumsum(1), real.sum(1)
    spans = (real | ((so_far > 0) & (so_far < lengths[:, None]))).sum(1)
    torch._assert_async(
        ((spans == lengths) | (spans <= width)).all(),
        "dualpath does not support a sliding window over padding between tokens; to generate, "
        "pad on the left",
    )
