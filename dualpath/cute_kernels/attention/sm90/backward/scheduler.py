"""The backward work tiles: a tile of keys, with the query tiles of every head that sees it."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32

from dualpath.cute_kernels.attention.common import mask
from dualpath.cute_kernels.attention.common.metadata import Metadata
from dualpath.cute_kernels.attention.common.scheduler import tile_and_pack
from dualpath.cute_kernels.attention.sm90.backward import arguments
from dualpath.cute_kernels.attention.sm90.backward.arguments import BackwardArguments
from dualpath.cute_kernels.attention.sm90.backward.config import BackwardConfig
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.specs.attention_metadata import L2_BYTES_IN_USE


class WorkTile(NamedTuple):
    """Rows count from the start of `entry`, and query tiles from the start of the sequence."""

    keys: Int32  # Keys, or 0 when there is no more work.
    steps: Int32
    last_tile: Int32  # Steps go down from this query tile, through every pack of heads at each.
    diagonal: Int32  # The query token on the first key's diagonal.
    entry: Int32
    k_row: Int32
    head: Int32  # The head of dK and dV.
    kv_head: Int32
    q_row: Int32  # The sequence's first query row.
    q_length: Int32
    q_start: Int32  # `q_row` as an index into the whole buffer.
    key_tile: Int32


class Step(NamedTuple):
    tile: Int32
    pack: Int32  # The index among the packs of the work tile's KV head.


@dataclass(frozen=True)
class TileScheduler:
    config: BackwardConfig
    args: BackwardArguments
    packs: Int32  # Packs of query heads per KV head.

    @staticmethod
    def of(config: BackwardConfig, args: BackwardArguments) -> "TileScheduler":
        problem = args.forward.problem
        return TileScheduler(
            config, args, divide(problem.heads_q, problem.heads_kv * config.packed_heads)
        )

    def describe(self, sequence: Int32, work_tiles_after: Int32) -> WorkTile:
        """Key tiles are claimed in ascending order, so a block only waits for a running one."""
        config, parts, transposed = self.config, self.args.parts, arguments.transposed(self.args)
        span = Metadata.of(transposed).span(sequence).load()
        k_length, q_length = span[arguments.KEY_LENGTH], span[arguments.QUERY_LENGTH]
        problem = transposed.problem

        # This counts Q, dO and the dQ accumulator.
        row_bytes = 128 * (3 * config.panels + config.panels_v) * config.packed_heads
        rows = mask.max_keys(problem, config.tile_keys, q_length) + 1
        cached_heads = divide(divide(Int32(L2_BYTES_IN_USE // row_bytes), rows), self.packs)
        section = cutlass.min(cutlass.max(cached_heads, 1), self.args.forward.problem.heads_kv)
        key_tiles = divide(k_length + (config.tile_keys - 1), config.tile_keys)
        tiles_after, head = tile_and_pack(
            work_tiles_after, key_tiles, section * parts, problem.heads_q
        )
        key_tile, kv_head = key_tiles - 1 - tiles_after, divide(head, parts)

        key = key_tile * config.tile_keys
        keys = cutlass.min(k_length - key, config.tile_keys)
        diagonal = mask.diagonal(problem, key, k_length, q_length)
        first, count = mask.key_range(problem, diagonal, keys, q_length)
        begin = divide(first, config.tile_tokens)
        end = ptx.select(count > 0, divide(first + count - 1, config.tile_tokens) + 1, begin)
        tiles_per_part = divide(end - begin + parts - 1, parts)
        begin = cutlass.min(begin + (head - kv_head * parts) * tiles_per_part, end)
        end = cutlass.min(begin + tiles_per_part, end)
        entry = problem.dense * sequence
        return WorkTile(
            keys=keys,
            steps=(end - begin) * self.packs,
            last_tile=end - 1,
            diagonal=diagonal,
            entry=entry,
            k_row=span[arguments.KEY_START] - entry * transposed.queries.rows + key,
            head=head,
            kv_head=kv_head,
            q_row=span[arguments.QUERY_START] - entry * transposed.keys.rows,
            q_length=q_length,
            q_start=span[arguments.QUERY_START],
            key_tile=key_tile,
        )

    def following(self, step: Step) -> Step:
        wraps = step.pack + 1 == self.packs
        return Step(step.tile - Int32(wraps), ptx.select(wraps, Int32(0), step.pack + 1))

    def pack(self, work: WorkTile, step: Step) -> Int32:
        return work.kv_head * self.packs + step.pack

    def token(self, step: Step) -> Int32:
        return step.tile * self.config.tile_tokens

    def live_rows(self, work: WorkTile, step: Step) -> Int32:
        tokens = cutlass.min(work.q_length - self.token(step), self.config.tile_tokens)
        return tokens * self.config.packed_heads

    def predecessors(self, work: WorkTile, step: Step) -> Int32:
        """Returns how many earlier key tiles have this query tile among their steps."""
        config = self.config
        from_this_tile = self.token(step) - work.diagonal
        diagonal = work.key_tile * config.tile_keys + from_this_tile
        first_key = mask.first_key(self.args.forward.problem, diagonal)
        return work.key_tile - divide(first_key, config.tile_keys)
