"""Attention forward for Hopper: persistent blocks of one loader and 2 or 3 maths warpgroups."""

from dataclasses import dataclass
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels.attention import loaders_sm90 as loaders
from dualpath.cute_kernels.attention.arguments import Arguments
from dualpath.cute_kernels.attention.block_sm90 import Block, Descriptors, describe
from dualpath.cute_kernels.attention.config_sm90 import ForwardConfig
from dualpath.cute_kernels.attention.maths_sm90 import MathsWarpgroup
from dualpath.cute_kernels.attention.metadata import Metadata, SetupKernel
from dualpath.cute_kernels.attention.padding import clear_padding
from dualpath.cute_kernels.placeholders import placeholder

# Maths warpgroups -> registers per (loader, maths) thread. Together they are what a block gets.
_REGISTERS = {2: (40, 232), 3: (32, 160)}


@dataclass(frozen=True)
class ForwardKernel:
    config: ForwardConfig

    @cute.jit
    def __call__(self, args: Arguments, stream: CUstream) -> None:
        config = self.config
        descriptors = describe(config, args)
        SetupKernel(config.tile_rows // config.packed_heads, config.packed_heads).launch(
            args, stream
        )
        self.attention_forward(args, descriptors).launch(
            grid=[args.blocks, 1, 1],
            block=[128 * (1 + config.warpgroups), 1, 1],
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def attention_forward(self, args: Arguments, descriptors: Descriptors) -> None:
        block = Block.allocate(self.config, args, descriptors)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        if warp == 0:
            with cute.arch.elect_one():
                block.initialize()
        elif warp == 1:
            for descriptor in descriptors:
                cpasync.prefetch_descriptor(descriptor.atom)
        cute.arch.sync_threads()

        loader_registers, maths_registers = _REGISTERS[self.config.warpgroups]
        if warp < 4:
            cute.arch.setmaxregister_decrease(loader_registers)
            # Waits for the setup kernel. Maths warps touch no global memory before they get a unit.
            cute.arch.griddepcontrol_wait()
            if warp == 0:
                loaders.schedule_and_load_queries(block)
            elif warp == 1:
                loaders.load_keys(block)
            elif warp == 2:
                loaders.load_values(block)
            else:
                clear_padding(args, Metadata.of(args))
        else:
            cute.arch.setmaxregister_increase(maths_registers)
            MathsWarpgroup.create(block, warp - 4).run()


def entry_point(config: ForwardConfig) -> tuple[Any, ...]:
    """The function to compile and the arguments to compile it against."""
    return ForwardKernel(config), placeholder(Arguments), cute.runtime.make_fake_stream()
