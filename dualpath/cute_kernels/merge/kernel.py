"""Merges attention results, and computes that merge's gradient. Eight threads share a row."""

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, Uint64, cute

from dualpath.cute_kernels.common import elements, lanes, ptx
from dualpath.cute_kernels.jit.entry import entry_point_of
from dualpath.cute_kernels.merge.config import BLOCK_ROWS, LANES, MergeConfig
from dualpath.specs.activations import LOG2_E


class Rows(NamedTuple):
    """An address, and strides in elements."""

    address: Int64
    entry_stride: Int64
    token_stride: Int64
    head_stride: Int64


class Part(NamedTuple):
    out: Rows
    feature_stride: Int64
    lse: Rows


class Arguments(NamedTuple):
    merged: Part  # In the backward pass, this is its gradient.
    douts: Int64  # This buffer is contiguous.
    dlses: Rows  # These are the first part's, and the other parts' follow.
    count: Int32
    rows: Int64
    tokens: Int64
    heads: Int64
    features: Int32


class Row(NamedTuple):
    number: Int64
    exists: Boolean
    entry: Int64
    token: Int64
    head: Int64

    def address(self, rows: Rows, dtype: torch.dtype = torch.float32) -> Int64:
        offset = self.entry * rows.entry_stride + self.token * rows.token_stride
        return rows.address + (offset + self.head * rows.head_stride) * dtype.itemsize


class Source(NamedTuple):
    """One part's row."""

    address: Int64
    feature_stride: Int64
    live: Boolean  # A part that saw no key is never read.
    weight: Float32


@dataclass(frozen=True)
class MergeKernel:
    config: MergeConfig

    @cute.jit
    def __call__(self, parts: tuple, args: Arguments, stream: CUstream) -> None:
        blocks = Int32((args.rows + (BLOCK_ROWS - 1)) // BLOCK_ROWS)
        self.merge(parts, args).launch(
            grid=[blocks, 1, 1], block=[LANES, BLOCK_ROWS, 1], stream=stream
        )

    @cute.kernel
    def merge(self, parts: tuple, args: Arguments) -> None:
        (self._backward if self.config.backward else self._forward)(parts, args)

    @cute.jit
    def _forward(self, parts: tuple, args: Arguments) -> None:
        lane, row, width = cute.arch.thread_idx()[0], _own_row(args), self.config.width
        sources, lse = self._weigh_parts(parts, args, row)
        _store_float(row.exists & (lane == 0), row.address(args.merged.lse), lse)
        for feature in range(lane * width, args.features, LANES * width):
            self._merge_features(sources, args, row, feature)

    @cute.jit
    def _backward(self, parts: tuple, args: Arguments) -> None:
        lane, row, width = cute.arch.thread_idx()[0], _own_row(args), self.config.width
        sources, _ = self._weigh_parts(parts, args, row)
        dots = cute.make_rmem_tensor(self.config.max_parts, Float32)
        dots.fill(0.0)
        for feature in range(lane * width, args.features, LANES * width):
            self._differentiate_features(sources, args, row, feature, dots)
        self._differentiate_lses(sources, args, row, lane, dots)

    def _weigh_parts(self, parts: tuple, args: Arguments, row: Row) -> tuple[list[Source], Float32]:
        """Returns the parts' rows with their weights, and the merged LSE."""
        present = [row.exists & (args.count > i) for i in range(len(parts))]
        loaded = [
            elements.load_one(row.address(part.lse), valid, torch.float32)
            for part, valid in zip(parts, present, strict=True)
        ]
        lses = [ptx.select(valid, x, -math.inf) for valid, x in zip(present, loaded, strict=True)]
        largest = functools.reduce(cute.arch.fmax, lses)
        shift = ptx.select(largest == -math.inf, Float32(0), largest)
        terms = [ptx.exp2((lse - shift) * LOG2_E, volatile=False) for lse in lses]
        total = sum(terms[1:], terms[0])
        inverse = ptx.refined_reciprocal(ptx.select(total == 0.0, Float32(1), total))
        sources = [
            Source(
                row.address(part.out, self.config.part_dtype),
                part.feature_stride,
                # This compares bits, so that NaN counts as live however the DSL orders it.
                ptx.reinterpret(lse, Int32) != ptx.reinterpret(Float32(-math.inf), Int32),
                term * inverse,
            )
            for part, lse, term in zip(parts, lses, terms, strict=True)
        ]
        return sources, shift + ptx.log2(total) * math.log(2)

    def _merge_features(
        self, sources: list[Source], args: Arguments, row: Row, feature: Int32
    ) -> None:
        dtype = self.config.merged_dtype
        acc = [Float32(0)] * self.config.width
        for source, values in zip(sources, self._load_parts(sources, feature), strict=True):
            acc = [ptx.fma(source.weight, *pair) for pair in zip(values, acc, strict=True)]
        target = row.address(args.merged.out, dtype) + Int64(feature) * dtype.itemsize
        _store(row.exists, target, acc, dtype)

    def _differentiate_features(
        self, sources: list[Source], args: Arguments, row: Row, feature: Int32, dots: cute.Tensor
    ) -> None:
        """Writes these features of `douts`, and adds their terms of `dout . outs[i]` to `dots`."""
        dtype, upstream = self.config.part_dtype, args.merged
        start = row.address(upstream.out, self.config.merged_dtype)
        dout = self._load(
            row.exists, start, upstream.feature_stride, feature, self.config.merged_dtype
        )
        for i, values in enumerate(self._load_parts(sources, feature)):
            for value, gradient in zip(values, dout, strict=True):
                dots[i] = ptx.fma(value, gradient, dots[i])
            scaled = [ptx.select(sources[i].live, sources[i].weight * x, 0.0) for x in dout]
            offset = elements.matrix_offset(args.rows * i + row.number, feature, args.features)
            target = args.douts + offset * dtype.itemsize
            _store(row.exists & (args.count > i), target, scaled, dtype)

    def _differentiate_lses(
        self, sources: list[Source], args: Arguments, row: Row, lane: Int32, partial: cute.Tensor
    ) -> None:
        in_row = lanes.neighbours(LANES)
        dots = [lanes.reduce(partial[i], operator.add, in_row) for i in range(len(sources))]
        mean = Float32(0)
        for source, dot in zip(sources, dots, strict=True):
            mean = ptx.fma(source.weight, dot, mean)
        dlse = elements.load_one(row.address(args.merged.lse), row.exists, torch.float32)
        for i, (source, dot) in enumerate(zip(sources, dots, strict=True)):
            _store_float(
                row.exists & (args.count > i) & (lane == 0),
                row.address(args.dlses) + args.rows * (4 * i),
                ptx.select(source.live, source.weight * (dot - mean + dlse), 0.0),
            )

    def _load_parts(self, sources: list[Source], feature: Int32) -> list[list[Float32]]:
        return [
            self._load(live, address, feature_stride, feature, self.config.part_dtype)
            for address, feature_stride, live, _ in sources
        ]

    def _load(
        self, valid: Boolean, start: Int64, stride: Int64, feature: Int32, dtype: torch.dtype
    ) -> list[Float32]:
        """Loads `width` elements from `feature` on, or returns zeros."""
        if self.config.width == 1:
            address = start + Int64(feature) * stride * dtype.itemsize
            return [elements.load_one(address, valid, dtype)]
        address = start + Int64(feature) * dtype.itemsize
        offsets = range(0, self.config.width * dtype.itemsize, 16)
        return elements.widen(
            [w for at in offsets for w in ptx.load_if(valid, address + at, 16)], dtype
        )


def _own_row(args: Arguments) -> Row:
    number = Int64(cute.arch.block_idx()[0]) * BLOCK_ROWS + Int64(cute.arch.thread_idx()[1])
    position = Int64(Uint64(number) // Uint64(args.heads))
    entry = Int64(Uint64(position) // Uint64(args.tokens))
    token, head = position - entry * args.tokens, number - position * args.heads
    return Row(number, number < args.rows, entry, token, head)


def _store(valid: Boolean, address: Int64, values: list[Float32], dtype: torch.dtype) -> None:
    if len(values) == 1:
        ptx.store_if(valid, address, dtype.itemsize, elements.narrow(values * 2, dtype)[:1])
        return
    words = elements.narrow(values, dtype)
    for first in range(0, len(words), 4):
        ptx.store_if(valid, address + 4 * first, 16, words[first : first + 4])


def _store_float(valid: Boolean, address: Int64, value: Float32) -> None:
    _store(valid, address, [value], torch.float32)


def entry_point(config: MergeConfig) -> tuple[Any, ...]:
    return entry_point_of(MergeKernel(config), (Part,) * config.max_parts, Arguments)
