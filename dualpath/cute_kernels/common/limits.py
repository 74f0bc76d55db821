"""What a kernel's configuration must fit. This module imports no DSL."""

from dualpath.runtime.architectures import BLACKWELL, HOPPER

HOPPER_TILE_BYTES = HOPPER.shared_bytes - 1024  # Barriers and work tile records take the rest.
BLACKWELL_TILE_BYTES = BLACKWELL.shared_bytes - 2048
