"""A grouped GEMM for few rows, which costs what reading the weights costs. It splits K."""
