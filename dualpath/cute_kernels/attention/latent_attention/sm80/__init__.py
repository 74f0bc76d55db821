"""Latent attention on `mma.sync`."""
