"""Latent attention in Triton."""
