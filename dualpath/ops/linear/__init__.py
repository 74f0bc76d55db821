"""A linear layer, with plain or quantized weights."""
