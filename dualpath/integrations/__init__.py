"""Adapters for code written against flash-attn, `torch.nn.attention` or transformers."""
