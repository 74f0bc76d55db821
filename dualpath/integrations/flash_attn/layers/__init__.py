"""The part of `flash_attn.layers` that dualpath has."""
