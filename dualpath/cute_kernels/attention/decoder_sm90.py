"""The converter warpgroup of an MXFP8 call: it decodes Q, K and V to BF16 in shared memory."""

from dataclasses import dataclass

import cutlass
import torch
from cutlass import Boolean, Int32, Int64, cute

from dualpath.cute_kernels import ptx
from dualpath.cute_kernels.attention.arguments import Descale, descale_address
from dualpath.cute_kernels.attention.block_sm90 import Block
from dualpath.cute_kernels.attention.config_sm90 import SCALE_BLOCK, WARPGROUP_ROWS
from dualpath.cute_kernels.attention.lookahead import loaded_ahead
from dualpath.cute_kernels.attention.scheduler import Unit
from dualpath.cute_kernels.attention.tma import ROW_BYTES, chunk_offset

_THREADS = 128
_ATOM_BYTES = 512  # the scales of 128 lines x 4 blocks
_LEAST_SCALES = 0x00400040  # 2^-127, a subnormal


def _scale_address(scales: Descale, head: Int32, row: Int32, atom: Int32, line: Int32) -> Int64:
    """The four scales of a line, in the tile of `row`."""
    within = atom * _ATOM_BYTES + (line & 31) * 16 + (line >> 5 & 3) * 4
    return descale_address(scales, head, row >> 7) + Int64(within)


def _scale_pair(exponents: Int32) -> Int32:
    """Two E8M0 bytes, each in a half of the word, as BF16."""
    scales = ptx.on_bfloat_pairs("max", exponents << 7, _LEAST_SCALES)
    return ptx.on_bfloat_pairs("fma.rn", scales, 0, scales)  # turns FF's infinity into NaN


@dataclass(frozen=True)
class Decoder:
    """A thread takes a panel's row of Q or K, and 8 features of V over keys of one scale block."""

    block: Block
    thread: Int32

    @cute.jit
    def run(self) -> None:
        block, tile_keys = self.block, self.block.config.tile_keys
        warpgroup = cute.arch.make_warp_uniform(self.thread // WARPGROUP_ROWS)
        item, q_item, tile = Int32(0), Int32(0), Int32(0)
        unit = block.units.receive(item)
        while unit.tokens > 0:
            block.units.release(item)
            # K runs a tile ahead of V, as it is used. Scales are fetched during the other's turn.
            k_scales = self._key_scales(unit, Int32(0))
            for key in cutlass.range(0, unit.keys + tile_keys, tile_keys, unroll=1):
                v_scales = self._value_scales(unit, key - tile_keys)
                if key < unit.keys:
                    self._decode_keys(tile, k_scales)
                k_scales = self._key_scales(unit, key + tile_keys)
                if key > 0:
                    self._decode_values(tile - 1, v_scales)
                elif block.has_work(unit, warpgroup):
                    self._decode_queries(unit, warpgroup, q_item)
                    q_item += 1
                tile += 1
            tile -= 1
            item += 1
            unit = block.units.receive(item)

    def _decode_queries(self, unit: Unit, warpgroup: Int32, item: Int32) -> None:
        block, row = self.block, self.thread % WARPGROUP_ROWS
        q, heads = block.q, block.config.packed_heads
        token, head = block.first_token(warpgroup) + row // heads, unit.head + row % heads
        scales = [
            self._row_scales(
                block.serving.scaling.q, token < unit.tokens, head, unit.q_scale_row + token, panel
            )
            for panel in range(q.panels)
        ]
        block.raw_q_ring(warpgroup).wait_full(item)
        first = q.address(block.q_tile(warpgroup, item)) + chunk_offset(row, 0)
        for panel in range(q.panels):
            address = first + panel * q.panel_bytes
            self._decode_row(address, address, q.box.bytes, scales[panel])
        cute.arch.fence_view_async_shared()
        block.q_ring(warpgroup).publish(item)

    def _key_place(self) -> tuple[Int32, Int32]:
        """(row, panel)."""
        config = self.block.config
        return self.thread % config.tile_keys, self.thread // config.tile_keys % config.panels

    def _key_scales(self, unit: Unit, first: Int32) -> Int32:
        row, panel = self._key_place()
        scales, key = self.block.serving.scaling.k, first + row
        return self._row_scales(
            scales, key < unit.keys, unit.kv_head, unit.k_scale_row + key, panel
        )

    def _decode_keys(self, tile: Int32, scales: Int32) -> None:
        k, (row, panel) = self.block.k, self._key_place()
        offset = chunk_offset(row, 0)
        source = k.raw.address(k.raw_ring.slot(tile)) + panel * k.raw.panel_bytes + offset
        target = k.ready.address(k.ring.slot(tile)) + 2 * panel * k.ready.panel_bytes + offset
        k.begin_conversion(tile)
        self._decode_row_if_first(source, target, scales)
        k.end_conversion(tile)

    @cute.jit
    def _decode_row_if_first(self, source: Int32, target: Int32, scales: Int32) -> None:
        config = self.block.config
        if self.thread < config.tile_keys * config.panels:
            self._decode_row(source, target, self.block.k.ready.panel_bytes, scales)

    def _row_scales(
        self, scales: Descale, live: Boolean, head: Int32, row: Int32, panel: Int32
    ) -> Int32:
        return ptx.load_if(live, _scale_address(scales, head, row, panel, row), 4)[0]

    def _decode_row(self, source: Int32, target: Int32, panel_bytes: int, scales: Int32) -> None:
        """Goes from the end, so that `target` may be `source`."""
        blocks = min(self.block.config.head_dim, ROW_BYTES) // SCALE_BLOCK
        factors = [
            _scale_pair(ptx.pick_bytes(scales, Int32(0), 0x4040 + 0x0101 * i))
            for i in range(blocks)
        ]
        chunks = range(2 * blocks)[::-1]
        for chunk, words in loaded_ahead(
            chunks, lambda i: ptx.read_shared(source ^ (i << 4), 16), self.block.config.ahead
        ):
            for half in range(2):
                place = (target ^ ((2 * chunk + half) % 8 << 4)) + chunk // 4 * panel_bytes
                decoded = self._decode(words[2 * half : 2 * half + 2], [factors[chunk // 2]] * 4)
                ptx.store_shared(place, decoded)

    def _value_place(self) -> tuple[Int32, int, Int32]:
        """(first key, keys, which 8 features)."""
        config = self.block.config
        columns = config.head_dim_v // 8
        keys = config.tile_keys * columns // _THREADS
        return self.thread // columns * keys, keys, self.thread % columns

    def _value_scales(self, unit: Unit, first: Int32) -> list[Int32]:
        key, _, column = self._value_place()
        live, row = (first >= 0) & (first + key < unit.keys), unit.k_scale_row + first + key
        scales = self.block.serving.scaling.v
        address = _scale_address(scales, unit.kv_head, row, column >> 4, 8 * column)
        address += Int64(row >> 5 & 3)
        return [ptx.load_if(live, address + 16 * feature, 1)[0] for feature in range(8)]

    def _decode_values(self, tile: Int32, scales: list[Int32]) -> None:
        v, (first, keys, column) = self.block.v, self._value_place()
        factors = [
            _scale_pair(ptx.pick_bytes(scales[i], scales[i + 1], 0x5410)) for i in (0, 2, 4, 6)
        ]
        source = v.raw.address(v.raw_ring.slot(tile)) + (column >> 4) * v.raw.panel_bytes
        source += chunk_offset(first, column >> 1 & 7) + column % 2 * 8
        target = v.ready.address(v.ring.slot(tile)) + (column >> 3) * v.ready.panel_bytes
        target += chunk_offset(first, column & 7)

        def below(address: Int32, rows: int) -> Int32:
            return (address ^ (rows % 8 << 4)) + rows * ROW_BYTES

        v.begin_conversion(tile)
        for key, words in loaded_ahead(
            range(keys), lambda i: ptx.read_shared(below(source, i), 8), 2 * self.block.config.ahead
        ):
            ptx.store_shared(below(target, key), self._decode(words, factors))
        v.end_conversion(tile)

    def _decode(self, words: list[Int32], factors: list[Int32]) -> list[Int32]:
        e5m2 = self.block.config.dtype == torch.float8_e5m2
        pairs = [pair for word in words for pair in ptx.fp8_to_bfloat_pairs(word, e5m2)]
        return [ptx.on_bfloat_pairs("mul.rn", *x) for x in zip(pairs, factors, strict=True)]
