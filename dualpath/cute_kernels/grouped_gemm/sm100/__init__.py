"""The grouped GEMM on tcgen05, for sm_100 and sm_103."""
