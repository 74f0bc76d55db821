"""What all the latent attention kernels are built around. Imports no DSL."""

TILE_ROWS = 64
