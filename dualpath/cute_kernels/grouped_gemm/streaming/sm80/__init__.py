"""The streaming GEMM's block for any NVIDIA GPU, on `cp.async` and `mma.sync`."""
