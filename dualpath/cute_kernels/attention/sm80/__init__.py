"""Attention on `mma.sync`: the forward kernel, and the tiles that other kernels share with it."""
