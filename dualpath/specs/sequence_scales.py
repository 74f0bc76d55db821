"""The scales of MXFP8 attention operands, and the call that makes them.

Scales are `(heads, tiles, 512 * panels)` bytes. Every sequence starts a new *tile* of 128 tokens,
and a *panel* is 128 features. Of the 512 bytes of a tile and a panel, byte
`16 * (line % 32) + 4 * (line // 32) + block` scales one block of 32 along one line. For Q and K a
line is a token and its blocks run along the features. For V it is the other way round.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dualpath.formats import MXFP8, encoding_of
from dualpath.runtime.tracing import maximum, minimum
from dualpath.specs.attention import total_rows
from dualpath.specs.buffers import ceil_div
from dualpath.specs.encoding import Encoding

BLOCK = 32
TILE = 128
ATOM_BYTES = 512


class SequencesCall(NamedTuple):
    """The fields are the arguments of `dualpath.quantize_sequences`, which describes them."""

    x: Tensor
    operand: str
    cu_seqlens: Tensor | None = None
    seqlens: Tensor | None = None
    rebase: bool = True
    dtype: torch.dtype = torch.float8_e4m3fn

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def batch(self) -> int:
        if self.cu_seqlens is not None:
            return self.cu_seqlens.shape[0] - 1
        return (self.x if self.dense or self.seqlens is None else self.seqlens).shape[0]

    @property
    def along_tokens(self) -> bool:
        """Whether blocks run along the tokens, as V's do."""
        return self.operand == "v"

    @property
    def dense(self) -> bool:
        return self.x.ndim == 4

    @property
    def encoding(self) -> Encoding:
        return encoding_of(MXFP8(self.dtype))


class SequencesOutputs(NamedTuple):
    """Each is contiguous, and 0 wherever no element of a sequence is."""

    data: Tensor
    scales: Tensor


def scales_shape(operand: Tensor, batch: int) -> tuple[int, int, int]:
    """With this many tiles, no lengths that fit the operand can need more."""
    heads, size = operand.shape[-2:]
    return heads, total_rows(operand) // TILE + batch, (size + TILE - 1) // TILE * ATOM_BYTES


def quantizer_grid(call: SequencesCall, scanned: int, resident_blocks: int) -> int:
    """How many blocks a kernel launches if each reads all the lengths, `scanned` at a time.

    The rows from the start of sequence b to the start of the next are cut into *row tiles* of 128,
    numbered from `start // 128 + b + 1`. Lower numbers cover the rows before the first sequence.
    A work tile is one panel of one head of one row tile. A block takes about one work tile for each
    step of its scan, so that the scans' total cost stays linear in the batch.
    """
    heads, tiles, tile_bytes = scales_shape(call.x, call.batch)
    work_tiles = (tiles + 1) * heads * tile_bytes // ATOM_BYTES
    return minimum(
        work_tiles, maximum(resident_blocks, work_tiles // ceil_div(call.batch, scanned))
    )


def start_outputs(call: SequencesCall, outputs: SequencesOutputs) -> bool:
    """Says whether a kernel has work to do. If not, writes the outputs."""
    if call.batch and call.x.numel():
        return True
    for output in outputs:
        output.view(torch.uint8).zero_()
    return False
