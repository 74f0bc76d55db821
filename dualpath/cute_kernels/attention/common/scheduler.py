"""Claims units from the metadata's counters, and hands them to the other warps of the block."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, cute

from dualpath.cute_kernels.attention.common.arguments import Arguments, Scaling, descale_address
from dualpath.cute_kernels.attention.common.mask import visible_keys
from dualpath.cute_kernels.attention.common.metadata import Metadata
from dualpath.cute_kernels.attention.common.packing import Packing
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.common.pipeline import Pipeline
from dualpath.cute_kernels.jit.placeholders import placeholder
from dualpath.specs import attention_metadata as layout
from dualpath.specs import sequence_scales
from dualpath.specs.buffers import round_up


class Unit(NamedTuple):
    """One tile of queries and the keys it sees, or a piece of them. Rows count within `entry`."""

    tokens: Int32  # 0: there is no more work
    keys: Int32
    diagonal: Int32  # of the first token, counted from `k_row`
    heads: Int32  # in its pack
    entry: Int32  # the dense batch index; 0 when packed
    q_row: Int32
    head: Int32  # the first of the pack
    k_row: Int32
    kv_head: Int32
    sequence: Int32
    splits: Int32
    piece: Int32
    first_piece: Int32
    logit_descale: Int32  # the bits of two floats, for FP8
    value_descale: Int32
    q_scale_row: Int32  # `q_row` and `k_row` among the padded rows of MXFP8 scales
    k_scale_row: Int32


class Cursor(NamedTuple):
    """A block's place in the queues. Claims only grow, so the search never goes back."""

    queues_drained: Int32
    position: Int32


@cute.jit
def claim(
    metadata: Metadata, cursor: Cursor, record: cutlass.Constexpr, describe: cutlass.Constexpr
) -> tuple[Any, Cursor]:
    """For one whole warp: `describe(sequence, units after this one in it)`, or a `record` of 0s."""
    words = metadata.words
    drained, position = cursor
    preferred = Int32(cute.arch.block_idx()[0] % 8 < layout.MEMORY_BLOCKS_IN_8)
    index = Int32(-1)
    while (index < 0) & (drained < layout.QUEUES):
        queue = preferred ^ drained
        if cute.arch.lane_idx() == 0:
            counter = words.iterator + (layout.NEXT_WORK_TILE + queue)
            index = cute.arch.atomic_add(counter, Int32(1), sem="relaxed", scope="gpu")
        end, first = words[layout.QUEUE_END + queue], words[layout.QUEUE_FIRST + queue]
        index = cute.arch.shuffle_sync(index, 0)
        position = cutlass.max(position, first)
        if index >= end:
            index, position = Int32(-1), Int32(0)
            drained += 1
    unit = placeholder(record)
    if index >= 0:
        position, sequence, end = _locate(metadata, index, position)
        unit = describe(sequence, end - 1 - index)
    return unit, Cursor(drained, position)


@cute.jit
def _locate(metadata: Metadata, index: Int32, position: Int32) -> tuple[Int32, Int32, Int32]:
    """(position, sequence, end of its units) for unit `index`, 32 candidates at a time."""
    order, unit_ends = metadata.order(), metadata.unit_ends()
    passed, sequence, end = Int32(32), Int32(0), Int32(0)
    while passed == 32:
        candidate = cutlass.min(position + cute.arch.lane_idx(), metadata.batch - 1)
        sequence, end = order[candidate], unit_ends[candidate]
        # The next few claims will be among these. With short sequences, claims set the pace.
        ptx.prefetch_l1(metadata.span(sequence).iterator.toint())
        passed = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(end <= index)))
        position += passed
    return position, *(cute.arch.shuffle_sync(value, passed) for value in (sequence, end))


def tile_and_pack(
    units_after: Int32, tiles: Int32, section_packs: Int32, all_packs: Int32
) -> tuple[Int32, Int32]:
    """Packs of heads go in sections, and within a section the highest tile is claimed first."""
    # Counting from the end leaves the odd-sized section first, away from the grid's tail.
    first_pack = divide(units_after, section_packs * tiles) * section_packs
    packs = cutlass.min(section_packs, all_packs - first_pack)
    in_section = units_after - first_pack * tiles
    tile = divide(in_section, packs)
    return tile, first_pack + in_section - tile * packs


@dataclass(frozen=True)
class Schedule:
    args: Arguments
    packing: Packing
    keys_in_cache: int  # how many rows of K and V may be in use at once and stay in L2
    tile_keys: int
    key_alignment: int  # a unit's first key is a multiple of this within its sequence
    descales: Scaling | None  # if they are per tensor or head
    microscaled: bool

    @cute.jit
    def describe(self, sequence: Int32, units_after: Int32) -> Unit:
        span = Metadata.of(self.args).span(sequence).load()
        splits, whole_units_after = span[layout.SPLITS], units_after
        if splits > 1:
            whole_units_after = divide(units_after, splits)
        unit = self._whole_unit(sequence, span, whole_units_after)
        if splits > 1:
            unit = self._piece(unit, units_after, units_after - whole_units_after * splits)
        return unit

    def _whole_unit(self, sequence: Int32, span: Any, units_after: Int32) -> Unit:
        """Within a sequence, heads go in sections that fit L2, and a section's last rows first."""
        problem, packing = self.args.problem, self.packing
        q_length, k_length = span[layout.Q_LENGTH], span[layout.K_LENGTH]
        heads = packing.choose(problem, q_length, k_length)
        tiles, tile_tokens = packing.tiles(q_length, heads), packing.tokens(heads)
        group = divide(problem.heads_q, problem.heads_kv)
        all_packs = packing.packs(problem.heads_q, heads)

        kv_heads = cutlass.min(divide(self.keys_in_cache, k_length + 1), problem.heads_kv)
        section_packs = cutlass.max(kv_heads, 1) * packing.packs(group, heads)
        tile, pack = tile_and_pack(units_after, tiles, section_packs, all_packs)
        head = pack * heads
        kv_head = divide(head, group)

        token = tile * tile_tokens
        tokens = cutlass.min(q_length - token, tile_tokens)
        diagonal = token + problem.bottom_right * (k_length - q_length)
        first_key, keys = visible_keys(problem, diagonal, tokens, k_length)
        lead = ptx.select(keys > 0, first_key & (self.key_alignment - 1), 0)
        first_key, keys = first_key - lead, keys + lead
        logit_descale, value_descale = self._descales(sequence, kv_head, keys)
        entry = problem.dense * sequence
        return Unit(
            tokens=tokens,
            keys=keys,
            diagonal=diagonal - first_key,
            heads=Int32(heads),
            entry=entry,
            q_row=span[layout.Q_START] - entry * self.args.queries.rows + token,
            head=head,
            k_row=span[layout.K_START] - entry * self.args.keys.rows + first_key,
            kv_head=kv_head,
            sequence=sequence,
            splits=span[layout.SPLITS],
            piece=span[layout.FIRST_SPLIT],
            first_piece=span[layout.FIRST_SPLIT],
            logit_descale=logit_descale,
            value_descale=value_descale,
            q_scale_row=self._scale_row(span[layout.Q_SCALE_TILE], token),
            k_scale_row=self._scale_row(span[layout.K_SCALE_TILE], first_key),
        )

    def _piece(self, whole: Unit, pieces_after: Int32, parts_after: Int32) -> Unit:
        """An even share of the key tiles. `pieces_after` counts through the sequence."""
        part, tiles = whole.splits - 1 - parts_after, cute.ceil_div(whole.keys, self.tile_keys)
        begin, end = (divide(tiles * i, whole.splits) * self.tile_keys for i in (part, part + 1))
        pieces = self.packing.packs(self.args.problem.heads_q, whole.heads) * whole.splits
        piece = whole.piece + pieces - 1 - pieces_after
        return whole._replace(
            keys=cutlass.min(end, whole.keys) - begin,
            diagonal=whole.diagonal - begin,
            k_row=whole.k_row + begin,
            piece=piece,
            first_piece=piece - part,
            k_scale_row=whole.k_scale_row + begin * self.microscaled,
        )

    def _scale_row(self, tile: Int32, row: Int32) -> Int32:
        return tile * sequence_scales.TILE + row if self.microscaled else Int32(0)

    def _descales(self, sequence: Int32, kv_head: Int32, keys: Int32) -> tuple[Int32, Int32]:
        """Those of a sequence without keys may be NaN, and are not read."""
        if self.descales is None:
            return Int32(0), Int32(0)
        q, k, v = (
            ptx.load_if(keys > 0, descale_address(descale, sequence, kv_head), 4)[0]
            for descale in self.descales[:3]
        )
        return ptx.reinterpret(ptx.reinterpret(q, Float32) * ptx.reinterpret(k, Float32), Int32), v


@dataclass(frozen=True)
class UnitRing:
    """Units in shared memory. A reader may read one again until it releases it."""

    pipeline: Pipeline
    record: Any  # a named tuple of Int32, whose first two fields steer loops
    records: cute.Tensor  # (field, slot)

    @staticmethod
    def allocate(shared: Any, record: Any, slots: int) -> "UnitRing":
        fields = len(record._fields)
        records = cute.make_layout((fields, slots), stride=(1, round_up(fields, 4)))
        pipeline = Pipeline.allocate(shared, slots)
        return UnitRing(pipeline, record, shared.allocate_tensor(Int32, records, byte_alignment=16))

    @cute.jit
    def send(self, item: Int32, unit: Any) -> None:
        self.pipeline.producer_acquire(item)
        with cute.arch.elect_one():
            for field in cutlass.range_constexpr(len(unit)):
                self.records[field, self.pipeline.stage(item)] = unit[field]
            cute.arch.mbarrier_arrive(self.pipeline.full_barrier(item))

    @cute.jit
    def for_each(self, handle: cutlass.Constexpr, counts: Any) -> None:
        """Runs `counts = handle(unit, counts)` on every unit, for a warp that reads each once."""
        item = Int32(0)
        unit = self.receive(item)
        while unit[0] > 0:
            self.release(item)
            counts = handle(unit, counts)
            item += 1
            unit = self.receive(item)

    def receive(self, item: Int32) -> Any:
        self.pipeline.consumer_wait(item)
        return self.read(item)

    def read(self, item: Int32) -> Any:
        loaded = self.records[None, self.pipeline.stage(item)].load()
        fields = [loaded[field] for field in range(len(self.record._fields))]
        # Known to be uniform, loop bounds keep ring positions in uniform registers.
        return self.record(*map(cute.arch.make_warp_uniform, fields[:2]), *fields[2:])

    def release(self, item: Int32) -> None:
        cute.arch.sync_warp()
        self.pipeline.consumer_release(item)
