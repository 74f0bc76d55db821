"""Activations and quantization in CuTe DSL."""
