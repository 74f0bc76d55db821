"""Quantizes attention operands to MXFP8 on Hopper."""
