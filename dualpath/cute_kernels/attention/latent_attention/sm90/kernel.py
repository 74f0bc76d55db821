"""Latent attention for Hopper: a setup kernel, persistent blocks, and a merge.

A block is a producer warpgroup and two consumer warpgroups. A tile of keys is loaded once, and
serves as the values too. Each launch overlaps the one before it.
"""

from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute
from cutlass.cute.nvgpu import cpasync

from dualpath.cute_kernels.attention.latent_attention import merge, setup
from dualpath.cute_kernels.attention.latent_attention.arguments import Arguments
from dualpath.cute_kernels.attention.latent_attention.sm90.block import Block, describe
from dualpath.cute_kernels.attention.latent_attention.sm90.config import LatentConfig
from dualpath.cute_kernels.attention.latent_attention.sm90.consumer import Follower, Leader
from dualpath.cute_kernels.attention.latent_attention.sm90.producer import produce
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.jit.entry import entry_point_of

# Registers per thread. Together they use all that a block gets.
_PRODUCER, _LEADER, _FOLLOWER = 64, 240, 200


@dataclass(frozen=True)
class LatentKernel:
    config: LatentConfig

    @cute.jit
    def __call__(self, args: Arguments, stream: CUstream) -> None:
        descriptors = describe(self.config, args)
        setup.launch(args, stream)
        self.latent_attention(args, descriptors).launch(
            grid=[args.teams * args.team_size, 1, 1],
            block=[3 * 128, 1, 1],
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=True,
        )
        merge.launch(args, self.config.dtype, stream)

    @cute.kernel
    def latent_attention(self, args: Arguments, descriptors: Any) -> None:
        block = Block.allocate(self.config, args, descriptors)
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        if warp == 0:
            with cute.arch.elect_one():
                block.initialize()
        if cutlass.const_expr(descriptors is not None):  # noqa: SIM102
            if warp == 1:
                cpasync.prefetch_descriptor(descriptors.latent.atom)
                cpasync.prefetch_descriptor(descriptors.k_rope.atom)
        cute.arch.sync_threads()
        ptx.griddepcontrol_wait()
        ptx.griddepcontrol_launch_dependents()
        if warp < 4:
            cute.arch.setmaxregister_decrease(_PRODUCER)
            produce(block)
        elif warp < 8:
            cute.arch.setmaxregister_increase(_LEADER)
            Leader.create(block).run()
        else:
            cute.arch.setmaxregister_increase(_FOLLOWER)
            Follower.create(block).run()


def entry_point(config: LatentConfig) -> tuple[Any, ...]:
    return entry_point_of(LatentKernel(config), Arguments)
