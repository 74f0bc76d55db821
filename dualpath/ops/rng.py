"""The state that the ops' counter-based generators start from."""

import torch
from torch import Tensor

from dualpath.ops.checks import check_fixed_dtype, check_shape
from dualpath.runtime import tracing


@tracing.replayed
def draw_state(device: torch.device) -> Tensor:
    """torch's generator makes this follow `manual_seed`, and differ on each replay of a graph."""
    return torch.randint(1 << 62, (2,), device=device)


def check_state(rng_state: Tensor, device: torch.device, like: str) -> None:
    check_fixed_dtype("rng_state", rng_state, torch.int64, device, like)
    check_shape("rng_state", rng_state, (2,), "a seed and an offset")
