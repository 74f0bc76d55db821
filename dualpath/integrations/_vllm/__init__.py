"""The vLLM backend. Only `backends` imports vLLM, so the rest can be tested without it."""
