"""Grouped GEMM in CuTe DSL."""
