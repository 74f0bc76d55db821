"""The grouped GEMM on block-scaled `mma.sync`, for sm_12x. It extends the warp-MMA kernel."""
