"""The kernel's launch arguments."""

from typing import NamedTuple

from cutlass import Int32, Int64
from torch import Tensor

from dualpath.cute_kernels.attention.common.arguments import Operand
from dualpath.cute_kernels.common import ptx
from dualpath.specs.sequence_scales import ATOM_BYTES, TILE


class Integers(NamedTuple):
    """A strided vector of int32 or int64. Address 0 means absent."""

    address: Int64
    byte_stride: Int64
    itemsize: Int32


class Arguments(NamedTuple):
    x: Operand
    data: Int64
    scales: Int64
    cu_seqlens: Integers
    seqlens: Integers
    batch: Int32
    dense: Int32
    rebase: Int32
    rows: Int32  # This counts one batch entry when dense, and else the whole buffer.
    heads: Int32
    size: Int32
    blocks: Int32


def integers_of(tensor: Tensor | None) -> Integers:
    if tensor is None:
        return Integers(address=0, byte_stride=0, itemsize=0)
    return Integers(tensor.data_ptr(), tensor.stride(0) * tensor.itemsize, tensor.itemsize)


def load_integer(vector: Integers, index: Int32) -> Int64:
    """An absent vector gives 0. There is no branch, so several loads can be in flight at once."""
    address, present = vector.address + Int64(index) * vector.byte_stride, vector.address != 0
    (low,) = ptx.load_if(present, address, 4)
    (high,) = ptx.load_if(present & (vector.itemsize == 8), address + 4, 4)
    wide = (Int64(high) << 32) | (Int64(low) & 0xFFFFFFFF)
    return ptx.select(vector.itemsize == 8, wide, Int64(low))


def all_rows(args: Arguments) -> Int32:
    return ptx.select(args.dense != 0, args.batch * args.rows, args.rows)


def scale_tiles(args: Arguments) -> Int32:
    return all_rows(args) // TILE + args.batch


def panels(args: Arguments) -> Int32:
    return (args.size + (TILE - 1)) // TILE


def atom_address(args: Arguments, head: Int32, tile: Int32, panel: Int32) -> Int64:
    atom = (head * scale_tiles(args) + tile) * panels(args) + panel
    return args.scales + Int64(atom) * ATOM_BYTES
