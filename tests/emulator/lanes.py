"""A warp's values are numpy arrays of 32 lanes, which are never changed in place."""

import numpy as np

from tests.emulator.faults import Illegal

U8, U16, U32, U64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
S32, S64, F32, F64, BOOL = map(np.dtype, ("i4", "i8", "f4", "f8", bool))
UNSIGNED = {x.itemsize: x for x in (U8, U16, U32, U64)}

# Floats narrower than 32 bits, and pairs of floats, are held as their bits.
DTYPES = {
    **{f"{kind}{8 * size}": x for kind in "bu" for size, x in UNSIGNED.items()},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in UNSIGNED},
    **dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2", "ue8m0x2"), U16),
    **dict.fromkeys(("f16x2", "bf16x2"), U32),
    "e2m1x2": U8,
    "f32": F32,
    "f32x2": U64,
    "f64": F64,
    "pred": BOOL,
}

LANES = np.arange(32)
ALL = np.ones(32, bool)  # A full mask is always this very object, so `is` can test for it.
ONLY = list(np.eye(32, dtype=bool))
ALL_BYTES, NO_BYTES = ALL.tobytes(), bytes(32)


def narrowed(mask, condition):
    """The lanes of `mask` in which `condition` holds. It is `mask` itself if all, None if none."""
    both = condition if mask is ALL else condition & mask
    packed = both.tobytes()
    return None if packed == NO_BYTES else mask if packed == mask.tobytes() else both


def union(first, second):
    both = first | second
    return ALL if both.tobytes() == ALL_BYTES else both


def from_bits(word):
    return ALL if word == 0xFFFFFFFF else (word >> LANES & 1).astype(bool)


def to_bits(mask):
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


def active(mask):
    return mask.nonzero()[0].tolist()


def is_uniform(values):
    packed = values.tobytes()
    return packed == packed[: values.itemsize] * len(values)


def uniform(values, mask=ALL):
    """The one value of an operand that the ISA wants to be the same in all lanes."""
    values = values if mask is ALL else values[mask]
    if not is_uniform(values):
        raise Illegal("an operand differs between the lanes of a warp")
    return values.item(0)


def grouped(values, mask):
    """Yields each distinct value among the lanes of `mask`, with the lanes that hold it."""
    live = values if mask is ALL else values[mask]
    if is_uniform(live):
        yield live.item(0), mask
    else:
        for value in np.unique(live).tolist():
            yield value, mask & (values == value)


def parts(values, dtype):
    """Views values as a type of another width."""
    return np.ascontiguousarray(values).view(dtype)


class Pending:
    """Stands in a register for one row of an asynchronous result.

    It has no dtype, so an instruction that reads it calls `view`, which asks the result whether it
    is ready. A move copies it as it is, since the assembler removes such moves.
    """

    __slots__ = ("result", "row")
    dtype = None

    def __init__(self, result, row):
        self.result, self.row = result, row

    def view(self, dtype):
        result = self.result
        if not result.ready:
            result.read_early()
        values = result.rows[self.row]
        return values if values.dtype is dtype else values.view(dtype)


class Undefined:
    """Stands in a register for a load of unwritten memory, which is a fault only once it is used.

    Kernels load whole records, of which some fields may never have been written.
    """

    dtype = None

    def __init__(self, values, warp, lanes, fault):
        self.values, self._warp, self.lanes, self._fault = values, warp, lanes, fault

    def view(self, dtype):
        if (self._warp.strand.mask & self.lanes).any():
            raise self._fault
        return self.values.view(dtype)
