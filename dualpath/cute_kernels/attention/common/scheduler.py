"""The dynamic tile scheduler: claims work tiles, and hands them to the block's other warps."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, cute

from dualpath.cute_kernels.attention.common import mask
from dualpath.cute_kernels.attention.common.arguments import (
    Arguments,
    Descale,
    Scaling,
    descale_address,
)
from dualpath.cute_kernels.attention.common.metadata import Metadata
from dualpath.cute_kernels.attention.common.packing import Packing
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.common.pipeline import Pipeline
from dualpath.cute_kernels.jit.placeholders import placeholder
from dualpath.specs import attention_metadata as layout
from dualpath.specs import sequence_scales
from dualpath.specs.attention import Features
from dualpath.specs.buffers import round_up


class WorkTile(NamedTuple):
    """One tile of queries with the keys that it sees, or with one KV split of them.

    Rows count from the start of `entry`.
    """

    tokens: Int32  # Query tokens, or 0 when there is no more work.
    keys: Int32
    diagonal: Int32  # The key on the first token's diagonal, counted from `k_row`.
    heads: Int32  # Query heads in the pack.
    entry: Int32  # The batch index of a dense call, or 0 in a packed one.
    q_row: Int32
    head: Int32  # The first query head of the pack.
    k_row: Int32
    kv_head: Int32
    sequence: Int32
    splits: Int32
    split: Int32  # This KV split's number in the batch.
    first_split: Int32  # The number of the work tile's first KV split.
    logit_descale: Int32  # The bits of two floats, used in FP8.
    value_descale: Int32
    q_scale_row: Int32  # `q_row` and `k_row` among the padded rows of the MXFP8 scales.
    k_scale_row: Int32
    # The rest are set only for the features that need them.
    q_position: Int32  # `q_row` and `k_row`, counted from the start of the sequence.
    k_position: Int32
    shared_first: Int32  # The keys that all the tile's key ranges hold, counted likewise.
    shared_end: Int32
    dropout_key: Int32
    dropout_salt: Int32


class Cursor(NamedTuple):
    """A block's place in the queues. Claims only grow, so the search never goes back."""

    queues_drained: Int32
    position: Int32


@cute.jit
def claim(
    metadata: Metadata, cursor: Cursor, record: cutlass.Constexpr, describe: cutlass.Constexpr
) -> tuple[Any, Cursor]:
    """Claims the next work tile, and returns it with the new cursor. A whole warp calls this.

    The work tile is `describe(sequence, later work tiles in that sequence)`, or a `record` of zeros
    once both queues are empty.
    """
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
    work = placeholder(record)
    if index >= 0:
        position, sequence, end = _locate(metadata, index, position)
        work = describe(sequence, end - 1 - index)
    return work, Cursor(drained, position)


@cute.jit
def _locate(metadata: Metadata, index: Int32, position: Int32) -> tuple[Int32, Int32, Int32]:
    """Finds the sequence of work tile `index`, trying 32 candidates at a time.

    Returns its position in the order, the sequence, and the end of its work tiles.
    """
    order, work_ends = metadata.order(), metadata.work_ends()
    passed, sequence, end = Int32(32), Int32(0), Int32(0)
    while passed == 32:
        candidate = cutlass.min(position + cute.arch.lane_idx(), metadata.batch - 1)
        sequence, end = order[candidate], work_ends[candidate]
        # The next few claims will be among these. With short sequences, claiming is the bottleneck.
        ptx.prefetch_l1(metadata.span(sequence).iterator.toint())
        passed = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(end <= index)))
        position += passed
    return position, *(cute.arch.shuffle_sync(value, passed) for value in (sequence, end))


def tile_and_pack(
    work_tiles_after: Int32, tiles: Int32, section_packs: Int32, all_packs: Int32
) -> tuple[Int32, Int32]:
    """Returns the tile and the pack of heads for a work tile.

    Packs go in sections, and within a section the highest tile is claimed first.
    """
    # Counting from the end leaves the odd-sized section first, away from the grid's tail.
    first_pack = divide(work_tiles_after, section_packs * tiles) * section_packs
    packs = cutlass.min(section_packs, all_packs - first_pack)
    in_section = work_tiles_after - first_pack * tiles
    tile = divide(in_section, packs)
    return tile, first_pack + in_section - tile * packs


@dataclass(frozen=True)
class TileScheduler:
    args: Arguments
    packing: Packing
    keys_in_cache: int  # The most rows of K and V that can be in use at once and stay in L2.
    tile_keys: int
    key_alignment: int  # A work tile's first key is a multiple of this within its sequence.
    descales: Scaling | None  # Present only if they are per tensor or per head.
    microscaled: bool
    features: Features
    has_q_descale: bool = True

    @cute.jit
    def describe(self, sequence: Int32, work_tiles_after: Int32) -> WorkTile:
        span = Metadata.of(self.args).span(sequence).load()
        splits, unsplit_after = span[layout.SPLITS], work_tiles_after
        if splits > 1:
            unsplit_after = divide(work_tiles_after, splits)
        work = self._unsplit(sequence, span, unsplit_after)
        if splits > 1:
            work = self._split(work, work_tiles_after, work_tiles_after - unsplit_after * splits)
        return work

    def _unsplit(self, sequence: Int32, span: Any, work_tiles_after: Int32) -> WorkTile:
        """Heads go in sections that fit L2, and a section's last rows go first."""
        problem, packing = self.args.problem, self.packing
        q_length, k_length = span[layout.Q_LENGTH], span[layout.K_LENGTH]
        heads = packing.choose(problem, q_length, k_length)
        tiles = packing.tiles(q_length, heads)
        group = divide(problem.heads_q, problem.heads_kv)
        all_packs = packing.packs(problem.heads_q, heads)

        kv_heads = cutlass.min(divide(self.keys_in_cache, k_length + 1), problem.heads_kv)
        section_packs = cutlass.max(kv_heads, 1) * packing.packs(group, heads)
        tile, pack = tile_and_pack(work_tiles_after, tiles, section_packs, all_packs)
        return self.work_tile(sequence, span, heads, tile * packing.tokens(heads), pack * heads)

    def work_tile(
        self, sequence: Int32, span: Any, heads: Any, token: Int32, head: Int32
    ) -> WorkTile:
        """Returns the work tile that starts at this token and query head, with all its keys."""
        problem, packing = self.args.problem, self.packing
        q_length, k_length = span[layout.Q_LENGTH], span[layout.K_LENGTH]
        kv_head = divide(head, divide(problem.heads_q, problem.heads_kv))
        tokens = cutlass.min(q_length - token, packing.tokens(heads))
        diagonal = mask.diagonal(problem, token, q_length, k_length)
        first_key, keys = mask.key_range(problem, diagonal, tokens, k_length)
        entry, shared = problem.dense * sequence, mask.Bounds(Int32(0), Int32(0))
        q_row = span[layout.Q_START] - entry * self.args.queries.rows + token
        if self.features.key_ranges:
            (first_key, keys), shared = mask.ranges_of_tile(
                self.args, entry, q_row, diagonal, tokens, packing.tokens(packing.narrow), k_length
            )
        lead = ptx.select(keys > 0, first_key & (self.key_alignment - 1), 0)
        first_key, keys = first_key - lead, keys + lead
        logit_descale, value_descale = self._descales(sequence, kv_head, keys)
        dropout = self.features.dropout
        return WorkTile(
            tokens=tokens,
            keys=keys,
            diagonal=diagonal - first_key,
            heads=Int32(heads),
            entry=entry,
            q_row=q_row,
            head=head,
            k_row=span[layout.K_START] - entry * self.args.keys.rows + first_key,
            kv_head=kv_head,
            sequence=sequence,
            splits=span[layout.SPLITS],
            split=span[layout.FIRST_SPLIT],
            first_split=span[layout.FIRST_SPLIT],
            logit_descale=logit_descale,
            value_descale=value_descale,
            q_scale_row=self._scale_row(span[layout.Q_SCALE_TILE], token),
            k_scale_row=self._scale_row(span[layout.K_SCALE_TILE], first_key),
            q_position=token * dropout,
            k_position=first_key * self._needs_key_position,
            shared_first=shared.first,
            shared_end=shared.end,
            dropout_key=span[layout.DROPOUT_KEY] * dropout,
            dropout_salt=span[layout.DROPOUT_SALT] * dropout,
        )

    @property
    def _needs_key_position(self) -> bool:
        return self.features.dropout or self.features.key_ranges

    def _split(self, whole: WorkTile, splits_after: Int32, later_splits: Int32) -> WorkTile:
        """Returns one KV split of `whole`.

        `splits_after` counts through the sequence, and `later_splits` only within `whole`.
        """
        index = whole.splits - 1 - later_splits
        all_splits = self.packing.packs(self.args.problem.heads_q, whole.heads) * whole.splits
        split = whole.split + all_splits - 1 - splits_after
        return self.share(whole, index)._replace(split=split, first_split=split - index)

    def share(self, whole: WorkTile, index: Int32) -> WorkTile:
        """Returns `whole` with only its `index`th even share of key tiles."""
        tiles = cute.ceil_div(whole.keys, self.tile_keys)
        begin, end = (divide(tiles * i, whole.splits) * self.tile_keys for i in (index, index + 1))
        return whole._replace(
            keys=cutlass.min(end, whole.keys) - begin,
            diagonal=whole.diagonal - begin,
            k_row=whole.k_row + begin,
            k_scale_row=whole.k_scale_row + begin * self.microscaled,
            k_position=whole.k_position + begin * self._needs_key_position,
        )

    def _scale_row(self, tile: Int32, row: Int32) -> Int32:
        return tile * sequence_scales.TILE + row if self.microscaled else Int32(0)

    def _descales(self, sequence: Int32, kv_head: Int32, keys: Int32) -> tuple[Int32, Int32]:
        """The descales of a sequence without keys may be NaN, so they are not read."""
        if self.descales is None:
            return Int32(0), Int32(0)

        def load(descale: Descale) -> Float32:
            (word,) = ptx.load_if(keys > 0, descale_address(descale, sequence, kv_head), 4)
            return ptx.reinterpret(word, Float32)

        q = load(self.descales.q) if self.has_q_descale else 1.0
        k, v = load(self.descales.k), load(self.descales.v)
        return ptx.reinterpret(k * q, Int32), ptx.reinterpret(v, Int32)


@dataclass(frozen=True)
class WorkTilePipeline:
    """Passes work tiles through shared memory. A consumer may reread one until it releases it."""

    pipeline: Pipeline
    record: Any  # A named tuple of Int32 whose first two fields control loops.
    records: cute.Tensor  # Indexed by (field, stage).

    @staticmethod
    def allocate(shared: Any, record: Any, stages: int) -> "WorkTilePipeline":
        fields = len(record._fields)
        records = cute.make_layout((fields, stages), stride=(1, round_up(fields, 4)))
        pipeline = Pipeline.allocate(shared, stages)
        return WorkTilePipeline(
            pipeline, record, shared.allocate_tensor(Int32, records, byte_alignment=16)
        )

    @cute.jit
    def send(self, count: Int32, work: Any) -> None:
        self.pipeline.producer_acquire(count)
        with cute.arch.elect_one():
            for field in cutlass.range_constexpr(len(work)):
                self.records[field, self.pipeline.stage(count)] = work[field]
            cute.arch.mbarrier_arrive(self.pipeline.full_barrier(count))

    @cute.jit
    def for_each(self, process: cutlass.Constexpr, state: Any) -> None:
        """Runs `state = process(work, state)` on each forward work tile, reading it only once."""
        count = Int32(0)
        work = self.receive(count)
        while work.tokens > 0:
            self.release(count)
            state = process(work, state)
            count += 1
            work = self.receive(count)

    def receive(self, count: Int32) -> Any:
        self.pipeline.consumer_wait(count)
        return self.read(count)

    def read(self, count: Int32) -> Any:
        loaded = self.records[None, self.pipeline.stage(count)].load()
        fields = [loaded[field] for field in range(len(self.record._fields))]
        # Loop bounds that are known to be uniform keep pipeline counts in uniform registers.
        return self.record(*map(cute.arch.make_warp_uniform, fields[:2]), *fields[2:])

    def release(self, count: Int32) -> None:
        cute.arch.sync_warp()
        self.pipeline.consumer_release(count)
