"""Writes and reads the table of groups that `specs.groups` describes."""

import triton
import triton.language as tl

from dualpath.specs import buffers
from dualpath.specs import groups as spec

scale_place = triton.jit(spec.scale_place)

_ROWS_PER_ENTRY = tl.constexpr(buffers.GROUP_PADDING)
_FIELDS = tl.constexpr(len(spec.Entry._fields))
_CHUNK = tl.constexpr(256)


@triton.jit(do_not_specialize=["stride", "groups", "rows", "padded_capacity", "packed_capacity"])
def place_groups(
    sizes: tl.tensor, stride: tl.int64, clamped_sizes: tl.tensor, table: tl.tensor,
    groups: tl.int32, rows: tl.int32, padded_capacity: tl.int32, packed_capacity: tl.int32,
    PACKING: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Every program scans all the sizes, and the programs share out each group's table entries."""
    if EARLY:
        tl.extra.cuda.gdc_launch_dependents()
    zero = tl.zeros([], tl.int32)
    start, rows_before, padded_before, packed_before = zero, zero, zero, zero
    while start <= groups:
        group = start + tl.arange(0, _CHUNK)
        real = group < groups
        size = tl.load(sizes + group.to(tl.int64) * stride, real, other=rows).to(tl.int64)
        size = tl.minimum(tl.maximum(size, 0), rows)
        end = rows_before + tl.cumsum(size, 0)
        first = tl.minimum(end - size, rows).to(tl.int32)
        own = tl.minimum(end, rows).to(tl.int32) - first
        live = tl.where(real, own, 0)
        padded = (live + (_ROWS_PER_ENTRY - 1)) & -_ROWS_PER_ENTRY
        packed = (live + (PACKING - 1)) & -PACKING
        padded_first = padded_before + tl.cumsum(padded, 0) - padded
        packed_first = packed_before + tl.cumsum(packed, 0) - packed
        rows_before += tl.sum(live, 0)
        padded_before += tl.sum(padded, 0)
        packed_before += tl.sum(packed, 0)
        padded = tl.where(group == groups, padded_capacity - padded_first, padded)
        packed = tl.where(group == groups, packed_capacity - packed_first, packed)
        if clamped_sizes is not None:  # noqa: SIM102
            if tl.program_id(0) == 0:
                tl.store(clamped_sizes + group, own, real)

        entry = spec.Entry(first, own, padded_first, padded, packed_first, packed, live, group)
        step, most_entries = tl.program_id(0), tl.max(padded, 0) // _ROWS_PER_ENTRY
        while step < most_entries:
            target = table + (padded_first // _ROWS_PER_ENTRY + step) * _FIELDS
            for field in tl.static_range(_FIELDS):
                tl.store(target + field, entry[field], padded // _ROWS_PER_ENTRY > step)
            step += tl.num_programs(0)
        start += _CHUNK


@triton.jit
def _field(entry: tl.tensor, INDEX: tl.constexpr, UNIT: tl.constexpr) -> tl.tensor:
    """Loads a field. Dividing and multiplying shows the compiler that `UNIT` divides it."""
    return tl.load(entry + INDEX) // UNIT * UNIT


@triton.jit
def find(table: tl.tensor, padded_row: tl.tensor, EARLY: tl.constexpr) -> spec.Entry:
    """Returns the entry of this row's group. If `EARLY`, it first waits for the table's kernel."""
    if EARLY:
        tl.extra.cuda.gdc_wait()
    entry = table + padded_row // _ROWS_PER_ENTRY * _FIELDS
    return spec.Entry(
        first=_field(entry, 0, 1),
        rows=_field(entry, 1, 1),
        padded_first=_field(entry, 2, _ROWS_PER_ENTRY),
        padded_rows=_field(entry, 3, _ROWS_PER_ENTRY),
        packed_first=_field(entry, 4, 32),
        packed_rows=_field(entry, 5, 32),
        live_rows=_field(entry, 6, 1),
        group=_field(entry, 7, 1),
    )
