"""Picks and launches the block that streams a configuration's weights."""

from typing import Any

from dualpath.cute_kernels.grouped_gemm.streaming.arguments import StreamArguments
from dualpath.cute_kernels.grouped_gemm.streaming.config import StreamConfig
from dualpath.cute_kernels.grouped_gemm.streaming.sm80.block import Block as WarpMmaBlock
from dualpath.cute_kernels.grouped_gemm.streaming.sm90.kernel import HopperBlock
from dualpath.cute_kernels.jit.target import traced


def of(config: StreamConfig) -> Any:
    """Its `run` waits for the previous kernel when it needs tokens, and then lets the next start.

    So a kernel whose grouping reads memory that may be unfinished must wait before it calls `run`.
    With `is_only_tile`, all rows are one tile of group 0, whose weights it then fetches at once.
    A grouping may count in the shared memory at `spare`.
    """
    return HopperBlock if config.wgmma else WarpMmaBlock


def launch(config: StreamConfig, kernel: Any, args: StreamArguments, stream: Any) -> None:
    kernel.launch(
        grid=[args.blocks, 1, 1],
        min_blocks_per_mp=1,
        stream=stream,
        use_pdl=traced().overlaps_launches,
        **of(config).shape(),
    )
