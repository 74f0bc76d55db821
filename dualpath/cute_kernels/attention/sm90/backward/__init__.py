"""Attention's backward pass. Metadata, TMA and masks come from the forward package."""
