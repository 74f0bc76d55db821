"""Blackwell's tensor memory, and the MMAs that accumulate in it.

Tensor memory has 128 lanes of 512 columns, with 32 bits in each cell. An address is
`lane << 16 | column`, and warp w reaches only the 32 lanes from `32 * (w % 4)` on. One thread
issues an MMA, a `copy_scales` or a `commit`. A whole warp does everything else.

An MMA has 128 rows in each of its `blocks`, which are one or a cluster of two. In a pair, each
block holds its own rows of A, half of B and all of B's scales, and the first block issues for both.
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
FRAGMENT_LANES = 16

_FP4 = torch.float4_e2m1fn_x2
_FORMATS = {
    torch.float16: 0,
    torch.bfloat16: 1,
    torch.float8_e4m3fn: 0,
    torch.float8_e5m2: 1,
    _FP4: 1,
}
_CORE_ROWS = 8  # A descriptor's stride leads from one group of this many rows to the next.
_VERSION, _SWIZZLE_128 = 1 << 14, 2 << 29  # These are in a descriptor's high word.
_PANEL_HIGH_WORD = _CORE_ROWS * ROW_BYTES >> 4 | _VERSION | _SWIZZLE_128
_SCALES_HIGH_WORD = _CORE_ROWS * 16 >> 4 | _VERSION


def allocate_all(result: Int32, blocks: int = 1) -> None:
    """Waits for all the columns, and writes their address to shared memory at `result`."""
    alloc = f"tcgen05.alloc.cta_group::{blocks}.sync.aligned.shared::cta.b32 [$0], $1;"
    ptx.asm_with_effect(alloc, result, Int32(COLUMNS))
    ptx.asm_with_effect(f"tcgen05.relinquish_alloc_permit.cta_group::{blocks}.sync.aligned;")


def free_all(address: Int32, blocks: int = 1) -> None:
    dealloc = f"tcgen05.dealloc.cta_group::{blocks}.sync.aligned.b32 $0, $1;"
    ptx.asm_with_effect(dealloc, address, Int32(COLUMNS))


def fence_before_sync() -> None:
    ptx.asm_with_effect("tcgen05.fence::before_thread_sync;")


def fence_after_sync() -> None:
    ptx.asm_with_effect("tcgen05.fence::after_thread_sync;")


def load(address: Int32, target: cute.Tensor) -> None:
    """Fills `target` with the floats in this thread's lane, from a column on."""
    addresses = [address + first for first in range(0, cute.size(target), LOAD_COLUMNS)]
    for i, word in enumerate(_load(f"32x32b.x{LOAD_COLUMNS}", LOAD_COLUMNS, addresses)):
        target[i] = ptx.reinterpret(word, Float32)


def load_fragments(address: Int32, columns: int) -> list[list[Float32]]:
    """Returns both halves of the warp's lanes, each in the layout that `common.mma` describes."""
    addresses = [
        address + (lane << 16 | first)
        for lane in (0, FRAGMENT_LANES)
        for first in range(0, columns, LOAD_COLUMNS)
    ]
    words = _load(f"16x256b.x{LOAD_COLUMNS // 8}", LOAD_COLUMNS // 2, addresses)
    values = [ptx.reinterpret(word, Float32) for word in words]
    return [values[: columns // 2], values[columns // 2 :]]


def _load(shape: str, words: int, addresses: Sequence[Int32]) -> list[Int32]:
    """The wait is in the same statement, so that the compiler can move no use ahead of it."""
    count = words * len(addresses)
    loads = (
        f"tcgen05.ld.sync.aligned.{shape}.b32 {ptx.operand_list(i * words, words)}, [${count + i}];"
        for i in range(len(addresses))
    )
    return ptx.asm_load(count, f"{' '.join(loads)} tcgen05.wait::ld.sync.aligned;", *addresses)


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


def commit_to_pair(barrier: cute.Pointer) -> None:
    """As `commit`, for a pair's work. It arrives at this barrier in both blocks."""
    opcode = "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster"
    statement = f"{{ .reg .b16 both; mov.b16 both, 3; {opcode}.b64 [$0], both; }}"
    ptx.asm_with_effect(statement, Int32(barrier.toint()))


def _start(address: Int32) -> Int32:
    return Int32(Uint32(address) >> 4) & 0x3FFF


def copy_scales(target: Int32, shared_address: Int32, blocks: int = 1) -> None:
    """Copies one atom of swizzled scales to tensor memory, ahead of the MMAs that follow."""
    descriptor = f".reg .b64 source; mov.b64 source, {{$1, {_SCALES_HIGH_WORD}}};"
    copy = f"tcgen05.cp.cta_group::{blocks}.32x128b.warpx4 [$0], source;"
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
    """Where the scales of A and of B are in tensor memory, one atom after another along K.

    They are E4M3 for FP4 elements, and else E8M0.
    """

    a: Int32
    b: Int32
    b_atoms: int = 1  # B has this many side by side, each for 128 of the product's columns.


@dataclass(frozen=True)
class Gemm:
    """A product of 128 rows a block by `columns`, summed in FP32."""

    a_dtype: torch.dtype
    b_dtype: torch.dtype
    columns: int | Int32
    blocks: int = 1

    def issue(
        self,
        acc: Int32,
        a: Panels | Int32,
        b: Panels,
        k: int,
        accumulate: Any,
        scales: Scales | None = None,
    ) -> None:
        """`a` is in shared memory, or at an address in tensor memory. In FP4, `k` counts pairs."""
        itemsize, fp4 = self.b_dtype.itemsize, self.b_dtype == _FP4
        kind = "mxf8f6f4.block_scale.block32" if scales else "f8f6f4" if itemsize == 1 else "f16"
        kind = "mxf4nvf4.block_scale.block16" if fp4 else kind
        majors = isinstance(a, Panels) and a.mn_major, b.mn_major
        for step in range(k * itemsize // K_BYTES):
            setup = ".reg .pred p; .reg .b64 a, b; setp.ne.b32 p, $4, 0;"
            setup += f" mov.b64 b, {{$2, {_PANEL_HIGH_WORD}}};"
            if isinstance(a, Panels):
                setup += f" mov.b64 a, {{$1, {_PANEL_HIGH_WORD}}};"
                source, a_word = "a", a.low_word(step, itemsize)
            else:
                source, a_word = "[$1]", a + step * K_BYTES // 4
            atom, byte = (step, 0) if fp4 else divmod(step, 4)
            scale_addresses = []
            if scales:
                columns = atom * SCALE_COLUMNS
                scale_addresses = [scales.a + columns, scales.b + columns * scales.b_atoms]
            operands = f"[$0], {source}, b, $3, {'[$5], [$6], ' if scales else ''}p"
            ptx.asm_with_effect(
                f"{{ {setup} tcgen05.mma.cta_group::{self.blocks}.kind::{kind} {operands}; }}",
                acc,
                a_word,
                b.low_word(step, itemsize),
                Int32(self._descriptor(*majors, byte if scales else None)),
                Int32(step > 0 or accumulate),
                *scale_addresses,
            )

    def _descriptor(self, a_mn_major: bool, b_mn_major: bool, scale_byte: int | None) -> Any:
        """Returns the instruction descriptor. `scale_byte` picks one of a row's four scales."""
        word = _FORMATS[self.a_dtype] << 7 | _FORMATS[self.b_dtype] << 10
        word |= a_mn_major << 15 | b_mn_major << 16 | self.blocks * ROWS >> 4 << 24
        if scale_byte is None:
            word |= 1 << 4  # The accumulator is FP32.
        elif self.b_dtype != _FP4:
            word |= scale_byte << 4 | scale_byte << 29 | 1 << 23  # The scales are E8M0.
        return self.columns >> 3 << 17 | word
