"""The two warpgroups that decode MXFP8 to BF16 in shared memory.

One takes Q and K, a panel's row to a thread. The other takes V, 8 features over keys of one scale
block to a thread. Rows past the end hold zeros, and borrow the last live row's scales.
"""

import functools
from collections.abc import Iterable

import cutlass
import torch
from cutlass import Int32, Int64, Uint32, cute

from dualpath.cute_kernels.attention.common.arguments import Descale, descale_address
from dualpath.cute_kernels.attention.common.scheduler import Unit
from dualpath.cute_kernels.attention.sm90.forward.block import Block
from dualpath.cute_kernels.attention.sm90.forward.config import WARPGROUP_ROWS, ForwardConfig
from dualpath.cute_kernels.attention.sm90.forward.lookahead import loaded_ahead, unhoisted
from dualpath.cute_kernels.common import fp8, ptx
from dualpath.cute_kernels.common.panels import ROW_BYTES, chunk_offset
from dualpath.specs.sequence_scales import ATOM_BYTES

_THREADS = 128
_LEAST_SCALES = 0x00400040  # 2^-127, a subnormal


def _scale_address(scales: Descale, head: Int32, row: Int32, atom: Int32, line: Int32) -> Int64:
    """The four scales of a line, in the tile of `row`."""
    within = atom * ATOM_BYTES + (line & 31) * 16 + (line >> 5 & 3) * 4
    return descale_address(scales, head, row >> 7) + Int64(Uint32(within))


def _row_scales(scales: Descale, head: Int32, row: Int32, panel: Int32) -> Int32:
    return ptx.load_if(True, _scale_address(scales, head, row, panel, row), 4)[0]


def _scale_pair(low: Int32, high: Int32, nibbles: int) -> Int32:
    """The two E8M0 bytes that `nibbles` picks, as BF16."""
    scales = ptx.bf16x2("max", ptx.prmt(low, high, nibbles) << 7, _LEAST_SCALES)
    return ptx.bf16x2("fma.rn", scales, 0, scales)  # turns FF's infinity into NaN


def _read_chunk(row_address: Int32, chunk: int) -> list[Int32]:
    return ptx.load_shared(row_address ^ chunk << 4, 16)


def _thread(count: Int32) -> Int32:
    return unhoisted(cute.arch.thread_idx()[0], count) & (_THREADS - 1)


def _decode(config: ForwardConfig, words: list[Int32], factors: list[Int32]) -> list[Int32]:
    e5m2 = config.dtype == torch.float8_e5m2
    pairs = [pair for word in words for pair in fp8.to_bfloat_pairs(word, e5m2)]
    return [ptx.bf16x2("mul.rn", *x) for x in zip(pairs, factors, strict=True)]


def _chunks(config: ForwardConfig) -> range:
    """Of a raw row. They go from the end, so that it can be decoded in place."""
    return range(min(config.head_dim, ROW_BYTES) // 16)[::-1]


def _write_row(
    config: ForwardConfig,
    loaded: Iterable[tuple[int, list[Int32]]],
    target: Int32,
    panel_bytes: int,
    scales: Int32,
) -> None:
    for chunk, words in loaded:
        factors = [_scale_pair(scales, Int32(0), 0x4040 + 0x0101 * (chunk // 2))] * 4
        for half in range(2):
            place = (target ^ (2 * chunk + half) % 8 << 4) + chunk // 4 * panel_bytes
            ptx.store_shared(place, _decode(config, words[2 * half : 2 * half + 2], factors))


def _decode_queries(block: Block, unit: Unit, warpgroup: Int32, item: Int32) -> None:
    config, q, row = block.config, block.q, _thread(item) % WARPGROUP_ROWS
    token, head = block.packing.token_and_head(_thread(item), unit.heads)
    token = cutlass.min(token, unit.tokens - 1)
    place = (block.serving.scaling.q, unit.head + head, unit.q_scale_row + token)
    scales = [_row_scales(*place, panel) for panel in range(q.panels)]
    block.raw_q_pipeline(warpgroup).consumer_wait(item)
    first = q.address(block.q_tile(warpgroup, item)) + chunk_offset(row, 0)
    for panel in range(q.panels):
        address = first + panel * q.panel_bytes
        loaded = loaded_ahead(_chunks(config), functools.partial(_read_chunk, address), 1)
        _write_row(config, loaded, address, q.box.bytes, scales[panel])
    cute.arch.fence_view_async_shared()
    block.q_pipeline(warpgroup).producer_commit(item)


def _key_place(config: ForwardConfig, count: Int32) -> tuple[Int32, Int32]:
    """(row, panel). In a small tile, several threads do the same work."""
    return _thread(count) % config.tile_keys, _thread(count) // config.tile_keys % config.panels


def _key_scales(block: Block, unit: Unit, first: Int32) -> Int32:
    row, panel = _key_place(block.config, first)
    scale_row = unit.k_scale_row + cutlass.min(first + row, unit.keys - 1)
    return _row_scales(block.serving.scaling.k, unit.kv_head, scale_row, panel)


def _decode_key_tile(block: Block, tile: Int32, scales: Int32) -> None:
    config, k, (row, panel) = block.config, block.k, _key_place(block.config, tile)
    offset = chunk_offset(row, 0)
    source = k.raw.address(k.raw_pipeline.stage(tile)) + panel * k.raw.panel_bytes + offset
    target = k.ready.address(k.pipeline.stage(tile)) + 2 * panel * k.ready.panel_bytes + offset
    loaded = k.convert(tile, _chunks(config), functools.partial(_read_chunk, source), 2)
    _write_row(config, loaded, target, k.ready.panel_bytes, scales)


@cute.jit
def decode_keys(block: Block, unit: Unit, counts: tuple[Int32, Int32]) -> tuple[Int32, Int32]:
    """Q lands late, when the unit before has done with it, so the first key tile goes first."""
    q_item, tile = counts
    tile_keys = block.config.tile_keys
    warpgroup = cute.arch.make_warp_uniform(_thread(tile) // WARPGROUP_ROWS)
    for key in cutlass.range(0, unit.keys, tile_keys, unroll=1):
        _decode_key_tile(block, tile, _key_scales(block, unit, key))
        tile += 1
        if (key == 0) & block.has_rows(unit, warpgroup):
            _decode_queries(block, unit, warpgroup, q_item)
            q_item += 1
    return q_item, tile


def _value_place(config: ForwardConfig, count: Int32) -> tuple[Int32, int, Int32]:
    """(first key, keys, which 8 features)."""
    columns = config.head_dim_v // 8
    keys = config.tile_keys * columns // _THREADS
    return _thread(count) // columns * keys, keys, _thread(count) % columns


def _value_scales(block: Block, unit: Unit, first: Int32) -> list[Int32]:
    key, _, column = _value_place(block.config, first)
    row = unit.k_scale_row + cutlass.min(first + key, unit.keys - 1)
    address = _scale_address(block.serving.scaling.v, unit.kv_head, row, column >> 4, 8 * column)
    address += Int64(row >> 5 & 3)
    return [ptx.load_if(True, address + 16 * feature, 1)[0] for feature in range(8)]


def _decode_value_tile(block: Block, tile: Int32, scales: list[Int32]) -> None:
    v, (first, keys, column) = block.v, _value_place(block.config, tile)
    source = v.raw.address(v.raw_pipeline.stage(tile)) + (column >> 4) * v.raw.panel_bytes
    source += chunk_offset(first, column >> 1 & 7) + column % 2 * 8
    target = v.ready.address(v.pipeline.stage(tile)) + (column >> 3) * v.ready.panel_bytes
    target += chunk_offset(first, column & 7)

    def below(address: Int32, rows: int) -> Int32:
        return (address ^ rows % 8 << 4) + rows * ROW_BYTES

    def load(key: int) -> list[Int32]:
        return ptx.load_shared(below(source, key), 8)

    for key, words in v.convert(tile, range(keys), load, 4):
        factors = [_scale_pair(scales[i], scales[i + 1], 0x5410) for i in (0, 2, 4, 6)]
        ptx.store_shared(below(target, key), _decode(block.config, words, factors))


@cute.jit
def decode_values(block: Block, unit: Unit, tile: Int32) -> Int32:
    for key in cutlass.range(0, unit.keys, block.config.tile_keys, unroll=1):
        _decode_value_tile(block, tile, _value_scales(block, unit, key))
        tile += 1
    return tile
