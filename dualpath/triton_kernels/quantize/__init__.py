"""Activations and quantization in Triton."""
