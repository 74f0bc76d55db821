"""Attention forward for sm_100 and sm_103, on tcgen05."""
