"""The streaming GEMM's block for 4-bit weights on Hopper, on TMA and wgmma."""
