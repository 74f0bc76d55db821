"""Merging attention results in Triton."""
