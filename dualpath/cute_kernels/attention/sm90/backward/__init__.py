"""The attention backward kernels for Hopper."""
