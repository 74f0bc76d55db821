"""The backward work tiles: a tile of keys, with the query tiles of every head that sees it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import cutlass
from cutlass import Int32, cute

from dualpath.cute_kernels.attention.common import mask
from dualpath.cute_kernels.attention.common.backward import arguments
from dualpath.cute_kernels.attention.common.backward.arguments import BackwardArguments
from dualpath.cute_kernels.attention.common.backward.config import CommonConfig
from dualpath.cute_kernels.attention.common.backward.hulls import Hulls
from dualpath.cute_kernels.attention.common.metadata import Metadata
from dualpath.cute_kernels.attention.common.scheduler import tile_and_pack
from dualpath.cute_kernels.attention.common.score_tile import TransposedScoreTile
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.specs import attention_metadata as layout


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
    k_position: Int32  # `k_row`, counted from the start of the sequence.
    k_length: Int32
    # The rest are set only for the features that need them.
    sequence: Int32
    first_hull: Int32
    dropout_key: Int32
    dropout_salt: Int32


class Step(NamedTuple):
    tile: Int32
    pack: Int32  # The index among the packs of the work tile's KV head.


@dataclass(frozen=True)
class TileScheduler:
    config: CommonConfig
    args: BackwardArguments
    packs: Int32  # Packs of query heads per KV head.

    @staticmethod
    def of(config: CommonConfig, args: BackwardArguments) -> "TileScheduler":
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
        cached_heads = divide(divide(Int32(layout.L2_BYTES_IN_USE // row_bytes), rows), self.packs)
        section = cutlass.min(cutlass.max(cached_heads, 1), self.args.forward.problem.heads_kv)
        key_tiles = divide(k_length + (config.tile_keys - 1), config.tile_keys)
        tiles_after, head = tile_and_pack(
            work_tiles_after, key_tiles, section * parts, problem.heads_q
        )
        key_tile, kv_head = key_tiles - 1 - tiles_after, divide(head, parts)

        key = key_tile * config.tile_keys
        keys = cutlass.min(k_length - key, config.tile_keys)
        diagonal = mask.diagonal(problem, key, k_length, q_length)
        queries = mask.key_range(problem, diagonal, keys, q_length)
        features, first_hull = config.features, Int32(0)
        if features.key_ranges:
            first_hull = self._hulls.first_of(sequence, span[arguments.KEY_START])
            queries = self._hulls.queries(first_hull + key_tile, q_length)
        begin, end = self._query_tiles(queries)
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
            k_position=key,
            k_length=k_length,
            sequence=sequence * features.alibi,
            first_hull=first_hull,
            dropout_key=span[layout.DROPOUT_KEY] * features.dropout,
            dropout_salt=span[layout.DROPOUT_SALT] * features.dropout,
        )

    @property
    def _hulls(self) -> Hulls:
        return Hulls(self.args.forward, self.config.tile_keys)

    def _query_tiles(self, queries: mask.KeyRange) -> tuple[Int32, Int32]:
        (first, count), tokens = queries, self.config.tile_tokens
        begin = divide(first, tokens)
        return begin, ptx.select(count > 0, divide(first + count - 1, tokens) + 1, begin)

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

    def score_tile(self, work: WorkTile, step: Step, first_key: Int32) -> TransposedScoreTile:
        """Locates the scores of 16 keys in this step."""
        config = self.config
        tile = TransposedScoreTile(
            work,
            first_key,
            first_token=self.token(step),
            first_head=self.pack(work, step) * config.packed_heads,
            tokens=config.tile_tokens,
            heads=config.packed_heads,
        )
        if not config.features.key_ranges:
            return tile
        return replace(tile, in_ranges=mask.rows_in_ranges(self.args.forward, tile))

    def predecessors(self, work: WorkTile, step: Step) -> Int32:
        """Returns how many earlier key tiles have this query tile among their steps."""
        config, key_tile = self.config, divide(work.k_position, self.config.tile_keys)
        if config.features.key_ranges:
            return self._count_hulls(work, step, key_tile)
        diagonal = work.k_position + self.token(step) - work.diagonal
        first_key = mask.first_key(self.args.forward.problem, diagonal)
        return key_tile - divide(first_key, config.tile_keys)

    def key_tiles(self, work: WorkTile, step: Step) -> Int32:
        """Returns how many key tiles have this query tile among their steps, without ranges."""
        config, size = self.config, self.config.tile_keys
        diagonal = work.k_position + self.token(step) - work.diagonal
        tokens = cutlass.min(work.q_length - self.token(step), config.tile_tokens)
        first, keys = mask.key_range(self.args.forward.problem, diagonal, tokens, work.k_length)
        return divide(first + keys - 1, size) - divide(first, size) + 1

    @cute.jit
    def _count_hulls(self, work: WorkTile, step: Step, key_tiles: Int32) -> Int32:
        """A whole warp calls this."""
        count = Int32(0)
        for base in cutlass.range(0, key_tiles, 32, unroll=1):
            key_tile = cutlass.min(base + cute.arch.lane_idx(), key_tiles)
            queries = self._hulls.queries(work.first_hull + key_tile, work.q_length)
            begin, end = self._query_tiles(queries)
            has_it = (key_tile < key_tiles) & (begin <= step.tile) & (step.tile < end)
            count += Int32(cute.arch.popc(cute.arch.vote_ballot_sync(has_it)))
        return count
