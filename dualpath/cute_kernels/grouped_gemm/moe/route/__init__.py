"""The routing kernels of an expert layer, launched by themselves."""
