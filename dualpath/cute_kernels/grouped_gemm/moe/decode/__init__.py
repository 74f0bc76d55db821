"""The expert layer for a decode of a few tokens, on the streaming GEMM."""
