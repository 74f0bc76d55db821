"""Attention forward for Hopper: persistent blocks of one loader and 2 or 3 maths warpgroups.

8-bit operands add a converter warpgroup between them.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels.attention import loaders_sm90 as loaders
from dualpath.cute_kernels.attention.arguments import Arguments, Serving
from dualpath.cute_kernels.attention.block_sm90 import Block, Descriptors, describe
from dualpath.cute_kernels.attention.config_sm90 import WARPGROUP_ROWS, ForwardConfig
from dualpath.cute_kernels.attention.decoder_sm90 import Decoder
from dualpath.cute_kernels.attention.maths_sm90 import MathsWarpgroup
from dualpath.cute_kernels.attention.metadata import Metadata, SetupKernel
from dualpath.cute_kernels.attention.padding import clear_padding
from dualpath.cute_kernels.attention.pieces import COUNTERS
from dualpath.cute_kernels.attention.transposer_sm90 import transpose_values
from dualpath.cute_kernels.placeholders import placeholder


def _registers(config: ForwardConfig) -> tuple[int, int, int]:
    """Per (loader, converter, maths) thread. Together they are what a block gets."""
    if config.converters == 2:
        return 24, 48, 192
    if config.raw_slots:
        return (24, 72, 208) if config.microscaled else (32, 48, 216)
    return (40, 0, 232) if config.warpgroups == 2 else (32, 0, 160)


@dataclass(frozen=True)
class ForwardKernel:
    config: ForwardConfig

    @cute.jit
    def __call__(self, args: Arguments, serving: Serving, stream: CUstream) -> None:
        config = self.config
        descriptors = describe(config, args, serving)
        SetupKernel(
            config.tile_rows // config.packed_heads,
            config.packed_heads,
            WARPGROUP_ROWS // config.packed_heads,
            COUNTERS * config.piece_warps,
            config.page_rows > 0,
            config.microscaled,
        ).launch(args, stream, serving)
        self.attention_forward(args, serving, descriptors).launch(
            grid=[args.blocks, 1, 1],
            block=[
                128 * (1 + bool(config.raw_slots) * config.converters + config.warpgroups),
                1,
                1,
            ],
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def attention_forward(
        self, args: Arguments, serving: Serving, descriptors: Descriptors
    ) -> None:
        config = self.config
        block = Block.allocate(config, args, serving, descriptors)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        if warp == 0:
            with cute.arch.elect_one():
                block.initialize()
        elif warp == 1:
            for descriptor in descriptors:
                cpasync.prefetch_descriptor(descriptor.atom)
        block.clear_unloaded_panels()
        cute.arch.sync_threads()

        loader_registers, converter_registers, maths_registers = _registers(config)
        first_maths_warp = 4 + 4 * config.converters if config.raw_slots else 4
        if warp < 4:
            cute.arch.setmaxregister_decrease(loader_registers)
            # Waits for the setup kernel. The others touch no global memory before they get a unit.
            cute.arch.griddepcontrol_wait()
            if warp == 0:
                loaders.schedule_and_load_queries(block)
            elif warp == 1:
                loaders.load_keys(block)
            elif warp == 2:
                loaders.load_values(block)
            else:
                clear_padding(args, Metadata.of(args), config.out_dtype.itemsize)
        elif warp < first_maths_warp:
            if cutlass.const_expr(config.converters == 2):
                if warp < 8:
                    cute.arch.setmaxregister_decrease(32)
                    Decoder(block, cute.arch.thread_idx()[0] & 127, True, False).run()
                else:
                    cute.arch.setmaxregister_decrease(40)
                    Decoder(block, cute.arch.thread_idx()[0] & 127, False, True).run()
            elif cutlass.const_expr(config.microscaled):
                cute.arch.setmaxregister_decrease(converter_registers)
                Decoder(block, cute.arch.thread_idx()[0] & 127, True, True).run()
            elif cutlass.const_expr(config.fp8):
                cute.arch.setmaxregister_decrease(converter_registers)
                transpose_values(block, warp & 3)
        else:
            cute.arch.setmaxregister_increase(maths_registers)
            MathsWarpgroup.create(block, warp - first_maths_warp).run()


def entry_point(config: ForwardConfig) -> tuple[Any, ...]:
    """The function to compile and the arguments to compile it against."""
    arguments = placeholder(Arguments), placeholder(Serving)
    return ForwardKernel(config), *arguments, cute.runtime.make_fake_stream()
