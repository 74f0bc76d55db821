"""The two warpgroups that decode MXFP8 to BF16 in shared memory.

One decodes Q and K, and each of its threads takes one row of a panel. The other decodes V, and each
thread takes 8 features of keys that share a scale block. Rows past the end hold zeros, and borrow
the last live row's scales.
"""

import functools
from collections.abc import Iterable

import cutlass
import torch
from cutlass import Int32, Int64, cute

from dualpath.cute_kernels.attention.common.block_scales import row_scales, scale_address
from dualpath.cute_kernels.attention.common.scheduler import WorkTile
from dualpath.cute_kernels.attention.sm90.forward.block import Block
from dualpath.cute_kernels.attention.sm90.forward.config import WARPGROUP_ROWS, ForwardConfig
from dualpath.cute_kernels.attention.sm90.forward.lookahead import loaded_ahead
from dualpath.cute_kernels.common import fp8, ptx
from dualpath.cute_kernels.common.control import unhoisted
from dualpath.cute_kernels.common.panels import ROW_BYTES, chunk_offset

_THREADS = 128
_LEAST_SCALES = 0x00400040  # Two BF16 values of 2^-127, a subnormal.


def _scale_pair(low: Int32, high: Int32, selector: int) -> Int32:
    """Returns the two E8M0 bytes that `selector` picks, as BF16."""
    scales = ptx.bf16x2("max", ptx.prmt(low, high, selector) << 7, _LEAST_SCALES)
    return ptx.bf16x2("fma.rn", scales, 0, scales)  # This turns 0xFF's infinity into NaN.


def _read_chunk(row_address: Int32, chunk: int) -> list[Int32]:
    return ptx.load_shared(row_address ^ chunk << 4, 16)


def _thread(count: Int32) -> Int32:
    return unhoisted(cute.arch.thread_idx()[0], count) & (_THREADS - 1)


def _decode(config: ForwardConfig, words: list[Int32], factors: list[Int32]) -> list[Int32]:
    e5m2 = config.dtype == torch.float8_e5m2
    pairs = [pair for word in words for pair in fp8.to_bfloat_pairs(word, e5m2)]
    return [ptx.bf16x2("mul.rn", *x) for x in zip(pairs, factors, strict=True)]


def _chunks(config: ForwardConfig) -> range:
    """Returns a raw row's chunks, last first, so that the row can be decoded in place."""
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
            address = (target ^ (2 * chunk + half) % 8 << 4) + chunk // 4 * panel_bytes
            ptx.store_shared(address, _decode(config, words[2 * half : 2 * half + 2], factors))


def _decode_queries(block: Block, work: WorkTile, warpgroup: Int32, q_count: Int32) -> None:
    config, q, row = block.config, block.q, _thread(q_count) % WARPGROUP_ROWS
    token, head = block.packing.token_and_head(_thread(q_count), work.heads)
    token = cutlass.min(token, work.tokens - 1)
    place = (block.serving.scaling.q, work.head + head, work.q_scale_row + token)
    scales = [row_scales(*place, panel) for panel in range(q.panels)]
    block.raw_q_pipeline(warpgroup).consumer_wait(q_count)
    first = q.address(block.q_tile(warpgroup, q_count)) + chunk_offset(row, 0)
    for panel in range(q.panels):
        address = first + panel * q.panel_bytes
        loaded = loaded_ahead(_chunks(config), functools.partial(_read_chunk, address), 1)
        _write_row(config, loaded, address, q.box.bytes, scales[panel])
    cute.arch.fence_view_async_shared()
    block.q_pipeline(warpgroup).producer_commit(q_count)


def _key_coordinates(config: ForwardConfig, count: Int32) -> tuple[Int32, Int32]:
    """Returns this thread's row and panel. In a small tile, several threads do the same work."""
    return _thread(count) % config.tile_keys, _thread(count) // config.tile_keys % config.panels


def _key_scales(block: Block, work: WorkTile, first: Int32) -> Int32:
    row, panel = _key_coordinates(block.config, first)
    scale_row = work.k_scale_row + cutlass.min(first + row, work.keys - 1)
    return row_scales(block.serving.scaling.k, work.kv_head, scale_row, panel)


def _decode_key_tile(block: Block, kv_count: Int32, scales: Int32) -> None:
    config, k, (row, panel) = block.config, block.k, _key_coordinates(block.config, kv_count)
    offset = chunk_offset(row, 0)
    source = k.raw.address(k.raw_pipeline.stage(kv_count)) + panel * k.raw.panel_bytes + offset
    target = k.ready.address(k.pipeline.stage(kv_count)) + 2 * panel * k.ready.panel_bytes + offset
    loaded = k.convert(kv_count, _chunks(config), functools.partial(_read_chunk, source), 2)
    _write_row(config, loaded, target, k.ready.panel_bytes, scales)


@cute.jit
def decode_keys(block: Block, work: WorkTile, counts: tuple[Int32, Int32]) -> tuple[Int32, Int32]:
    """Q arrives only once the previous work tile frees it, so the first key tile goes first."""
    q_count, kv_count = counts
    tile_keys = block.config.tile_keys
    warpgroup = cute.arch.make_warp_uniform(_thread(kv_count) // WARPGROUP_ROWS)
    for key in cutlass.range(0, work.keys, tile_keys, unroll=1):
        _decode_key_tile(block, kv_count, _key_scales(block, work, key))
        kv_count += 1
        if (key == 0) & block.has_rows(work, warpgroup):
            _decode_queries(block, work, warpgroup, q_count)
            q_count += 1
    return q_count, kv_count


def _value_coordinates(config: ForwardConfig, count: Int32) -> tuple[Int32, int, Int32]:
    """Returns this thread's first key, its number of keys, and which 8 features it has."""
    columns = config.head_dim_v // 8
    keys = config.tile_keys * columns // _THREADS
    return _thread(count) // columns * keys, keys, _thread(count) % columns


def _value_scales(block: Block, work: WorkTile, first: Int32) -> list[Int32]:
    key, _, column = _value_coordinates(block.config, first)
    row = work.k_scale_row + cutlass.min(first + key, work.keys - 1)
    address = scale_address(block.serving.scaling.v, work.kv_head, row, column >> 4, 8 * column)
    address += Int64(row >> 5 & 3)
    return [ptx.load_if(True, address + 16 * feature, 1)[0] for feature in range(8)]


def _decode_value_tile(block: Block, kv_count: Int32, scales: list[Int32]) -> None:
    v, (first, keys, column) = block.v, _value_coordinates(block.config, kv_count)
    source = v.raw.address(v.raw_pipeline.stage(kv_count)) + (column >> 4) * v.raw.panel_bytes
    source += chunk_offset(first, column >> 1 & 7) + column % 2 * 8
    target = v.ready.address(v.pipeline.stage(kv_count)) + (column >> 3) * v.ready.panel_bytes
    target += chunk_offset(first, column & 7)

    def below(address: Int32, rows: int) -> Int32:
        return (address ^ rows % 8 << 4) + rows * ROW_BYTES

    def load(key: int) -> list[Int32]:
        return ptx.load_shared(below(source, key), 8)

    for key, words in v.convert(kv_count, range(keys), load, 4):
        factors = [_scale_pair(scales[i], scales[i + 1], 0x5410) for i in (0, 2, 4, 6)]
        ptx.store_shared(below(target, key), _decode(block.config, words, factors))


@cute.jit
def decode_values(block: Block, work: WorkTile, kv_count: Int32) -> Int32:
    for key in cutlass.range(0, work.keys, block.config.tile_keys, unroll=1):
        _decode_value_tile(block, kv_count, _value_scales(block, work, key))
        kv_count += 1
    return kv_count
