"""Grouped GEMM in Triton."""
