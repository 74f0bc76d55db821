"""The expert layer on `mma.sync`, for sm_8x and sm_12x."""
