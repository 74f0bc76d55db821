"""A TMA descriptor for each group, written on the device.

Each group's transposed data has a row stride of its own, which one descriptor can't express.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int16, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.panels import Descriptor
from dualpath.cute_kernels.grouped_gemm.sm90.config import TENSOR_MAP_BYTES


@dataclass(frozen=True)
class TensorMap:
    """The descriptor of a matrix of bytes, in global memory."""

    address: Int64

    def write(self, like: Descriptor, data: Int64, row_bytes: Int32) -> None:
        """One thread makes it describe dense rows at `data`, as many as `like` has."""
        cpasync.copy_tensormap(like.atom, self._pointer())
        replace = "tensormap.replace.tile.{}.global.b1024.{} [$0], {}$1;".format
        ptx.asm_with_effect(replace("global_address", "b64", ""), self.address, data)
        ptx.asm_with_effect(replace("global_dim", "b32", "0, "), self.address, row_bytes)
        ptx.asm_with_effect(replace("global_stride", "b64", "0, "), self.address, Int64(row_bytes))
        cpasync.fence_tma_desc_release()

    def acquire(self) -> None:
        """TMA caches descriptors, and an earlier launch may have had another at this address."""
        cpasync.fence_tma_desc_acquire(self._pointer())

    def load(
        self, place: tuple[Int32, Int32], target: Int32, barrier: Any, mcast_mask: Any = None
    ) -> None:
        """As `Box.load`, for a warp that has acquired the descriptor."""
        copy = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        operands = [target, self.address, *place, Int32(barrier.toint())]
        if mcast_mask is None:
            instruction = f"{copy} [$0], [$1, {{$2, $3}}], [$4];"
        else:
            multicast = f"{copy}.multicast::cluster [$0], [$1, {{$2, $3}}], [$4], mask;"
            instruction = f"{{ .reg .b16 mask; cvt.u16.u32 mask, $5; {multicast} }}"
            operands.append(Int32(Int16(mcast_mask)))
        with cute.arch.elect_one():
            ptx.asm_with_effect(instruction, *operands)

    def _pointer(self) -> cute.Pointer:
        space = cutlass.AddressSpace.gmem
        return cute.make_ptr(Int64, self.address, space, assumed_align=TENSOR_MAP_BYTES)
