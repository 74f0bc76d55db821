"""Debug mode's checks of positions, slots, lengths and pages, which it reads on the host."""

from torch import Tensor

from dualpath.reference import rotary as reference
from dualpath.specs.rotary import PADDING, AppendCall, RotaryCall


def check(call: RotaryCall) -> None:
    _check_indices("positions", call.positions, len(call.cos), f"cos has {len(call.cos)} rows")


def check_append(call: AppendCall) -> None:
    """Names the first token that kernels would skip or leave unrotated, unless it is padding."""
    if call.slots is None:
        _check_sequences(call)
        return
    slots = call.k_cache.shape[0] * call.k_cache.shape[1]
    _check_indices("slots", call.slots, slots, f"k_cache has {slots} slots")
    if call.cos is not None and call.positions is not None:
        _check_indices("positions", call.positions, len(call.cos), f"cos has {len(call.cos)} rows")


def _first(wrong: Tensor) -> list[tuple[int, ...]]:
    return [tuple(place) for place in wrong.nonzero()[:1].tolist()]


def _check_indices(name: str, indices: Tensor, end: int, why: str) -> None:
    for place in _first((indices < PADDING) | (indices >= end)):
        raise ValueError(f"{name}{list(place)} is {int(indices[place])}; {why}")


def _check_sequences(call: AppendCall) -> None:
    assert call.seqlens is not None
    for name, prefix, side, x in (
        ("cu_seqlens", call.cu_seqlens, "k", call.k),
        ("cu_seqlens_q", call.cu_seqlens_q, "q", call.q),
    ):
        if prefix is not None and x is not None:
            _check_prefix(name, prefix, side, len(x))
    for (b,) in _first(call.seqlens < 0):
        raise ValueError(f"seqlens[{b}] is {int(call.seqlens[b])}; it must not be negative")
    _check_room(call, call.seqlens)
    if call.cos is None:
        return
    rows = len(call.cos)
    _check_rotated("k", call.k, call.cu_seqlens, reference.key_positions(call), rows)
    if call.q is not None:
        _check_rotated("q", call.q, call.cu_seqlens_q, reference.query_positions(call), rows)


def _check_prefix(name: str, prefix: Tensor, side: str, rows: int) -> None:
    for (i,) in _first((prefix < 0) | (prefix > rows)):
        raise ValueError(f"{name}[{i}] is {int(prefix[i])}; {side} has {rows} rows")
    for (i,) in _first(prefix.diff() < 0):
        raise ValueError(
            f"{name}[{i + 1}] is {int(prefix[i + 1])}, after {int(prefix[i])}; it must not decrease"
        )


def _check_room(call: AppendCall, seqlens: Tensor) -> None:
    (pages, page_size), table = call.k_cache.shape[:2], call.page_table
    room = page_size * (1 if table is None else table.shape[1])
    sequence, index = reference.owners(call.k, call.cu_seqlens)
    for place in _first((sequence >= 0) & (reference.slots_of(call) < 0)):
        b = int(sequence[place])
        row = int(seqlens[b]) + int(index[place])
        if row >= room or table is None:
            raise ValueError(
                f"seqlens[{b}] is {int(seqlens[b])}, which puts k{list(place)} in row {row}, "
                f"outside the cache; it has room for {room} keys a sequence"
            )
        page = int(table[b, row // page_size])
        raise ValueError(
            f"page_table[{b}, {row // page_size}] is {page}; k_cache has {pages} pages"
        )


def _check_rotated(
    name: str, x: Tensor, prefix: Tensor | None, positions: Tensor, rows: int
) -> None:
    outside = (positions < 0) | (positions >= rows)
    for place in _first(outside & (reference.owners(x, prefix)[0] >= 0)):
        position = (
            f"position {int(positions[place])}" if positions[place] >= 0 else "a negative position"
        )
        raise ValueError(f"{name}{list(place)} is at {position}; cos has {rows} rows")
