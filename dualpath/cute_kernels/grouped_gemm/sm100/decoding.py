"""The warpgroups that decode quantized weights into tensor memory, where they are the A operand.

A thread has one feature, and each warpgroup takes its own slice of every step.
"""

from cutlass import Int32, cute

from dualpath.cute_kernels.common import ptx, tcgen05
from dualpath.cute_kernels.common.dtypes import element_type
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.common.panels import chunk_offset
from dualpath.cute_kernels.grouped_gemm.common import decoding
from dualpath.cute_kernels.grouped_gemm.sm100.block import Block, arrive_at_first_block
from dualpath.cute_kernels.grouped_gemm.sm100.config import DECODING_WARPGROUPS


def decode_step(block: Block, warp: Int32, memory: Int32, count: Int32) -> None:
    """`warp` is the index among the decoding warps. It passes on that the stage is full, too."""
    warpgroup, first_row = warp >> 2, 32 * (warp & 3)
    block.pipeline.consumer_wait(count)
    pairs = _decode(block, block.pipeline.stage(count), first_row + cute.arch.lane_idx(), warpgroup)
    slice_count = DECODING_WARPGROUPS * count + warpgroup
    block.ready.producer_acquire(slice_count)
    tcgen05.fence_after_sync()
    tcgen05.store(memory + (first_row << 16) + block.slice_column(slice_count), pairs)
    tcgen05.wait_store()
    tcgen05.fence_before_sync()
    arrive_at_first_block(block.ready.full_barrier(slice_count))


def _decode(block: Block, stage: Int32, row: Int32, warpgroup: Int32) -> list[Int32]:
    """Returns a slice's pairs, in the order that the setup kernel gives the tokens."""
    config, weights = block.config, block.config.storage.weights
    dtype, blocks = element_type(config.dtype), max(config.slice_k // weights.block, 1)
    first = divide(warpgroup * config.slice_k, weights.block) * weights.scale_bytes
    address = block.scales.address(stage) + row * (4 * config.scale_words) + first
    scales = ptx.load_shared(address, blocks * weights.scale_bytes)
    factors, quarters = decoding.factors_of(weights, scales, blocks, dtype), []
    for quarter in range(4):
        chunk = chunk_offset(row, 4 * warpgroup + quarter)
        words = ptx.load_shared(block.weights.address(stage) + chunk, 16)
        own = factors[quarter * blocks // 4 :]
        quarters.append(decoding.decode(config.storage, words, own, dtype))
    return [pair for four in zip(*quarters, strict=True) for pair in four]
