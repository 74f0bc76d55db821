"""A mixture-of-experts layer, around the grouped GEMM."""
