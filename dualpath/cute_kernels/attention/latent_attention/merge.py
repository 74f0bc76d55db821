"""The last kernel: it merges the splits of each pass, and writes the rows of no sequence.

A block takes a row at a time, and a thread four of its features.
"""

import functools
import math
from typing import Any

import cutlass
import torch
from cutlass import Boolean, Float32, Int32, Int64, cute

from dualpath.cute_kernels.attention.common.arguments import element_address
from dualpath.cute_kernels.attention.latent_attention.arguments import (
    Arguments,
    load_record,
    merge_record_address,
    partial_address,
    span_address,
)
from dualpath.cute_kernels.attention.latent_attention.config import TILE_ROWS
from dualpath.cute_kernels.common import elements, ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.jit.target import traced
from dualpath.specs import latent_attention as spec
from dualpath.specs.activations import LOG2_E

THREADS = spec.LATENT_SIZE // 4
_BLOCKS_PER_RECORD = 8
_SPLITS_AT_ONCE = 8


def blocks_of(args: Arguments) -> Int32:
    """With one block fewer than a multiple, a block's rows come from different records."""
    return _BLOCKS_PER_RECORD * args.teams * args.team_size - 1


@cute.jit
def launch(args: Arguments, dtype: cutlass.Constexpr, stream: Any) -> None:
    latent_merge(args, dtype).launch(
        grid=[blocks_of(args), 1, 1],
        block=[THREADS, 1, 1],
        stream=stream,
        use_pdl=traced().overlaps_launches,
    )


@cute.kernel
def latent_merge(args: Arguments, dtype: cutlass.Constexpr) -> None:
    records = args.teams * args.team_size
    # Each lane looks at one of the rows that could fall to this block. There are at most 10.
    candidate = cute.arch.block_idx()[0] + cute.arch.lane_idx() * blocks_of(args)
    row = divide(candidate, records)
    owner = candidate - row * records
    ptx.griddepcontrol_wait()
    ptx.griddepcontrol_launch_dependents()
    record = ptx.load_if(row < TILE_ROWS, merge_record_address(args, owner), 16, fresh=True)
    has_padding = load_record(args.workspace)[spec.HAS_PADDING]
    wanted = Int32(cute.arch.vote_ballot_sync(row < record[spec.ROWS]))
    while wanted != 0:
        lane = Int32(cute.arch.popc((wanted & -wanted) - 1))
        wanted &= wanted - 1
        _merge_row(
            args,
            dtype,
            cute.arch.shuffle_sync(owner, lane),
            cute.arch.shuffle_sync(row, lane),
            cute.arch.shuffle_sync(record[spec.FIRST_ROW], lane),
            cute.arch.shuffle_sync(record[spec.SPLITS], lane),
        )
    if has_padding != 0:
        _write_padding(args, dtype)


@cute.jit
def _merge_row(
    args: Arguments,
    dtype: cutlass.Constexpr,
    owner: Int32,
    row: Int32,
    first_row: Int32,
    splits: Int32,
) -> None:
    state = cute.make_rmem_tensor(6, Float32)  # Four features, their weights' sum, and the shift.
    state.fill(0.0)
    state[5] = -Float32.inf
    for first in cutlass.range(0, splits, _SPLITS_AT_ONCE, unroll=1):
        _add_splits(args, state, owner, row, first, splits)
    factor = ptx.select(state[4] == 0.0, Float32(0), ptx.reciprocal(state[4]))
    token = divide(first_row + row, args.heads)
    values = [state[0] * factor, state[1] * factor, state[2] * factor, state[3] * factor]
    lse = state[5] + ptx.log2(state[4]) * math.log(2)
    _store_row(args, dtype, token, first_row + row - token * args.heads, values, lse, Boolean(True))


def _add_splits(
    args: Arguments, state: cute.Tensor, owner: Int32, row: Int32, first: Int32, splits: Int32
) -> None:
    """All the loads start before any is used."""
    loaded = []
    for split in (first + i for i in range(_SPLITS_AT_ONCE)):
        slot = 2 * (owner + split * args.team_size) + Int32(split == 0)
        address, exists = partial_address(args, slot, row), split < splits
        (lse,) = ptx.load_if(exists, address + 4 * spec.LATENT_SIZE, 4, fresh=True)
        words = ptx.load_if(exists, address + Int64(16 * cute.arch.thread_idx()[0]), 16, fresh=True)
        loaded.append((exists, lse, words))
    lses = [ptx.select(exists, ptx.reinterpret(x, Float32), -math.inf) for exists, x, _ in loaded]
    largest = functools.reduce(cute.arch.fmax, lses, state[5])
    shift = ptx.select(largest == -math.inf, Float32(0), largest)
    kept, *weights = (ptx.exp2((x - shift) * LOG2_E, volatile=False) for x in (state[5], *lses))
    sums = [state[i] * kept for i in range(5)]
    for weight, (_, _, words) in zip(weights, loaded, strict=True):
        terms = [*elements.widen(words, torch.float32), Float32(1)]
        sums = [ptx.fma(weight, term, total) for term, total in zip(terms, sums, strict=True)]
    for i, value in enumerate([*sums, largest]):
        state[i] = value


def _store_row(
    args: Arguments,
    dtype: torch.dtype,
    token: Int32,
    head: Int32,
    values: list[Float32],
    lse: Float32,
    with_out: Boolean,
) -> None:
    thread = cute.arch.thread_idx()[0]
    address = element_address(args.out, Int32(0), token, head, 2) + Int64(8 * thread)
    ptx.store_if(with_out, address, 8, elements.narrow(values, dtype))
    address = element_address(args.lse, Int32(0), token, head, 4)
    ptx.store_if((thread == 0) & (args.lse.address != 0), address, 4, [ptx.reinterpret(lse, Int32)])


@cute.jit
def _write_padding(args: Arguments, dtype: cutlass.Constexpr) -> None:
    first = cute.arch.block_idx()[0]
    for token in cutlass.range(first, args.queries.rows, blocks_of(args), unroll=1):
        sequence, step = Int32(0), args.batch
        while step > 1:
            step = (step + 1) >> 1
            probe = cutlass.min(sequence + step, args.batch - 1)
            start = load_record(span_address(args, probe))[spec.Q_START]
            sequence = ptx.select(start <= token, probe, sequence)
        span = load_record(span_address(args, sequence))
        if (token < span[spec.Q_START]) | (token >= span[spec.Q_START] + span[spec.Q_LENGTH]):
            for head in cutlass.range(args.heads, unroll=1):
                zeros, no_keys = [Float32(0)] * 4, Float32(-math.inf)
                _store_row(args, dtype, token, head, zeros, no_keys, args.clear_out != 0)
