"""Latent attention for Hopper in CuTe DSL."""
