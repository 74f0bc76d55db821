"""The parts of the grouped GEMM that every architecture shares."""
