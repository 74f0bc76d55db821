"""Scratch memory of the backward pass. It has no padding, so empty sequences cost none.

Each array is divided by pack of heads. Within a pack, row `token * packed_heads + head` counts
tokens through the whole buffer, so a query tile's rows are neighbours.
"""

from dataclasses import dataclass

from cutlass import Int32, Int64

from dualpath.cute_kernels.attention.common.backward.arguments import BackwardArguments
from dualpath.cute_kernels.attention.common.backward.config import DQ_ACCUM_ROW_BYTES, CommonConfig

# With `rounds_dq`, a second word lies this many bytes after a semaphore. It counts the key tiles
# that have arrived, and in the end marks each token whose dQ is written.
TICKETS = 4


@dataclass(frozen=True)
class Scratch:
    config: CommonConfig
    args: BackwardArguments

    def statistics(self, pack: Int32, token: Int32) -> Int64:
        """Each row has its LSE in base 2, and its delta."""
        return self.args.statistics + self._index(pack, token) * (8 * self.config.packed_heads)

    def dq_accum(self, pack: Int32, panel: Int32, token: Int32) -> Int64:
        """Each row has a panel's columns of dQ in FP32, in the config's `dq_order`."""
        array, heads = pack * self.config.panels + panel, self.config.packed_heads
        if not self.config.last_panel_is_half:
            return self.args.dq_accum + self._index(array, token) * (DQ_ACCUM_ROW_BYTES * heads)
        first = self.args.dq_accum + self._index(array, Int32(0)) * (DQ_ACCUM_ROW_BYTES * heads)
        return first + Int64(token) * Int64(self.dq_row_bytes(panel) * heads)

    def dq_row_bytes(self, panel: Int32) -> Int32:
        if not self.config.last_panel_is_half:
            return Int32(DQ_ACCUM_ROW_BYTES)
        return DQ_ACCUM_ROW_BYTES >> Int32(panel == self.config.panels - 1)

    def semaphore(self, pack: Int32, panel: Int32, token: Int32) -> Int64:
        """It counts the key tiles that have added to the panel whose tile starts at `token`."""
        index = self._index(pack * self.config.panels + panel, token)
        return self.args.dq_semaphores + index * self.config.semaphore_bytes

    def _index(self, array: Int32, token: Int32) -> Int64:
        return Int64(array) * Int64(self.args.tokens) + Int64(token)


def chunk_offset(row: Int32, chunk: Int32) -> Int32:
    """Returns the byte offset of eight of a row's dQ values, swizzled against bank conflicts."""
    return ((row & 3) ^ chunk) * 32
