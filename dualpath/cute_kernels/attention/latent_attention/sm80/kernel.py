"""Latent attention on `mma.sync`: a setup kernel, persistent blocks of eight warps, and a merge."""

from dataclasses import dataclass
from typing import Any

import torch
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from dualpath.cute_kernels.attention.latent_attention import merge, schedule, setup
from dualpath.cute_kernels.attention.latent_attention.arguments import Arguments
from dualpath.cute_kernels.attention.latent_attention.sm80.keys import THREADS
from dualpath.cute_kernels.attention.latent_attention.sm80.warp import Warp
from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.jit.entry import entry_point_of
from dualpath.cute_kernels.jit.target import traced


@dataclass(frozen=True)
class LatentKernel:
    dtype: torch.dtype

    @cute.jit
    def __call__(self, args: Arguments, stream: CUstream) -> None:
        setup.launch(args, stream)
        self.latent_attention_mma(args).launch(
            grid=[args.teams * args.team_size, 1, 1],
            block=[THREADS, 1, 1],
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=traced().overlaps_launches,
        )
        merge.launch(args, self.dtype, stream)

    @cute.kernel
    def latent_attention_mma(self, args: Arguments) -> None:
        warp = Warp.allocate(self.dtype, args)
        ptx.griddepcontrol_wait()
        ptx.griddepcontrol_launch_dependents()
        schedule.clear_merge_record(args)
        schedule.for_each_work(args, warp.attend, Int32(0))


def entry_point(dtype: torch.dtype) -> tuple[Any, ...]:
    return entry_point_of(LatentKernel(dtype), Arguments)
