"""The grouped GEMM on Hopper, with TMA and wgmma."""
