"""A mixture-of-experts layer in Triton, around the grouped GEMM."""
