"""Quantizes attention operands to MXFP8."""
