"""Merging attention results, forward and backward."""
