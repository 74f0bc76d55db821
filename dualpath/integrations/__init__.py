"""Adapters for flash-attn, FlashMLA, `torch.nn.attention`, transformers and vLLM."""
