"""With key ranges: which queries see each key tile. `specs.attention_backward` has the layout."""

from dataclasses import dataclass

import cutlass
from cutlass import Boolean, Int32, Int64, cute

from dualpath.cute_kernels.attention.common import mask, padding
from dualpath.cute_kernels.attention.common.arguments import Arguments
from dualpath.cute_kernels.attention.common.backward import arguments
from dualpath.cute_kernels.attention.common.metadata import Metadata
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide, divide_up


@dataclass(frozen=True)
class Hulls:
    args: Arguments
    tile_keys: int

    def first_of(self, sequence: Int32, first_key_row: Int32) -> Int32:
        """Returns the entry of a sequence's first key tile."""
        return divide(first_key_row, self.tile_keys) + sequence

    def queries(self, entry: Int32, q_length: Int32) -> mask.KeyRange:
        words = Metadata.of(self.args).hulls()
        first = q_length - words[2 * entry]
        return mask.KeyRange(first, cutlass.max(words[2 * entry + 1] - first, 0))

    @cute.jit
    def add_query(self, row: Int32) -> None:
        """Only a query that sees a tile while its neighbour doesn't can end that tile's hull."""
        metadata = Metadata.of(self.args)
        sequence = padding.sequence_of(metadata, padding.KEY_SIDE, row)
        span = metadata.span(sequence).load()
        token, q_length = row - span[arguments.QUERY_START], span[arguments.QUERY_LENGTH]
        if (token >= 0) & (token < q_length):
            own = self._key_tiles(sequence, span, token)
            first_entry = self.first_of(sequence, span[arguments.KEY_START])
            words = metadata.hulls().iterator.toint() + Int64(8 * first_entry)
            _raise_words(words, own, self._key_tiles(sequence, span, token - 1), q_length - token)
            _raise_words(words + 4, own, self._key_tiles(sequence, span, token + 1), token + 1)

    def _key_tiles(self, sequence: Int32, span: cute.TensorSSA, token: Int32) -> mask.Bounds:
        """A token outside its sequence sees none."""
        args = self.args
        q_length, k_length = span[arguments.QUERY_LENGTH], span[arguments.KEY_LENGTH]
        entry, inside = args.problem.dense * sequence, Boolean((token >= 0) & (token < q_length))
        row = span[arguments.QUERY_START] - entry * args.queries.rows + ptx.select(inside, token, 0)
        diagonal = mask.diagonal(args.problem, token, q_length, k_length)
        first, end = mask.within_window(
            args.problem, mask.given_range(args, entry, row), diagonal, k_length
        )
        tiles = divide(first, self.tile_keys), divide_up(end, self.tile_keys)
        return mask.Bounds(*(ptx.select(inside & (first < end), tile, 0) for tile in tiles))


@cute.jit
def _raise_words(words: Int64, own: mask.Bounds, neighbours: mask.Bounds, value: Int32) -> None:
    for tile in cutlass.range(own.first, cutlass.min(own.end, neighbours.first), unroll=1):
        ptx.red_max(words + Int64(8 * tile), value)
    for tile in cutlass.range(cutlass.max(own.first, neighbours.end), own.end, unroll=1):
        ptx.red_max(words + Int64(8 * tile), value)
