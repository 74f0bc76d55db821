"""The constants of NVFP4's arithmetic."""

BLOCK = 16
LARGEST_PRODUCT = 6.0 * 448.0  # The largest element times the largest scale.
HADAMARD_SIGNS = 0xD7E8  # Row i of a run is negated if bit i is set.

# A block's 16 random bytes are the output of Philox4x32-10 for the key `seed` and the counter
# (offset + group, as 64 bits; the line within the group; 2 * block + columnwise).
