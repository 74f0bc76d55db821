"""The GEMMs of two MXFP8 or NVFP4 operands on GPUs without block-scaled MMAs."""
