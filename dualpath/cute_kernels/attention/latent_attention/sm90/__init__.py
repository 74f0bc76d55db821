"""Latent attention for Hopper."""
