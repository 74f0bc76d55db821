"""Blackwell's tensor memory, and the MMAs that accumulate in it. Every MMA here has 128 rows.

Tensor memory has 128 lanes of 512 columns, with 32 bits in each cell. An address is
`lane << 16 | column`, and warp w reaches only the 32 lanes from `32 * (w % 4)` on. One thread
issues an MMA, a `copy_scales` or a `commit`. A whole warp does everything else.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from cutlass import Float32, Int32, Uint32, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.panels import ROW_BYTES

ROWS, COLUMNS = 128, 512
K_BYTES = 32  # One MMA sums over this much of a row.
SCALE_COLUMNS = 4  # The scales of 128 rows, four to a row, take this many columns.
LOAD_COLUMNS, STORE_COLUMNS = 32, 16

_FORMATS = {torch.float16: 0, torch.bfloat16: 1, torch.float8_e4m3fn: 0, torch.float8_e5m2: 1}
_CORE_ROWS = 8  # A descriptor's stride leads from one group of this many rows to the next.
_VERSION, _SWIZZLE_128 = 1 << 14, 2 << 29  # These are in a descriptor's high word.
_PANEL_HIGH_WORD = _CORE_ROWS * ROW_BYTES >> 4 | _VERSION | _SWIZZLE_128
_SCALES_HIGH_WORD = _CORE_ROWS * 16 >> 4 | _VERSION


def allocate_all(result: Int32) -> None:
    """Waits for all the columns, and writes their address to shared memory at `result`."""
    alloc = "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [$0], $1;"
    ptx.asm_with_effect(alloc, result, Int32(COLUMNS))
    ptx.asm_with_effect("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;")


def free_all(address: Int32) -> None:
    dealloc = "tcgen05.dealloc.cta_group::1.sync.aligned.b32 $0, $1;"
    ptx.asm_with_effect(dealloc, address, Int32(COLUMNS))


def fence_before_sync() -> None:
    ptx.asm_with_effect("tcgen05.fence::before_thread_sync;")


def fence_after_sync() -> None:
    ptx.asm_with_effect("tcgen05.fence::after_thread_sync;")


def load(address: Int32, target: cute.Tensor) -> None:
    """Fills `target` with the floats in this thread's lane, from a column on.

    The wait is in the same statement, so that the compiler can move no use ahead of it.
    """
    count = cute.size(target)
    firsts = range(0, count, LOAD_COLUMNS)
    loads = (
        f"tcgen05.ld.sync.aligned.32x32b.x{LOAD_COLUMNS}.b32 "
        f"{ptx.operand_list(first, LOAD_COLUMNS)}, [${count + i}];"
        for i, first in enumerate(firsts)
    )
    statement = f"{' '.join(loads)} tcgen05.wait::ld.sync.aligned;"
    for i, word in enumerate(ptx.asm_load(count, statement, *(address + x for x in firsts))):
        target[i] = ptx.reinterpret(word, Float32)


def store(address: Int32, words: Sequence[Int32]) -> None:
    """Starts to write this thread's lane, from a column on. `wait_store` waits for it."""
    shape = f"32x32b.x{STORE_COLUMNS}"
    statement = f"tcgen05.st.sync.aligned.{shape}.b32 [$0], {ptx.operand_list(1, STORE_COLUMNS)};"
    for first in range(0, len(words), STORE_COLUMNS):
        ptx.asm_with_effect(statement, address + first, *words[first : first + STORE_COLUMNS])


def wait_store() -> None:
    ptx.asm_with_effect("tcgen05.wait::st.sync.aligned;")


def commit(barrier: cute.Pointer) -> None:
    """Arrives at `barrier` once all that this thread has issued is complete."""
    statement = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [$0];"
    ptx.asm_with_effect(statement, Int32(barrier.toint()))


def _start(address: Int32) -> Int32:
    return Int32(Uint32(address) >> 4) & 0x3FFF


def copy_scales(target: Int32, shared_address: Int32) -> None:
    """Copies one atom of swizzled scales to tensor memory, ahead of the MMAs that follow."""
    descriptor = f".reg .b64 source; mov.b64 source, {{$1, {_SCALES_HIGH_WORD}}};"
    copy = "tcgen05.cp.cta_group::1.32x128b.warpx4 [$0], source;"
    ptx.asm_with_effect(f"{{ {descriptor} {copy} }}", target, _start(shared_address))


class Panels(NamedTuple):
    """An operand in shared memory. K runs along the panels' rows, or if `mn_major` down them."""

    address: Int32
    panel_bytes: int
    mn_major: bool = False

    def low_word(self, step: int, itemsize: int) -> Int32:
        """Returns the part of the descriptor that says where one MMA's slice of K is."""
        if self.mn_major:
            offset, leading = step * K_BYTES // itemsize * ROW_BYTES, self.panel_bytes >> 4
        else:
            panel, byte = divmod(step * K_BYTES, ROW_BYTES)
            offset, leading = panel * self.panel_bytes + byte, 1
        return _start(self.address) + (leading << 16 | offset >> 4)


class Scales(NamedTuple):
    """Where the E8M0 scales of A and of B are in tensor memory, one atom after another."""

    a: Int32
    b: Int32


@dataclass(frozen=True)
class Gemm:
    """A product of 128 rows by `columns`, summed in FP32."""

    a_dtype: torch.dtype
    b_dtype: torch.dtype
    columns: int

    def issue(
        self,
        acc: Int32,
        a: Panels | Int32,
        b: Panels,
        k: int,
        accumulate: Any,
        scales: Scales | None = None,
    ) -> None:
        """`a` is in shared memory, or at an address in tensor memory."""
        itemsize = self.b_dtype.itemsize
        kind = "mxf8f6f4.block_scale.block32" if scales else "f8f6f4" if itemsize == 1 else "f16"
        for step in range(k * itemsize // K_BYTES):
            setup = ".reg .pred p; .reg .b64 a, b; setp.ne.b32 p, $4, 0;"
            setup += f" mov.b64 b, {{$2, {_PANEL_HIGH_WORD}}};"
            if isinstance(a, Panels):
                setup += f" mov.b64 a, {{$1, {_PANEL_HIGH_WORD}}};"
                source, a_word = "a", a.low_word(step, itemsize)
            else:
                source, a_word = "[$1]", a + step * K_BYTES // 4
            atom, byte = divmod(step, 4)
            scale_addresses = [x + atom * SCALE_COLUMNS for x in scales or ()]
            operands = f"[$0], {source}, b, $3, {'[$5], [$6], ' if scales else ''}p"
            ptx.asm_with_effect(
                f"{{ {setup} tcgen05.mma.cta_group::1.kind::{kind} {operands}; }}",
                acc,
                a_word,
                b.low_word(step, itemsize),
                Int32(self._descriptor(b.mn_major, byte if scales else None)),
                Int32(step > 0 or accumulate),
                *scale_addresses,
            )

    def _descriptor(self, b_mn_major: bool, scale_byte: int | None) -> int:
        """Returns the instruction descriptor. `scale_byte` picks one of a row's four scales."""
        word = _FORMATS[self.a_dtype] << 7 | _FORMATS[self.b_dtype] << 10 | b_mn_major << 16
        word |= self.columns >> 3 << 17 | ROWS >> 4 << 24
        if scale_byte is None:
            return word | 1 << 4  # The accumulator is FP32.
        return word | scale_byte << 4 | scale_byte << 29 | 1 << 23  # The scales are E8M0.
