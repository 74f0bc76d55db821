"""Runs a sample of flash-attn's own tests. `docs/flash-attn-tests.md` gives the method."""
