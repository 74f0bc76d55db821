"""Merging attention results in CuTe DSL."""
