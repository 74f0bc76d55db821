"""The host function that a kernel is compiled as. It reads the struct that `launcher.py` packs."""

import itertools
from collections.abc import Iterator
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Int64, cute


def entry_point_of(kernel: Any, *records: Any) -> tuple[Any, ...]:
    """The function to compile, and the arguments to compile it against.

    `kernel` is called with one argument for each of `records`, and then the stream. A record is a
    named tuple of DSL number types or of further records, or a plain tuple of records.
    """

    @cute.jit
    def entry(address: Int64, stream: CUstream) -> None:
        kernel(*_read(records, address, itertools.count(0, 8)), stream)

    return entry, Int64(0), cute.runtime.make_fake_stream()


def _read(kind: Any, address: Int64, offsets: Iterator[int]) -> Any:
    if isinstance(kind, tuple):
        return tuple(_read(each, address, offsets) for each in kind)
    if issubclass(kind, tuple):
        return kind(*_read(tuple(kind.__annotations__.values()), address, offsets))
    return cute.make_tensor(cute.make_ptr(kind, address + next(offsets)), cute.make_layout(1))[0]
