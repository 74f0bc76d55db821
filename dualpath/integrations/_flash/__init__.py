"""What the adapters for flash-attn's three versions share."""
