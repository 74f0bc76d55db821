"""Attention for sequences with few queries, on every NVIDIA GPU."""
