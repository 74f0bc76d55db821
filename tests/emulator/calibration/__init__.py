"""Kernels of other projects that work on the real parts, which show how to read the ISA."""
