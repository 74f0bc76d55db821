"""Runs every transformers architecture, tiny and with random weights, against eager attention."""
