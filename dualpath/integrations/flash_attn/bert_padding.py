"""`flash_attn.bert_padding`: moves tokens between padded and packed batches, with gradients.

The size of a packed batch depends on the mask's values, so the two `unpad` functions wait for the
device, as flash-attn's do.
"""

import torch
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows at `indices`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows at `indices`, and `input` itself."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows, which are `values` at `indices` and 0 elsewhere."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    padded = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return padded.unflatten(0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of `(B, S, ...)` that either `(B, S)` mask marks.

    Returns them, their indices in the flattened batch, `cu_seqlens`, the longest length, and how
    many tokens of each sequence `attention_mask` marks.
    """
    used = attention_mask != 0
    held = used if unused_mask is None else used | (unused_mask != 0)
    return *_pack(hidden_states, held, held.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """As `unpad_input` without its last result, for rows that hold several sequences.

    A row of `attention_mask_in_length` lists the lengths of its sequences, and then zeros.
    """
    lengths = attention_mask_in_length
    held = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _pack(hidden_states, held, lengths[lengths != 0])


def _pack(padded: Tensor, held: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if held.shape != padded.shape[:2]:
        raise ValueError(
            f"the mask has shape {tuple(held.shape)}; it must be {tuple(padded.shape[:2])}: one "
            "entry for each token of hidden_states"
        )
    (indices,) = held.flatten().nonzero(as_tuple=True)
    lengths = torch.nn.functional.pad(lengths, (1, 0))
    packed = index_first_axis(padded.flatten(0, 1), indices)
    return packed, indices, lengths.cumsum(0, dtype=torch.int32), int(lengths.max())
