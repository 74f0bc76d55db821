"""Latent attention. Its main kernels share the schedule, the setup and the merge."""
