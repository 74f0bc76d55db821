"""Rotary embeddings, alone or on the way into a KV cache."""
