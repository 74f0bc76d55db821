"""The constants of NVFP4's arithmetic."""

BLOCK = 16
LARGEST_PRODUCT = 6.0 * 448.0  # The largest element times the largest scale.
HADAMARD_SIGNS = 0xD7E8  # Row i of a run is negated if bit i is set.

# Philox4x32-10. A block's 16 random bytes are its output for the key `seed` and the counter
# (offset + group, as 64 bits; the line within the group; 2 * block + columnwise).
PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
