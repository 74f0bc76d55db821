"""Attention's dropout mask, which is the same on every path.

1. A sequence's *key* and *salt* are the first two words of Philox4x32-10, for the key `seed` and
   the counter (offset, as 64 bits; the sequence's place in the batch; 0).
2. Each token has a *word*: the first of Philox2x32-7, for that key and the counter (its position in
   the sequence; salt ^ stream), with the lowest bit set. The keys' stream is 0, and that of query
   head h is h + 1.
3. A probability is kept if the product of its query's word and its key's, as an int32, is at least
   the threshold.

Multiplying by an odd word permutes the odd words, so each row of the mask is independent draws, and
so is each column. An element costs one multiplication, whichever thread holds it. Drawing a block
of elements from one Philox call would tie the mask to one kernel's tiles.
"""

from typing import NamedTuple

KEY_STREAM, FIRST_QUERY_STREAM = 0, 1


class Rate(NamedTuple):
    threshold: int
    keep_scale: float  # It multiplies the probabilities that are kept.


def rate(dropout: float) -> Rate:
    p = float(dropout)
    return Rate(min(round(p * 2**32), 2**32 - 1) - 2**31, 1 / (1 - p) if p < 1 else 0.0)
