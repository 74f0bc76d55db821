"""The converter warpgroup of an MXFP8 call: it decodes Q, K and V to BF16 in shared memory."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import cutlass
import torch
from cutlass import Int32, Int64, Uint32, cute

from dualpath.cute_kernels import ptx
from dualpath.cute_kernels.attention.arguments import Descale, descale_address
from dualpath.cute_kernels.attention.block_sm90 import Block
from dualpath.cute_kernels.attention.config_sm90 import WARPGROUP_ROWS
from dualpath.cute_kernels.attention.lookahead import loaded_ahead
from dualpath.cute_kernels.attention.scheduler import Unit
from dualpath.cute_kernels.attention.tma import ROW_BYTES, chunk_offset

_THREADS = 128
_ATOM_BYTES = 512  # the scales of 128 lines x 4 blocks
_LEAST_SCALES = 0x00400040  # 2^-127, a subnormal


def _scale_address(scales: Descale, head: Int32, row: Int32, atom: Int32, line: Int32) -> Int64:
    """The four scales of a line, in the tile of `row`."""
    within = atom * _ATOM_BYTES + (line & 31) * 16 + (line >> 5 & 3) * 4
    return descale_address(scales, head, row >> 7) + Int64(Uint32(within))


def _row_scales(scales: Descale, head: Int32, row: Int32, panel: Int32) -> Int32:
    return ptx.load_if(True, _scale_address(scales, head, row, panel, row), 4)[0]


def _scale_pair(low: Int32, high: Int32, nibbles: int) -> Int32:
    """The two E8M0 bytes that `nibbles` picks, as BF16."""
    scales = ptx.on_bfloat_pairs("max", ptx.pick_bytes(low, high, nibbles) << 7, _LEAST_SCALES)
    return ptx.on_bfloat_pairs("fma.rn", scales, 0, scales)  # turns FF's infinity into NaN


def _read_chunk(row_address: Int32, chunk: int) -> list[Int32]:
    return ptx.read_shared(row_address ^ chunk << 4, 16)


def _row_factors(scales: Int32) -> list[Int32]:
    return [_scale_pair(scales, Int32(0), 0x4040 + 0x0101 * block) for block in range(4)]


@dataclass(frozen=True)
class Decoder:
    """A thread takes a panel's row of Q or K, and 8 features of V over keys of one scale block.

    Rows past the end hold zeros, and borrow the last live row's scales.
    """

    block: Block
    thread: Int32
    keys: bool
    values: bool

    @cute.jit
    def run(self) -> None:
        block = self.block
        item, q_item, tile = Int32(0), Int32(0), Int32(0)
        unit = block.units.receive(item)
        while unit.tokens > 0:
            block.units.release(item)
            if unit.keys > 0:
                q_item, tile = self._run_unit(unit, q_item, tile)
            item += 1
            unit = block.units.receive(item)

    @cute.jit
    def _run_unit(self, unit: Unit, q_item: Int32, tile: Int32) -> tuple[Int32, Int32]:
        """K runs a tile ahead of V, as it is used. Scales are fetched a step ahead."""
        block, tile_keys = self.block, self.block.config.tile_keys
        warpgroup = cute.arch.make_warp_uniform(self.thread // WARPGROUP_ROWS)
        k_scales, v_scales = self._key_scales(unit, Int32(0)), [Int32(0)] * 8
        for key in cutlass.range(0, unit.keys + tile_keys, tile_keys, unroll=1):
            k_factors = _row_factors(k_scales)
            v_factors = [_scale_pair(v_scales[i], v_scales[i + 1], 0x5410) for i in (0, 2, 4, 6)]
            if cutlass.const_expr(self.keys):
                k_scales = self._key_scales(unit, key + tile_keys)
            if cutlass.const_expr(self.values):
                v_scales = self._value_scales(unit, key)
            if cutlass.const_expr(self.keys):
                if key < unit.keys:
                    self._decode_keys(tile, k_factors)
                if (key == 0) & block.has_rows(unit, warpgroup):
                    self._decode_queries(unit, warpgroup, q_item)
                    q_item += 1
            if cutlass.const_expr(self.values):
                if key > 0:
                    self._decode_values(tile - 1, v_factors)
            tile += 1
        return q_item, tile - 1

    def _decode_queries(self, unit: Unit, warpgroup: Int32, item: Int32) -> None:
        block, row = self.block, self.thread % WARPGROUP_ROWS
        q, heads, chunks = block.q, block.config.packed_heads, self._chunks()
        token = cutlass.min(block.first_token(warpgroup) + row // heads, unit.tokens - 1)
        place = (block.serving.scaling.q, unit.head + row % heads, unit.q_scale_row + token)
        scales = [_row_scales(*place, panel) for panel in range(q.panels)]
        block.raw_q_ring(warpgroup).wait_full(item)
        first = q.address(block.q_tile(warpgroup, item)) + chunk_offset(row, 0)
        for panel in range(q.panels):
            address = first + panel * q.panel_bytes
            loaded = loaded_ahead(chunks, functools.partial(_read_chunk, address), 2)
            self._write_row(loaded, address, q.box.bytes, _row_factors(scales[panel]))
        cute.arch.fence_view_async_shared()
        block.q_ring(warpgroup).publish(item)

    def _chunks(self) -> range:
        """Of a raw row. They go from the end, so that it can be decoded in place."""
        return range(min(self.block.config.head_dim, ROW_BYTES) // 16)[::-1]

    def _key_place(self) -> tuple[Int32, Int32]:
        """(row, panel). In a small tile, several threads do the same work."""
        config = self.block.config
        return self.thread % config.tile_keys, self.thread // config.tile_keys % config.panels

    def _key_scales(self, unit: Unit, first: Int32) -> Int32:
        row, panel = self._key_place()
        scale_row = unit.k_scale_row + cutlass.min(first + row, unit.keys - 1)
        return _row_scales(self.block.serving.scaling.k, unit.kv_head, scale_row, panel)

    def _decode_keys(self, tile: Int32, factors: list[Int32]) -> None:
        k, (row, panel) = self.block.k, self._key_place()
        offset = chunk_offset(row, 0)
        source = k.raw.address(k.raw_ring.slot(tile)) + panel * k.raw.panel_bytes + offset
        target = k.ready.address(k.ring.slot(tile)) + 2 * panel * k.ready.panel_bytes + offset
        loaded = k.convert(
            tile, self._chunks(), functools.partial(_read_chunk, source), self.block.config.ahead
        )
        self._write_row(loaded, target, k.ready.panel_bytes, factors)

    def _write_row(
        self,
        loaded: Iterable[tuple[int, list[Int32]]],
        target: Int32,
        panel_bytes: int,
        factors: list[Int32],
    ) -> None:
        for chunk, words in loaded:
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
        row = unit.k_scale_row + cutlass.min(first + key, unit.keys - 1)
        scales = self.block.serving.scaling.v
        address = _scale_address(scales, unit.kv_head, row, column >> 4, 8 * column)
        address += Int64(row >> 5 & 3)
        return [ptx.load_if(True, address + 16 * feature, 1)[0] for feature in range(8)]

    def _decode_values(self, tile: Int32, factors: list[Int32]) -> None:
        v, (first, keys, column) = self.block.v, self._value_place()
        source = v.raw.address(v.raw_ring.slot(tile)) + (column >> 4) * v.raw.panel_bytes
        source += chunk_offset(first, column >> 1 & 7) + column % 2 * 8
        target = v.ready.address(v.ring.slot(tile)) + (column >> 3) * v.ready.panel_bytes
        target += chunk_offset(first, column & 7)

        def below(address: Int32, rows: int) -> Int32:
            return (address ^ (rows % 8 << 4)) + rows * ROW_BYTES

        def load(key: int) -> list[Int32]:
            return ptx.read_shared(below(source, key), 8)

        for key, words in v.convert(tile, range(keys), load, 2 * self.block.config.ahead):
            ptx.store_shared(below(target, key), self._decode(words, factors))

    def _decode(self, words: list[Int32], factors: list[Int32]) -> list[Int32]:
        if self.block.config.carry_keys == 2:
            pairs = [(ptx.pick_bytes(w, w, n) << 4) & Int32(0x87F087F0 - (1 << 32)) for w in words for n in (0x9180, 0xB3A2)]
            return [ptx.on_bfloat_pairs("mul.rn", p, f + 0x3C003C00) for p, f in zip(pairs, factors, strict=True)]
        e5m2 = self.block.config.dtype == torch.float8_e5m2
        pairs = [pair for word in words for pair in ptx.fp8_to_bfloat_pairs(word, e5m2)]
        return [ptx.on_bfloat_pairs("mul.rn", *x) for x in zip(pairs, factors, strict=True)]
