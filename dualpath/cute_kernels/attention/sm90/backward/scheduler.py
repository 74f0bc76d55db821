"""Backward units: a tile of keys, and the query tiles of every head that see it."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32

from dualpath.cute_kernels.attention.common.mask import visible_keys
from dualpath.cute_kernels.attention.common.metadata import Metadata
from dualpath.cute_kernels.attention.common.scheduler import tile_and_pack
from dualpath.cute_kernels.attention.sm90.backward import arguments
from dualpath.cute_kernels.attention.sm90.backward.arguments import BackwardArguments
from dualpath.cute_kernels.attention.sm90.backward.config import BackwardConfig
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.specs.attention_metadata import L2_BYTES_IN_USE


class Unit(NamedTuple):
    """Rows count from the start of `entry`, and query tiles from the start of the sequence."""

    keys: Int32  # 0: there is no more work
    steps: Int32
    last_tile: Int32  # steps go from here downwards, through every pack of heads at each tile
    diagonal: Int32  # the query token on the first key's diagonal
    entry: Int32
    k_row: Int32
    head: Int32  # of dK and dV
    kv_head: Int32
    q_row: Int32  # the sequence's first
    q_length: Int32
    q_start: Int32  # `q_row`, counted through the whole buffer
    key_tile: Int32


class Step(NamedTuple):
    tile: Int32
    pack: Int32  # among those of the unit's KV head


@dataclass(frozen=True)
class Schedule:
    config: BackwardConfig
    args: BackwardArguments
    packs: Int32  # per KV head

    @staticmethod
    def of(config: BackwardConfig, args: BackwardArguments) -> "Schedule":
        problem = args.forward.problem
        return Schedule(
            config, args, divide(problem.heads_q, problem.heads_kv * config.packed_heads)
        )

    def describe(self, sequence: Int32, units_after: Int32) -> Unit:
        """Key tiles are claimed in ascending order, so a unit only ever waits for a running one."""
        config, parts, transposed = self.config, self.args.parts, arguments.transposed(self.args)
        span = Metadata.of(transposed).span(sequence).load()
        k_length, q_length = span[arguments.KEY_LENGTH], span[arguments.QUERY_LENGTH]
        problem = transposed.problem

        # Of Q, dO and the sums of dQ.
        row_bytes = 128 * (3 * config.panels + config.panels_v) * config.packed_heads
        rows = cutlass.min(q_length, problem.left + problem.right + config.tile_keys) + 1
        cached_heads = divide(divide(Int32(L2_BYTES_IN_USE // row_bytes), rows), self.packs)
        section = cutlass.min(cutlass.max(cached_heads, 1), self.args.forward.problem.heads_kv)
        key_tiles = divide(k_length + (config.tile_keys - 1), config.tile_keys)
        tiles_after, head = tile_and_pack(units_after, key_tiles, section * parts, problem.heads_q)
        key_tile, kv_head = key_tiles - 1 - tiles_after, divide(head, parts)

        key = key_tile * config.tile_keys
        keys = cutlass.min(k_length - key, config.tile_keys)
        diagonal = key + problem.bottom_right * (q_length - k_length)
        first, count = visible_keys(problem, diagonal, keys, q_length)
        begin = divide(first, config.tile_tokens)
        end = ptx.select(count > 0, divide(first + count - 1, config.tile_tokens) + 1, begin)
        share = divide(end - begin + parts - 1, parts)
        begin = cutlass.min(begin + (head - kv_head * parts) * share, end)
        end = cutlass.min(begin + share, end)
        entry = problem.dense * sequence
        return Unit(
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

    def pack(self, unit: Unit, step: Step) -> Int32:
        return unit.kv_head * self.packs + step.pack

    def token(self, step: Step) -> Int32:
        return step.tile * self.config.tile_tokens

    def live_rows(self, unit: Unit, step: Step) -> Int32:
        tokens = cutlass.min(unit.q_length - self.token(step), self.config.tile_tokens)
        return tokens * self.config.packed_heads

    def turn(self, unit: Unit, step: Step) -> Int32:
        """How many earlier key tiles have this query tile among their steps."""
        config = self.config
        from_this_tile = self.token(step) - unit.diagonal
        first_key = (
            unit.key_tile * config.tile_keys + from_this_tile - self.args.forward.problem.left
        )
        return unit.key_tile - divide(cutlass.max(first_key, 0), config.tile_keys)
