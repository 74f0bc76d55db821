"""Runs a few lines of PTX as a kernel, for the emulator's own tests."""

import struct
import textwrap

import torch

from dualpath.runtime import architectures
from tests.emulator import ptx
from tests.emulator.device import Device
from tests.emulator.grid import Launch
from tests.emulator.kernel import Kernel

_FRAME = """
.extern .shared .align 1024 .b8 dynamic[];
.visible .entry snippet(.param .u64 first) {
  .reg .pred %p<8>, leader, first_warp, first_block;
  .reg .b16 %h<8>;
  .reg .b32 %r<16>, thread, shared, own_shared;
  .reg .b64 %d<8>, global, own_global;
  mov.u32 thread, %tid.x;
  mov.u32 shared, dynamic;
  ld.param.u64 global, [first];
  mad.lo.u32 own_shared, thread, 16, shared;
  mad.wide.u32 own_global, thread, 16, global;
  setp.eq.u32 leader, thread, 0;
  setp.lt.u32 first_warp, thread, 32;
  setp.eq.u32 first_block, %ctaid.x, 0;
  BODY
  ret;
}
"""


def wait(barrier, parity=0):
    """One line that waits for a phase of an mbarrier."""
    test = f"mbarrier.try_wait.parity.shared.b64 done, [{barrier}], {parity};"
    return f"{{ .reg .pred done; AGAIN: {test} @!done bra AGAIN; }}"


def launch(body, tensor, warps=2, blocks=1, registers=64, shared_bytes=16384, **options):
    """In `body`, `global` and `shared` are addresses, and each thread owns 16 bytes of both."""
    (function,) = ptx.parse(_FRAME.replace("BODY", textwrap.dedent(body))).values()
    kernel, address = Kernel(function, registers), struct.pack("Q", tensor.data_ptr())
    return Launch(kernel, (blocks, 1, 1), (32 * warps, 1, 1), [address], shared_bytes, **options)


def device_with(tensor, gpu="sm_100", empty=False, **options):
    device = Device(architectures.named(gpu, 2), **options)
    device.memory.add(tensor, empty)
    return device


def run(body, tensor=None, schedule="late", **options):
    """Returns the tensor, which by default has four zeros for each thread of four warps."""
    tensor = torch.zeros(128, 4, dtype=torch.int32) if tensor is None else tensor
    device_with(tensor, schedule=schedule).run(launch(body, tensor, **options))
    return tensor
