"""Attention's dropout mask, as `specs.dropout` defines it."""

import torch
from torch import Tensor

from dualpath.reference import philox
from dualpath.specs import dropout as spec


def kept(
    rng_state: Tensor, p: float, sequence: int, heads: Tensor, queries: Tensor, keys: Tensor
) -> Tensor:
    """Which probabilities stay, as (query, head, key). Positions count within the sequence."""
    place = rng_state.new_full((), sequence)
    key, salt, _, _ = philox.words(rng_state[0], rng_state[1], place, torch.zeros_like(place))

    def words(positions: Tensor, streams: Tensor | int) -> Tensor:
        return (philox.narrow_words(key, positions.long(), salt ^ streams)[0] | 1).int()

    of_queries = words(queries[:, None], heads.long() + spec.FIRST_QUERY_STREAM)
    return of_queries[..., None] * words(keys, spec.KEY_STREAM) >= spec.rate(p).threshold
