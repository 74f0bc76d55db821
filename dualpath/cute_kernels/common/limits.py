"""What a kernel's configuration must fit. This module imports no DSL."""

from dualpath.runtime.architectures import BLACKWELL, HOPPER

ROW_BYTES = 128  # The width of a swizzle atom, and so of a panel.
PANEL = 64  # Columns per panel, for 16-bit elements.

HOPPER_TILE_BYTES = HOPPER.shared_bytes - 1024  # Barriers and work tile records take the rest.
BLACKWELL_TILE_BYTES = BLACKWELL.shared_bytes - 2048
