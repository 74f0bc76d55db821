"""PTX instructions that the DSL lacks, and fallbacks for those that an older GPU lacks."""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Float64, Int32, Int64, cute
from cutlass._mlir.dialects import llvm

from dualpath.cute_kernels.jit import target

_REGISTER_CLASS = {Float32: "f", Float64: "d", Int32: "r", Int64: "l"}
_ACCESS = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}
_PAIR_MAGNITUDES = 0x7FFF7FFF
_TWICE_MINUS_ZERO = ~_PAIR_MAGNITUDES
EVEN_BYTES, ODD_BYTES = 0x6420, 0x7531  # Selectors for `prmt`.


def asm(result: Any, instruction: str, *operands: Any, volatile: bool = False) -> Any:
    """Emits inline PTX with one result.

    `volatile` stops LLVM from sinking it to its use, past a wait whose latency it should hide.
    """
    classes = [_REGISTER_CLASS[type(operand)] for operand in operands]
    return result(
        llvm.inline_asm(
            result.mlir_type,
            [operand.ir_value() for operand in operands],
            instruction,
            ",".join([f"={_REGISTER_CLASS[result]}", *classes]),
            has_side_effects=volatile,
        )
    )


def _arithmetic(opcode: str, first: Any, *others: Any) -> Any:
    """Emits an instruction on FP32 or FP64 operands, in the precision of the first."""
    real = type(first)
    registers = ", ".join(f"${i}" for i in range(len(others) + 2))
    return asm(real, f"{opcode}.f{real.width} {registers};", first, *map(real, others))


def exp2(x: Float32, volatile: bool = True) -> Float32:
    return asm(Float32, "ex2.approx.ftz.f32 $0, $1;", x, volatile=volatile)


def log2(x: Float32) -> Float32:
    return _arithmetic("lg2.approx.ftz", x)


def tanh(x: Float32) -> Float32:
    return _arithmetic("tanh.approx", x)


def reciprocal(x: Any) -> Any:
    return _arithmetic("rcp.approx.ftz", x)


def refined_reciprocal(x: Any) -> Any:
    """Improves `reciprocal` by one Newton step.

    In FP32 it equals the correctly rounded `1 / x` from 2^-126 to 2^125, which a test shows value
    by value. In FP64 it has about 40 bits.
    """
    estimate = reciprocal(x)
    return fma(estimate, fma(-x, estimate, 1.0), estimate)


def add(a: Any, b: Any) -> Any:
    """Unlike `+`, this is never fused into an FMA."""
    return _arithmetic("add.rn", a, b)


def subtract(a: Any, b: Any) -> Any:
    return _arithmetic("sub.rn", a, b)


def divide(a: Any, b: Any) -> Any:
    return _arithmetic("div.rn", a, b)


def multiply_toward_zero(a: Any, b: Any) -> Any:
    return _arithmetic("mul.rz", a, b)


def multiply_wide(a: Int32, b: int) -> tuple[Int32, Int32]:
    """Returns the low and the high word of an unsigned multiplication."""
    product = asm(Int64, f"mul.wide.u32 $0, $1, {b};", a)
    return Int32(product), Int32(product >> 32)


def multiply_high(a: Int32, b: Int32) -> Int32:
    return asm(Int32, "mul.hi.u32 $0, $1, $2;", a, b)


def fma(a: Any, b: Any, c: Any) -> Any:
    return _arithmetic("fma.rn", a, b, c)


def magnitude(x: Any) -> Any:
    return _arithmetic("abs", x)


def copy_sign(x: Any, sign: Any) -> Any:
    return _arithmetic("copysign", sign, x)


def minimum_or_nan(a: Float32, b: Any) -> Float32:
    return _arithmetic("min.NaN", a, b)


def maximum(a: Int32, b: Int32) -> Int32:
    """This is inline PTX because LLVM would reorder a tree of its own maxima."""
    return asm(Int32, "max.s32 $0, $1, $2;", a, b)


def reinterpret(value: Any, kind: Any) -> Any:
    return kind(llvm.bitcast(kind.mlir_type, value.ir_value()))


def bits_from(position: Int32) -> Int32:
    """Sets the bits from `position` up. Unlike a shift in LLVM, it is defined (as 0) from 32 on."""
    return asm(Int32, "shl.b32 $0, 0xFFFFFFFF, $1;", position)


def lop3_select(mask: int, where_set: Int32, elsewhere: Int32) -> Int32:
    """Takes the bits of `mask` from `where_set`, and the others from `elsewhere`."""
    return asm(Int32, f"lop3.b32 $0, $1, $2, {mask}, 0xE4;", where_set, elsewhere)


def lane_idx_volatile() -> Int32:
    """Rereads the lane index, so that values derived from it aren't kept live through a loop."""
    return asm(Int32, "mov.u32 $0, %laneid;", volatile=True)


def thread_idx_volatile() -> Int32:
    """As `lane_idx_volatile`, for the index within the block."""
    return asm(Int32, "mov.u32 $0, %tid.x;", volatile=True)


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Chooses without a branch. The result has the type of `if_true`."""
    kind = type(if_true)
    return kind(cutlass.select_(condition, if_true, kind(if_false)))


def and_volatile(word: Int32, mask: Int32) -> Int32:
    """Returns `word & mask` in a way that LLVM can't fold away."""
    return asm(Int32, "and.b32 $0, $1, $2;", word, mask, volatile=True)


def pack_pair(low: Float32, high: Float32, dtype: Any) -> Int32:
    """Rounds two floats to a 16-bit type, and packs them into one register."""
    kind = "bf16x2" if dtype is cutlass.BFloat16 else "f16x2"
    return asm(Int32, f"cvt.rn.{kind}.f32 $0, $2, $1;", low, high)


def unpack_pair(word: Int32, dtype: Any) -> list[Float32]:
    if dtype is cutlass.BFloat16:
        return [reinterpret(word << 16, Float32), reinterpret(word & -65536, Float32)]
    split = "{ .reg .b16 low, high; mov.b32 {low, high}, $1;"
    return [asm(Float32, f"{split} cvt.f32.f16 $0, {half}; }}", word) for half in ("low", "high")]


def multiply_pairs(a: Int32, b: Int32, dtype: Any) -> Int32:
    kind = "bf16x2" if dtype is cutlass.BFloat16 else "f16x2"
    if dtype is cutlass.BFloat16 and not target.traced().multiplies_bfloat:
        return bf16x2("fma.rn", a, b, _TWICE_MINUS_ZERO)
    return asm(Int32, f"mul.rn.{kind} $0, $1, $2;", a, b)


def larger_magnitudes(a: Int32, b: Int32, dtype: Any) -> Int32:
    """Compares two pairs of 16-bit floats by magnitude. It skips NaN, and signs are arbitrary."""
    kind = "bf16x2" if dtype is cutlass.BFloat16 else "f16x2"
    if not target.traced().compares_magnitudes:
        return asm(Int32, f"max.{kind} $0, $1, $2;", a & _PAIR_MAGNITUDES, b & _PAIR_MAGNITUDES)
    return asm(Int32, f"max.xorsign.abs.{kind} $0, $1, $2;", a, b)


def truncate_to_halves(low: Float32, high: Float32, limit: Int32) -> Int32:
    """Truncates to two FP16 values, clamped in magnitude to `limit`'s. NaN becomes the limit."""
    if not target.traced().compares_magnitudes:
        pair = asm(Int32, "cvt.rz.f16x2.f32 $0, $2, $1;", low, high)
        limited = asm(Int32, "min.f16x2 $0, $1, $2;", pair & _PAIR_MAGNITUDES, limit)
        return lop3_select(_PAIR_MAGNITUDES, limited, pair)
    steps = "cvt.rz.f16x2.f32 pair, $2, $1; min.xorsign.abs.f16x2 $0, pair, $3;"
    return asm(Int32, f"{{ .reg .b32 pair; {steps} }}", low, high, limit)


def prmt(low: Int32, high: Int32, selector: Any) -> Int32:
    return asm(Int32, "prmt.b32 $0, $1, $2, $3;", low, high, Int32(selector))


def bf16x2(opcode: str, *words: Any) -> Int32:
    registers = ", ".join(f"${i}" for i in range(len(words) + 1))
    return asm(Int32, f"{opcode}.bf16x2 {registers};", *map(Int32, words))


def operand_list(first: int, count: int) -> str:
    names = ", ".join(f"${first + i}" for i in range(count))
    return names if count == 1 else f"{{{names}}}"


def _predicated(flag: int, instruction: str) -> str:
    return f"{{ .reg .pred p; setp.ne.b32 p, ${flag}, 0; @p {instruction} }}"


def asm_with_effect(instruction: str, *operands: Any) -> None:
    classes = [_REGISTER_CLASS[type(operand)] for operand in operands]
    values = [operand.ir_value() for operand in operands]
    llvm.inline_asm(
        None, values, instruction, ",".join([*classes, "~{memory}"]), has_side_effects=True
    )


def asm_load(count: int, instruction: str, *operands: Any) -> list[Int32]:
    word = Int32.mlir_type
    loaded = llvm.inline_asm(
        word if count == 1 else llvm.StructType.get_literal([word] * count),
        [operand.ir_value() for operand in operands],
        instruction,
        ",".join([*["=&r"] * count, *(_REGISTER_CLASS[type(operand)] for operand in operands)]),
        has_side_effects=True,
    )
    if count == 1:
        return [Int32(loaded)]
    return [Int32(llvm.extractvalue(word, loaded, [i])) for i in range(count)]


def add_scaled(address: Int64, count: Int32, shift: int = 0) -> Int64:
    """Returns `address + (count << shift)`, for an unsigned `count`.

    ptxas would make that an IMAD.WIDE, which takes dozens of cycles while wgmma runs.
    """
    halves = f"shl.b32 low, $2, {shift}; shr.u32 high, $2, {32 - shift};"
    addition = "mov.b64 wide, {low, high}; add.s64 $0, $1, wide;"
    instruction = f"{{ .reg .b32 low, high; .reg .b64 wide; {halves} {addition} }}"
    return asm(Int64, instruction, address, count, volatile=True)


def load_if(condition: Boolean, address: Int64, size: int, fresh: bool = False) -> list[Int32]:
    """Loads `size` bytes of global memory, or returns zeros.

    Unless `fresh`, the load is non-coherent, so no running kernel may write those bytes.
    """
    return _load_if(condition, address, size, "ld.global.cg" if fresh else "ld.global.nc")


def load_cached_if(condition: Boolean, address: Int64, size: int) -> list[Int32]:
    """As `load_cached`, or returns zeros."""
    return _load_if(condition, address, size, "ld.global")


def _load_if(condition: Boolean, address: Any, size: int, opcode: str) -> list[Int32]:
    count = -(-size // 4)
    zeros = " ".join(f"mov.b32 ${i}, 0;" for i in range(count))
    load = f"{opcode}.{_ACCESS[size]} {operand_list(0, count)}, [${count + 1}];"
    return asm_load(count, f"{zeros} {_predicated(count, load)}", Int32(condition), address)


def load_acquire(address: Int64) -> Int32:
    return asm_load(1, "ld.acquire.gpu.global.b32 $0, [$1];", address)[0]


def store_release(address: Int64, value: Int32) -> None:
    asm_with_effect("st.release.gpu.global.b32 [$0], $1;", address, value)


def atom_inc(address: Int64, last: Int32) -> Int32:
    """Increments a counter and returns its old value. After `last` it wraps to 0."""
    return asm_load(1, "atom.acq_rel.gpu.global.inc.u32 $0, [$1], $2;", address, last)[0]


def atom_add_if(condition: Boolean, address: Int64) -> Int32:
    """Increments a counter and returns its old value, or returns 0. It orders nothing."""
    add = _predicated(1, "atom.relaxed.gpu.global.add.s32 $0, [$2], 1;")
    return asm_load(1, f"mov.b32 $0, 0; {add}", Int32(condition), address)[0]


def red_max(address: Int64, value: Int32) -> None:
    asm_with_effect("red.relaxed.gpu.global.max.s32 [$0], $1;", address, value)


def red_add_if(condition: Any, address: Int64, values: Sequence[Float32]) -> None:
    """Adds one float to global memory or, where the GPU `adds_vectors`, two or four."""
    vector = f".v{len(values)}" * (len(values) > 1)
    add = f"red.relaxed.gpu.global.add{vector}.f32 [$1], {operand_list(2, len(values))};"
    asm_with_effect(_predicated(0, add), Int32(condition), address, *values)


def red_release_if(condition: Boolean, address: Int64) -> None:
    """Increments a counter, after the accesses that a barrier has ordered before this thread."""
    add = "red.release.gpu.global.add.s32 [$1], 1;"
    asm_with_effect(_predicated(0, add), Int32(condition), address)


def load_shared(address: Int32, size: int) -> list[Int32]:
    count = -(-size // 4)
    return asm_load(
        count, f"ld.shared.{_ACCESS[size]} {operand_list(0, count)}, [${count}];", address
    )


def load_shared_if(condition: Boolean, address: Int32, size: int) -> list[Int32]:
    """As `load_shared`, or returns zeros."""
    return _load_if(condition, address, size, "ld.shared")


def load_shared_floats(address: Int32, count: int) -> list[Float32]:
    return [reinterpret(word, Float32) for word in load_shared(address, 4 * count)]


def ldmatrix(shared_address: Int32, transposed: bool) -> list[Int32]:
    """Loads four 8 x 8 matrices, addressed as in `stmatrix`."""
    shape = f"m8n8.x4{'.trans' if transposed else ''}"
    load = f"ldmatrix.sync.aligned.{shape}.shared.b16 {operand_list(0, 4)}, [$4];"
    return asm_load(4, load, shared_address)


def ldmatrix_bytes_trans(shared_address: Int32) -> list[Int32]:
    """Loads two 16 x 16 matrices of bytes, transposed. Lane i gives the address of row i."""
    load = f"ldmatrix.sync.aligned.m16n16.x2.trans.shared.b8 {operand_list(0, 4)}, [$4];"
    return asm_load(4, load, shared_address)


def cp_async_if(
    condition: Boolean, shared_address: Int32, address: Int64, l2_prefetch: int = 0
) -> None:
    """Starts a copy of 16 bytes, or of zeros. It brings `l2_prefetch` bytes around them to L2."""
    hint = f".L2::{l2_prefetch}B" if l2_prefetch else ""
    copy = f"cp.async.cg.shared.global{hint} [$1], [$2], 16, p;"
    asm_with_effect(
        f"{{ .reg .pred p; setp.eq.b32 p, $0, 0; {copy} }}",
        Int32(condition),
        shared_address,
        address,
    )


def cp_async_wait_all() -> None:
    asm_with_effect("cp.async.wait_all;")


def cp_async_commit_group() -> None:
    """Closes a group of copies, which may be empty."""
    asm_with_effect("cp.async.commit_group;")


def cp_async_wait_group(pending: int) -> None:
    asm_with_effect(f"cp.async.wait_group {pending};")


def griddepcontrol_launch_dependents() -> None:
    """Lets the next kernel start, if it has `use_pdl`. That one must then `griddepcontrol_wait`."""
    if target.traced().overlaps_launches:
        cute.arch.griddepcontrol_launch_dependents()


def griddepcontrol_wait() -> None:
    """Waits for the previous kernel to end. Before sm_90 it always has."""
    if target.traced().overlaps_launches:
        cute.arch.griddepcontrol_wait()


def load_cached(address: Int64, size: int) -> list[Int32]:
    """Loads through L1, but is never moved ahead of the wait for the kernel that wrote it."""
    count = -(-size // 4)
    return asm_load(
        count, f"ld.global.{_ACCESS[size]} {operand_list(0, count)}, [${count}];", address
    )


def load_shared_volatile(address: Int32) -> Int32:
    """Reloads a word that ptxas would otherwise keep in a register from an earlier load."""
    return asm_load(1, "ld.volatile.shared.b32 $0, [$1];", address)[0]


def prefetch_l2_if(condition: Boolean, address: Int64) -> None:
    asm_with_effect(_predicated(0, "prefetch.global.L2 [$1];"), Int32(condition), address)


def prefetch_l1(address: Int64) -> None:
    asm_with_effect("prefetch.global.L1 [$0];", address)


def store_if(
    condition: Any, address: Int64, size: int, words: Sequence[Int32], streaming: bool = False
) -> None:
    """What is `streaming` leaves L2 before other lines do."""
    store = f"st.global{'.cs' * streaming}.{_ACCESS[size]} [$1], {operand_list(2, len(words))};"
    asm_with_effect(_predicated(0, store), Int32(condition), address, *words)


def stmatrix(shared_address: Int32, words: Sequence[Int32]) -> None:
    """Stores four 8 x 8 matrices. Lane i gives the address of row i % 8 of matrix i // 8."""
    asm_with_effect(
        f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {operand_list(1, 4)};",
        shared_address,
        *words,
    )


def stmatrix_trans(shared_address: Int32, words: Sequence[Int32]) -> None:
    store = f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0], {operand_list(1, 4)};"
    asm_with_effect(store, shared_address, *words)


def store_shared(address: Int32, words: Sequence[Int32]) -> None:
    asm_with_effect(
        f"st.shared.{_ACCESS[4 * len(words)]} [$0], {operand_list(1, len(words))};", address, *words
    )


def store_shared_half(address: Int32, word: Int32) -> None:
    asm_with_effect("st.shared.u16 [$0], $1;", address, word)


def cp_async_bulk_load(shared_address: Int32, address: Int64, size: Int32, barrier: Int32) -> None:
    """Has TMA load `size` bytes, and count them on the mbarrier at `barrier`."""
    load = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    asm_with_effect(f"{load} [$0], [$1], $2, [$3];", shared_address, address, size, barrier)


def cp_async_bulk_store(address: Int64, shared_address: Int32, size: Int32) -> None:
    store = "cp.async.bulk.global.shared::cta.bulk_group"
    asm_with_effect(f"{store} [$0], [$1], $2;", address, shared_address, size)


def cp_reduce_async_bulk_add(address: Int64, shared_address: Int32, size: Int32) -> None:
    """Has TMA add `size` bytes of FP32 values to global memory."""
    add = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32"
    asm_with_effect(f"{add} [$0], [$1], $2;", address, shared_address, size)


def cp_async_word(shared_address: Int32, address: Int64, *size: Int32) -> None:
    """Starts a copy of 4 bytes. With a `size`, it reads only that many, and the rest become 0."""
    copy = f"cp.async.ca.shared.global [$0], [$1], 4{', $2' * len(size)};"
    asm_with_effect(copy, shared_address, address, *size)


def _mapa(rank: Int32, shared_address: Int32) -> Int32:
    return asm(Int32, "mapa.shared::cluster.u32 $0, $1, $2;", shared_address, rank)


def bar_sync_if(condition: Boolean, barrier: Int32 | int, threads: int) -> None:
    asm_with_effect(_predicated(0, f"bar.sync $1, {threads};"), Int32(condition), Int32(barrier))


def bar_arrive_if(condition: Boolean, barrier: Int32 | int, threads: int) -> None:
    asm_with_effect(_predicated(0, f"bar.arrive $1, {threads};"), Int32(condition), Int32(barrier))


def mbarrier_arrive_cluster_if(condition: Any, rank: Int32, barrier: Int32) -> None:
    """Arrives at the barrier that the block of `rank` has at this shared address."""
    arrive = _predicated(0, "mbarrier.arrive.shared::cluster.b64 _, [$1];")
    asm_with_effect(arrive, Int32(condition), _mapa(rank, barrier))


def st_async_cluster(rank: Int32, address: Int32, barrier: Int32, words: Sequence[Int32]) -> None:
    """Writes to the shared memory of the block of `rank`, and counts as one arrival there."""
    address, barrier = _mapa(rank, address), _mapa(rank, barrier)
    asm_with_effect(
        f"mbarrier.arrive.expect_tx.shared::cluster.b64 _, [$0], {4 * len(words)};", barrier
    )
    store = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [$0], $1, [$2];"
    for i, word in enumerate(words):
        asm_with_effect(store, address + 4 * i, word, barrier)


def st_async_vector_if(
    condition: Any, rank: Int32, address: Int32, barrier: Int32, words: Sequence[Int32]
) -> None:
    """Writes four words to the block of `rank`. Its barrier counts their bytes, and no arrival."""
    store = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
    text = _predicated(0, f"{store} [$1], {operand_list(3, 4)}, [$2];")
    asm_with_effect(text, Int32(condition), _mapa(rank, address), _mapa(rank, barrier), *words)


def fence_proxy_async_global() -> None:
    """Orders TMA's accesses to global memory with ordinary ones."""
    asm_with_effect("fence.proxy.async.global;")


def global_array(dtype: Any, address: Int64, alignment: int | None = None) -> cute.Tensor:
    """Views global memory from `address` on as an array of `dtype`."""
    pointer = cute.make_ptr(
        dtype, address, cutlass.AddressSpace.gmem, assumed_align=alignment or dtype.width // 8
    )
    return cute.make_tensor(pointer, cute.make_layout(1 << 30))
