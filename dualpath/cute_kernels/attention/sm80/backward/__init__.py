"""Attention backward on `mma.sync`."""
