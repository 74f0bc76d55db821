"""Packed and dense attention, forward and backward."""
