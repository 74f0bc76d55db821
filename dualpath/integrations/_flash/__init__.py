"""What the adapters for flash-attn's three versions, and for torch's attention ops, share."""
