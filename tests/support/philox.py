"""Philox and the dropout mask, written from their descriptions without the package."""

import numpy as np


def philox(counter, key):
    """Philox4x32-10, on four counter words that may be arrays."""
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    first, second = key
    for _ in range(10):
        (ha, la), (hc, lc) = divmod(a * 0xD2511F53, 2**32), divmod(c * 0xCD9E8D57, 2**32)
        a, b, c, d = hc ^ b ^ first, lc, ha ^ d ^ second, la
        first, second = (first + 0x9E3779B9) % 2**32, (second + 0xBB67AE85) % 2**32
    return np.stack([a, b, c, d])


def narrow_philox(counter, key):
    """Philox2x32-7, on two counter words that may be arrays."""
    a, b = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    for _ in range(7):
        high, low = divmod(a * np.uint64(0xD256D193), np.uint64(2**32))
        a, b, key = high ^ b ^ np.uint64(key), low, (key + 0x9E3779B9) % 2**32
    return a, b


def dropout_mask(state, p, sequence, heads, queries, keys):
    """Which probabilities stay, as (head, query, key)."""
    seed, offset = ([x % 2**32, (x >> 32) % 2**32] for x in state)
    key, salt = map(int, philox((*offset, sequence, 0), seed)[:2])
    streams = salt ^ np.arange(1, heads + 1)[:, None]
    of_queries = narrow_philox((np.arange(queries), streams), key)[0] | np.uint64(1)
    of_keys = narrow_philox((np.arange(keys), salt), key)[0] | np.uint64(1)
    products = (of_queries[..., None] * of_keys + np.uint64(2**31)) % np.uint64(2**32)
    return products >= round(p * 2**32)
