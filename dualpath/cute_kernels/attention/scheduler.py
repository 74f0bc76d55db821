"""Claims units from the metadata's counters, and hands them to the other warps of the block."""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32, Uint32, cute

from dualpath.cute_kernels.attention.arguments import Arguments
from dualpath.cute_kernels.attention.mask import visible_keys
from dualpath.cute_kernels.attention.metadata import Metadata
from dualpath.cute_kernels.ring import Ring
from dualpath.specs import attention_metadata as layout


class Unit(NamedTuple):
    """One tile of queries and all the keys it sees. Rows count from the start of `entry`."""

    tokens: Int32  # 0: there is no more work
    keys: Int32
    diagonal: Int32  # of the first token, counted from `k_row`
    entry: Int32  # the dense batch index; 0 when packed
    q_row: Int32
    head: Int32  # the first of the packed heads
    k_row: Int32
    kv_head: Int32


class Cursor(NamedTuple):
    """A block's place in the queues. Claims only grow, so the search never goes back."""

    queues_drained: Int32
    position: Int32


def _divide(a: Int32, b: Int32) -> Int32:
    return Int32(Uint32(a) // Uint32(b))


@dataclass(frozen=True)
class Scheduler:
    """Every method is called by one whole warp."""

    args: Arguments
    metadata: Metadata
    tile_tokens: int
    packed_heads: int
    keys_in_cache: int  # how many rows of K and V may be in use at once and stay in L2

    @cute.jit
    def claim(self, cursor: Cursor) -> tuple[Unit, Cursor]:
        words = self.metadata.words
        drained, position = cursor
        preferred = Int32(cute.arch.block_idx()[0] % 8 < layout.MEMORY_BLOCKS_IN_8)
        index = Int32(-1)
        while (index < 0) & (drained < layout.QUEUES):
            queue = preferred ^ drained
            end, first = words[layout.QUEUE_END + queue], words[layout.QUEUE_FIRST + queue]
            if cute.arch.lane_idx() == 0:
                counter = words.iterator + (layout.NEXT_UNIT + queue)
                index = cute.arch.atomic_add(counter, Int32(1), sem="relaxed", scope="gpu")
            index = cute.arch.shuffle_sync(index, 0)
            position = cutlass.max(position, first)
            if index >= end:
                index, position = Int32(-1), Int32(0)
                drained += 1
        unit = Unit(*[Int32(0)] * len(Unit._fields))
        if index >= 0:
            position, sequence, end = self._locate(index, position)
            unit = self._describe(sequence, end - 1 - index)
        return unit, Cursor(drained, position)

    @cute.jit
    def _locate(self, index: Int32, position: Int32) -> tuple[Int32, Int32, Int32]:
        """(position, sequence, end of its units) for unit `index`, 32 candidates at a time."""
        order, unit_ends = self.metadata.order(), self.metadata.unit_ends()
        passed, sequence, end = Int32(32), Int32(0), Int32(0)
        while passed == 32:
            candidate = cutlass.min(position + cute.arch.lane_idx(), self.metadata.batch - 1)
            sequence, end = order[candidate], unit_ends[candidate]
            passed = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(end <= index)))
            position += passed
        return position, *(cute.arch.shuffle_sync(value, passed) for value in (sequence, end))

    def _describe(self, sequence: Int32, units_after: Int32) -> Unit:
        """Within a sequence, heads go in sections that fit L2, and a section's last rows first."""
        problem = self.args.problem
        span = self.metadata.span(sequence).load()
        q_length, k_length = span[layout.Q_LENGTH], span[layout.K_LENGTH]
        tiles = _divide(q_length + (self.tile_tokens - 1), self.tile_tokens)
        group = _divide(problem.heads_q, problem.heads_kv)
        all_packs = _divide(problem.heads_q, self.packed_heads)

        # Counting from the end leaves the odd-sized section first, away from the grid's tail.
        kv_heads = cutlass.min(_divide(self.keys_in_cache, k_length + 1), problem.heads_kv)
        section_packs = cutlass.max(kv_heads, 1) * _divide(group, self.packed_heads)
        first_pack = _divide(units_after, section_packs * tiles) * section_packs
        packs = cutlass.min(section_packs, all_packs - first_pack)
        in_section = units_after - first_pack * tiles
        tile = _divide(in_section, packs)
        head = (first_pack + in_section - tile * packs) * self.packed_heads

        token = tile * self.tile_tokens
        tokens = cutlass.min(q_length - token, self.tile_tokens)
        diagonal = token + problem.bottom_right * (k_length - q_length)
        first_key, keys = visible_keys(problem, diagonal, tokens, k_length)
        entry = problem.dense * sequence
        return Unit(
            tokens=tokens,
            keys=keys,
            diagonal=diagonal - first_key,
            entry=entry,
            q_row=span[layout.Q_START] - entry * self.args.queries.rows + token,
            head=head,
            k_row=span[layout.K_START] - entry * self.args.keys.rows + first_key,
            kv_head=_divide(head, group),
        )


@dataclass(frozen=True)
class UnitRing:
    """Units in shared memory. A reader may read one again until it releases it."""

    ring: Ring
    records: cute.Tensor  # (field, slot)

    @cute.jit
    def publish(self, item: Int32, unit: Unit) -> None:
        self.ring.wait_empty(item)
        with cute.arch.elect_one():
            for field in cutlass.range_constexpr(len(unit)):
                self.records[field, self.ring.slot(item)] = unit[field]
            cute.arch.mbarrier_arrive(self.ring.full_barrier(item))

    def receive(self, item: Int32) -> Unit:
        self.ring.wait_full(item)
        return self.read(item)

    def read(self, item: Int32) -> Unit:
        record = self.records[None, self.ring.slot(item)].load()
        unit = Unit(*(record[field] for field in range(len(Unit._fields))))
        # These two steer loops. Known to be uniform, they keep ring positions in uniform registers.
        uniform = cute.arch.make_warp_uniform
        return unit._replace(tokens=uniform(unit.tokens), keys=uniform(unit.keys))

    def release(self, item: Int32) -> None:
        cute.arch.sync_warp()
        self.ring.release(item)
