"""Attention in CuTe DSL."""
