"""Rotary embeddings and the KV cache's append in Triton."""
