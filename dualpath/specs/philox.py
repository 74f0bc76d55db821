"""The constants of Philox, the counter-based generator of Salmon and others (SC 2011)."""

# Philox4x32-10.
ROUNDS = 10
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)

# Philox2x32-7. It has one key word, which takes the first of the steps above.
NARROW_ROUNDS = 7
NARROW_MULTIPLIER = 0xD256D193


def signed(word: int) -> int:
    """The low 32 bits as an int32."""
    word &= 0xFFFFFFFF
    return word - (word >> 31 << 32)
