"""One kernel, whose warps take rows of Q, then of K, then of V, and last the new lengths.

A warp stays within one token. A thread takes two vectors of one row: one from each half of the
rotated features, or of the rest. So it has both members of its pairs, and may write over them.

In a decode step the time goes to a chain of dependent loads, so each thread starts all the loads
that it can before it uses any.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
import torch
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, Int64, cute

from dualpath.cute_kernels.common import elements, ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.jit.entry import entry_point_of
from dualpath.cute_kernels.jit.target import traced
from dualpath.cute_kernels.rotary import indices
from dualpath.cute_kernels.rotary.arguments import Arguments, Matrix, Operand, Rotation, Rows
from dualpath.cute_kernels.rotary.config import VECTOR, WARPS, RotaryConfig

Words = list[Int32]


class Work(NamedTuple):
    """A thread's two vectors."""

    entry: Int32
    token: Int32
    head: Int32
    vectors: tuple[Int32, Int32]
    exist: tuple[Boolean, Boolean]
    rotated: Boolean


@dataclass(frozen=True)
class RotaryKernel:
    config: RotaryConfig

    @cute.jit
    def __call__(self, args: Arguments, stream: CUstream) -> None:
        self.rotate_and_append(args).launch(
            grid=[args.blocks, 1, 1],
            block=[32 * WARPS, 1, 1],
            stream=stream,
            use_pdl=traced().overlaps_launches,
        )

    @cute.kernel
    def rotate_and_append(self, args: Arguments) -> None:
        warp = cute.arch.block_idx()[0] * WARPS + cute.arch.warp_idx()
        rotates = cutlass.const_expr(self.config.table_dtype is not None)
        if warp < args.q.end:
            self._move(args, args.q, warp, rotates, False)
        elif cutlass.const_expr(self.config.cache_dtype is not None):
            if warp < args.k.end:
                self._move(args, args.k, warp - args.q.end, rotates, True)
            elif warp < args.v.end:
                self._move(args, args.v, warp - args.k.end, False, True)
            else:
                _follow_previous_kernel()
                indices.write_total(args, (warp - args.v.end) * 32 + cute.arch.lane_idx())

    def _move(self, args: Arguments, x: Operand, warp: Int32, rotates: bool, appends: bool) -> None:
        dtype = self.config.dtype
        target_dtype = self.config.cache_dtype if appends and self.config.cache_dtype else dtype
        work = _own_work(x, warp, args.rotation.half if rotates else Int32(0))
        source = _row(x.source, work.entry, work.token, work.head)
        _follow_previous_kernel()
        vectors = [
            _load_vector(exists, source + Int64(vector * (VECTOR * dtype.itemsize)), dtype)
            for vector, exists in zip(work.vectors, work.exist, strict=True)
        ]
        owner = indices.find_owner(x.cu_seqlens, work.entry, work.token, args.batch)
        first_position = indices.load_index(x.positions, owner) if rotates else None
        first_place = indices.load_index(args.cache.places, owner) if appends else None
        if target_dtype != dtype:
            address = indices.address_in(x.descale, owner.sequence, work.head)
            (descale,) = ptx.load_if(owner.exists & work.exist[0], address, 4, fresh=True)

        if rotates:
            rotation = args.rotation
            position, turns = indices.counted_on(first_position, x.positions, owner, rotation.rows)
            cos, sin = (self._angles(each, position, work) for each in (rotation.cos, rotation.sin))
        entry, token, kept = work.entry, work.token, Boolean(True)
        if appends:
            entry, token, kept = indices.find_slot(args.cache, first_place, owner)
        if rotates:
            vectors = self._rotate(vectors, cos, sin, rotation, turns & work.rotated)

        target = _row(x.target, entry, token, work.head)
        for words, vector, exists in zip(vectors, work.vectors, work.exist, strict=True):
            if target_dtype != dtype:
                divisor = ptx.reinterpret(descale, Float32)
                scaled = [ptx.divide(value, divisor) for value in elements.widen(words, dtype)]
                words = elements.to_fp8(scaled, target_dtype == torch.float8_e5m2)
            address = target + Int64(vector * (VECTOR * target_dtype.itemsize))
            for first in range(0, len(words), 4):
                part = words[first : first + 4]
                ptx.store_if(kept & exists, address + 4 * first, 4 * len(part), part)

    def _angles(self, table: Matrix, position: Int32, work: Work) -> Words:
        """The table's entries for the thread's pairs. All heads read them, so L1 keeps them."""
        assert self.config.table_dtype is not None
        interleaved = self.config.interleaved
        size = self.config.table_dtype.itemsize * (VECTOR // 2 if interleaved else VECTOR)
        words: Words = []
        for vector in work.vectors[: 1 + interleaved]:
            offset = Int64(ptx.select(work.rotated, vector, 0) * size)
            address = table.address + Int64(position) * table.row_stride + offset
            for first in range(0, size, 16):
                words += ptx.load_cached(address + first, min(size, 16))
        return words

    def _rotate(
        self, vectors: list[Words], cos: Words, sin: Words, rotation: Rotation, turns: Boolean
    ) -> list[Words]:
        dtype, table_dtype, _, _ = self.config
        assert table_dtype is not None
        given = [*vectors[0], *vectors[1]]
        values = elements.widen(given, dtype)
        cosines, sines = (elements.widen(words, table_dtype) for words in (cos, sin))
        for pair, (cosine, sine) in enumerate(zip(cosines, sines, strict=True)):
            i, j = (2 * pair, 2 * pair + 1) if self.config.interleaved else (pair, pair + VECTOR)
            a, b, sine = values[i], values[j], _multiply(sine, rotation.sign)
            values[i] = ptx.subtract(_multiply(a, cosine), _multiply(b, sine))
            values[j] = ptx.add(_multiply(b, cosine), _multiply(a, sine))
        pairs = zip(elements.narrow(values, dtype), given, strict=True)
        words = [ptx.select(turns, turned, unturned) for turned, unturned in pairs]
        return [words[: len(words) // 2], words[len(words) // 2 :]]


def _own_work(x: Operand, warp: Int32, half: Int32) -> Work:
    flat_token = divide(warp, x.warps_per_token)
    entry = divide(flat_token, x.tokens)
    in_token = (warp - flat_token * x.warps_per_token) * 32 + cute.arch.lane_idx()
    threads_per_row = (x.vectors + 1) >> 1
    head = divide(in_token, threads_per_row)
    in_row = in_token - head * threads_per_row
    rotated = in_row < half
    first = ptx.select(rotated, in_row, in_row + half)
    second = first + ptx.select(rotated, half, threads_per_row - half)
    exist = head < x.heads, (head < x.heads) & (second < x.vectors)
    return Work(entry, flat_token - entry * x.tokens, head, (first, second), exist, rotated)


def _follow_previous_kernel() -> None:
    """The launch overlaps the kernel before it, and lets the attention's launch overlap it too."""
    ptx.griddepcontrol_wait()
    ptx.griddepcontrol_launch_dependents()


def _row(rows: Rows, entry: Int32, token: Int32, head: Int32) -> Int64:
    offset = Int64(entry) * rows.entry_stride + Int64(token) * rows.token_stride
    return rows.address + offset + Int64(head) * rows.head_stride


def _load_vector(valid: Boolean, address: Int64, dtype: torch.dtype) -> Words:
    offsets = range(0, VECTOR * dtype.itemsize, 16)
    return [word for at in offsets for word in ptx.load_if(valid, address + at, 16, fresh=True)]


def _multiply(a: Float32, b: Float32) -> Float32:
    """Unlike `*`, this is never fused into an FMA, so the bits are those of the other paths."""
    return ptx.asm(Float32, "mul.rn.f32 $0, $1, $2;", a, b)


def entry_point(config: RotaryConfig) -> tuple[Any, ...]:
    return entry_point_of(RotaryKernel(config), Arguments)
