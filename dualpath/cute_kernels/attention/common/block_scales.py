"""Where the MXFP8 scales that `specs.sequence_scales` lays out are in global memory."""

from cutlass import Int32, Int64, Uint32

from dualpath.cute_kernels.attention.common.arguments import Descale, descale_address
from dualpath.cute_kernels.common import ptx
from dualpath.specs.sequence_scales import ATOM_BYTES


def scale_address(scales: Descale, head: Int32, row: Int32, atom: Int32, line: Int32) -> Int64:
    """Returns the address of a line's four scales, in the scale tile of `row`."""
    within = atom * ATOM_BYTES + (line & 31) * 16 + (line >> 5 & 3) * 4
    return descale_address(scales, head, row >> 7) + Int64(Uint32(within))


def row_scales(scales: Descale, head: Int32, row: Int32, panel: Int32) -> Int32:
    """Loads the four scales of one panel of a row of Q or K."""
    return ptx.load_if(True, scale_address(scales, head, row, panel, row), 4)[0]
