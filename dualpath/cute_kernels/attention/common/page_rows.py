"""How the kernels that use TMA load a paged cache. Imports no DSL."""

import math

from dualpath.specs.attention import Features

_FEWEST_BOX_ROWS = 16
GATHERED = 1  # Each key is looked up, and copied without TMA.


def page_rows_of(page_size: int, tile_keys: int, features: Features) -> int:
    """Returns how many adjacent keys share one look-up of their page, or 0 without pages.

    A tile's first key is a multiple of this. Under `key_ranges`, that could put hidden keys in the
    tile, and a cache's left padding may hold NaN.
    """
    if not page_size:
        return 0
    rows = math.gcd(page_size & -page_size, tile_keys)
    return GATHERED if rows < _FEWEST_BOX_ROWS or features.key_ranges else rows
