"""A maths warpgroup: 64 query rows against a stream of key tiles.

Each step issues this tile's QK product and the previous tile's PV product, and runs the softmax
beneath them. The stream doesn't stop between units: the previous tile may be another unit's last.
"""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import warpgroup

from dualpath.cute_kernels.attention.common.mask import Mask
from dualpath.cute_kernels.attention.common.scheduler import Unit
from dualpath.cute_kernels.attention.common.softmax import Softmax
from dualpath.cute_kernels.attention.common.split_kv import Pieces
from dualpath.cute_kernels.attention.sm90.forward.block import WARP_ROWS, Block
from dualpath.cute_kernels.attention.sm90.forward.carry import Carry
from dualpath.cute_kernels.attention.sm90.forward.config import TRANSPOSED_KEYS
from dualpath.cute_kernels.attention.sm90.forward.epilogue import Epilogue
from dualpath.cute_kernels.attention.sm90.tma import Tiles
from dualpath.cute_kernels.common import ptx, wgmma
from dualpath.cute_kernels.common.control import rarely, when
from dualpath.cute_kernels.common.panels import PANEL, ROW_BYTES, chunk_offset
from dualpath.specs.buffers import round_up

# Barrier 0 is the block's.
_FIRST_TURN_BARRIER, _FIRST_EXCHANGE_BARRIER = 1, 4


def _as_matrices(tiles: Tiles, sharers: int = 1, transposed: bool = False) -> cute.Tensor:
    """Each sharer's panels of a tile are a matrix of their own."""
    panels, panel = tiles.panels // sharers, tiles.stack * tiles.box.elements
    choices = (tiles.count * sharers, panels * panel)
    rows = tiles.panel_bytes // ROW_BYTES
    return wgmma.matrices(tiles.base, rows, (panels, panel), choices, transposed)


def _value_matrices(block: Block) -> cute.Tensor:
    config, tiles = block.config, block.v.ready
    if not config.fp8:
        return _as_matrices(tiles, config.sharers, transposed=True)
    panel = tiles.box.elements
    panels, slots = (tiles.panels, panel), (tiles.count, tiles.panels * panel)
    return wgmma.matrices(tiles.base, config.head_dim_v, panels, slots, row_bytes=TRANSPOSED_KEYS)


@dataclass(frozen=True)
class Consumer:
    block: Block
    index: Int32
    mask: Mask
    softmax: Softmax
    epilogue: Epilogue
    qk: cute.TiledMma
    pv: cute.TiledMma
    queries: cute.Tensor
    keys: cute.Tensor
    values: cute.Tensor
    scores: cute.Tensor
    weights: cute.Tensor
    output: cute.Tensor
    carry: Carry | None
    held: wgmma.RegisterA | None

    @staticmethod
    def create(block: Block, warp: Int32) -> "Consumer":
        config, problem, dtype = block.config, block.args.problem, block.k.ready.box.dtype
        qk = wgmma.tiled_mma(dtype, config.tile_keys)
        # ptxas refuses an instruction with more operands than a thread has registers at launch.
        columns = min(config.head_dim_v, 128 if config.decoders else 256)
        # A product may end within a panel, but only whole ones can be partitioned.
        pv, whole_pv = (
            wgmma.tiled_mma(dtype, width, "registers", "rows" if config.fp8 else "columns")
            for width in (columns, round_up(columns, PANEL))
        )
        first_row = (warp & 3 if config.sharers > 1 else warp) * WARP_ROWS
        carry, held = None, None
        if config.held_features:
            from_registers = wgmma.tiled_mma(dtype, config.tile_keys, "registers")
            fragment = wgmma.register_operand(from_registers, config.held_features)
            held = wgmma.RegisterA(from_registers, fragment)
        if config.fp8:
            address = block.scratch + 16 * (32 * warp + cute.arch.lane_idx())
            factors = cute.make_rmem_tensor(2, Float32)
            carry = Carry(address, 16 * 128 * config.warpgroups, factors)
        return Consumer(
            block,
            warp >> 2,
            Mask(problem.left, problem.right, first_row, block.packing, config.tile_keys),
            Softmax.create(problem, config.softcap, config.fp8),
            Epilogue(block, warp, first_row, cute.make_rmem_tensor(2, Float32)),
            qk,
            pv,
            wgmma.fragment_a(qk, _as_matrices(block.ready_q)),
            wgmma.fragment_b(qk, _as_matrices(block.k.ready, config.sharers)),
            wgmma.fragment_b(whole_pv, _value_matrices(block)),
            wgmma.accumulator(qk),
            wgmma.register_operand(pv, config.tile_keys),
            wgmma.accumulator(pv, config.head_dim_v),
            carry,
            held,
        )

    @cute.jit
    def run(self) -> None:
        block = self.block
        # Positions in the rings: of units, of this warpgroup's Q tiles, and of K and V tiles.
        item, q_item, tile = Int32(0), Int32(0), Int32(0)
        if self.index == block.config.warpgroups - 1:
            self._pass_turn()
        unit = block.units.receive(item)
        while unit.tokens > 0:
            self.output.fill(0.0)
            if block.has_work(unit, self.index):
                item, q_item, tile = self._run_chain(unit, item, q_item, tile)
            else:
                self.softmax.reset()
                tile = self._sit_out(unit, tile)
            if block.has_rows(unit, self.index):
                self._finish(block.units.read(item))
            block.units.release(item)
            item += 1
            unit = block.units.receive(item)
        self.epilogue.drain()

    @cute.jit
    def _finish(self, unit: Unit) -> None:
        block, epilogue = self.block, self.epilogue
        self._complete_output(unit)
        whole = unit.splits == 1
        if not whole:
            splitting, warps = block.serving.splitting, block.config.piece_warps
            pieces = Pieces(splitting, warps, epilogue.warp, self.softmax, self.output)
            whole = pieces.join(unit, epilogue.is_live(unit, 0))
        if whole:
            epilogue.finish_softmax(self.softmax, unit)
            epilogue.store(self.output, unit)

    @cute.jit
    def _run_chain(
        self, unit: Unit, item: Int32, q_item: Int32, tile: Int32
    ) -> tuple[Int32, Int32, Int32]:
        """Runs units while they have work for this warpgroup. The last is left to be stored."""
        block, tile_keys = self.block, self.block.config.tile_keys
        self._receive_queries(q_item)
        self._issue_scores(q_item, tile)
        self._pass_turn()
        self._weigh(unit, Int32(0), q_item, tile, first=True, over_output=False)
        chained, several_tiles = cutlass.Boolean(True), cutlass.Boolean(False)
        while chained:
            for key in cutlass.range(tile_keys, unit.keys, tile_keys, unroll=1):
                tile += 1
                self._step(unit, key, q_item, tile)
            tile += 1
            q_item += 1
            chained, several_tiles = cutlass.Boolean(False), unit.keys > tile_keys
            if cutlass.const_expr(block.config.q_slots > 1):
                unit = block.units.receive(item + 1)
                chained = block.has_work(unit, self.index) & (block.units.read(item).splits == 1)
                if chained:
                    self._step_into_unit(unit, item, q_item, tile, several_tiles)
                    item += 1
        self._issue_output(tile - 1, several_tiles)
        warpgroup.wait_group(0)
        block.v.pipeline.consumer_release(tile - 1)
        return item, q_item, tile

    def _step(self, unit: Unit, key: Int32, q_item: Int32, tile: Int32) -> None:
        self._issue_scores(q_item, tile)
        self._issue_output(tile - 1, key > self.block.config.tile_keys)
        self._pass_turn()
        self._weigh(unit, key, q_item, tile, first=False)
        if self.carry is not None:
            self.carry.collect(self.output, key)

    def _step_into_unit(
        self, unit: Unit, ending: Int32, q_item: Int32, tile: Int32, add: cutlass.Boolean
    ) -> None:
        """A step whose QK product starts `unit` and whose PV product ends item `ending`."""
        block = self.block
        self._receive_queries(q_item)
        self._issue_scores(q_item, tile)
        self._issue_output(tile - 1, add)
        self._pass_turn()
        self.epilogue.finish_softmax(self.softmax, block.units.read(ending))
        self._weigh(unit, Int32(0), q_item, tile, first=True)
        ended = block.units.read(ending)
        self._complete_output(ended)
        self.epilogue.store(self.output, ended)
        block.units.release(ending)

    def _complete_output(self, unit: Unit) -> None:
        if self.carry is not None:
            self.carry.give_back(self.output, unit.keys)

    @cute.jit
    def _sit_out(self, unit: Unit, tile: Int32) -> Int32:
        """Keeps the rings and the turns moving during a unit with no rows for this warpgroup."""
        block = self.block
        for _ in cutlass.range(0, unit.keys, block.config.tile_keys, unroll=1):
            self._take_turn()
            self._pass_turn()
            for pipeline in (block.k.pipeline, block.v.pipeline):
                pipeline.consumer_wait(tile)
                pipeline.consumer_release(tile)
            tile += 1
        return tile

    def _receive_queries(self, q_item: Int32) -> None:
        block, lane = self.block, cute.arch.lane_idx()
        block.q_pipeline(self.index).consumer_wait(q_item)
        if self.held is not None:
            tiles, words = block.ready_q, cute.recast_tensor(self.held.fragment, Int32)
            row = (self.epilogue.warp & 3) * WARP_ROWS + lane % 16
            first = tiles.address(block.q_tile(self.index, q_item)) + chunk_offset(row, lane // 16)
            for step in range(cute.size(words) // 4):
                address = (first ^ (step % 4 << 5)) + step // 4 * tiles.panel_bytes
                for i, word in enumerate(ptx.ldmatrix(address, transposed=False), 4 * step):
                    words[i] = word

    def _issue_scores(self, q_item: Int32, tile: Int32) -> None:
        block = self.block
        queries = self.queries[None, None, None, block.q_tile(self.index, q_item)]
        keys = self.keys[None, None, None, self._matrix(tile)]
        block.k.pipeline.consumer_wait(tile)
        self._take_turn()
        wgmma.gemm(self.qk, self.scores, queries, keys, block.config.head_dim, False, self.held)

    def _issue_output(self, tile: Int32, add: cutlass.Boolean) -> None:
        block = self.block
        correction = self.softmax.correction
        moved = (correction[0] != 1.0) | (correction[1] != 1.0)
        rarely(moved, self._correct)
        values = self.values[None, None, None, self._matrix(tile)]
        block.v.pipeline.consumer_wait(tile)
        wgmma.gemm(self.pv, self.output, self.weights, values, block.config.tile_keys, add)

    def _correct(self) -> None:
        self.softmax.correct(self.output)
        if self.carry is not None:
            self.carry.follow(self.softmax.correction)

    def _matrix(self, tile: Int32) -> Int32:
        block = self.block
        return block.k.pipeline.stage(tile) * block.config.sharers + block.share(self.index)

    def _finish_output(self, tile: Int32, end_block: bool = True) -> None:
        # This wait never blocks, but its loop ends a basic block. Without that, ptxas hoists the
        # wait for the PV product above the softmax that should run beneath it.
        if end_block:
            self.block.v.pipeline.consumer_wait(tile)
        warpgroup.wait_group(0)
        self.block.v.pipeline.consumer_release(tile)

    def _weigh(
        self,
        unit: Unit,
        key: Int32,
        q_item: Int32,
        tile: Int32,
        first: bool,
        over_output: bool = True,
    ) -> None:
        """Waits for a QK product and makes its weights, `over_output` while a PV product runs."""
        config, softmax, scores = self.block.config, self.softmax, self.scores
        descale = ptx.reinterpret(unit.logit_descale, Float32)
        to_base_2, early = softmax.factor(descale)
        place = (unit.diagonal - key, unit.keys - key, unit.heads)
        last, masked = unit.keys - key <= config.tile_keys, self.mask.may_hide(*place)

        def handle_edges() -> None:
            when(last, lambda: self.block.q_pipeline(self.index).consumer_release(q_item))
            softmax.scale_early(scores, descale)
            self.mask.apply(scores, *place)

        warpgroup.wait_group(int(over_output))
        self.block.k.pipeline.consumer_release(tile)
        if config.sharers > 1:
            self._add_other_share(tile)
        softmax.cap(scores, descale)
        # A branch costs a warp dozens of cycles, so most tiles skip all three with one.
        when(last | masked | early, handle_edges)
        softmax.correction.fill(1.0)
        if first:
            softmax.begin(scores, to_base_2)
        else:
            softmax.follow_by_integers(scores, to_base_2)
        # An FP8 product is over by now, and the conversions can then fall among the exponentials.
        if over_output and config.fp8:
            self._finish_output(tile - 1, end_block=first)
        softmax.weigh(scores, to_base_2, volatile=True)
        if over_output and not config.fp8:
            self._finish_output(tile - 1)
        wgmma.acc_to_operand(scores, self.weights)

    def _add_other_share(self, tile: Int32) -> None:
        """Swaps partial scores with the other warpgroup's warp of the same rows.

        Each writes to the buffer that it read last time, so one barrier a tile is enough.
        """
        block, scores, warp = self.block, self.scores, self.epilogue.warp & 3
        first = block.scratch + 16 * (32 * warp + cute.arch.lane_idx())
        ours, theirs = (
            first + ((tile + self.index + other) & 1) * (block.config.exchange_bytes // 2)
            for other in range(2)
        )
        vectors = range(0, cute.size(scores), 4)
        for i in vectors:
            words = [ptx.reinterpret(scores[i + j], Int32) for j in range(4)]
            ptx.store_shared(ours + 4 * 128 * i, words)
        cute.arch.barrier(barrier_id=_FIRST_EXCHANGE_BARRIER + warp, number_of_threads=64)
        for i in vectors:
            for j, word in enumerate(ptx.load_shared(theirs + 4 * 128 * i, 16)):
                scores[i + j] += ptx.reinterpret(word, Float32)

    def _take_turn(self) -> None:
        """Warpgroups issue in rotation, so one's softmax falls under the others' products."""
        if self.block.config.take_turns:
            cute.arch.barrier(barrier_id=_FIRST_TURN_BARRIER + self.index, number_of_threads=256)

    def _pass_turn(self) -> None:
        if self.block.config.take_turns:
            following = Int32(cutlass.Uint32(self.index + 1) % self.block.config.warpgroups)
            cute.arch.barrier_arrive(
                barrier_id=_FIRST_TURN_BARRIER + following, number_of_threads=256
            )
