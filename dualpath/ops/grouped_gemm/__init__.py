"""The grouped GEMM and its weight gradient."""
