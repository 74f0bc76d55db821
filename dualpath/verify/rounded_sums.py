"""How far right kernels can differ on `weights @ vectors`, if each weight is slightly off.

The worst case, in which every error points the same way, grows with the number of terms while the
sum itself may shrink. The errors of unequal weights are independent, though, and add as a random
walk does. Only equal weights share an error, and only neighbours share a partial sum. So the
tolerance follows the largest root sum of squares over runs of such terms. For an ordinary row, that
is about the row's own norm. It is larger only where large partial sums cancel.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

# A rounding error's standard deviation is 0.43 of its bound. Noise that spreads over many features
# has a norm close to that, while noise along a single direction needs room for rare large values.
_SPREAD, _SIX_SIGMA = 0.6, 2.6
POSITION_BLOCKS = 32


def tolerance(
    weights: Tensor, errors: Tensor, vectors: Tensor, apart: Tensor, roundings: int, thorough: bool
) -> Tensor:
    """The largest norm that each row of `apart` may have, given its direction.

    Args:
        weights: `(heads, rows, terms)`.
        errors: The root sum of squares of the most that each rounding can move each weight.
        vectors: `(heads, terms, features)`.
        apart: `(heads, rows, features)`, the difference between the two results.
        roundings: How many of the two results round their weights.
        thorough: If False, a row that passes may get less than its whole tolerance.
    """
    errors, distance = errors.copysign(weights), apart.norm(dim=-1)
    independent = (errors.square() @ vectors.square().sum(-1, keepdim=True)).sqrt().squeeze(-1)
    spread = _SPREAD * torch.maximum(independent, _by_position(errors, vectors))

    direction = (apart / distance[..., None]).nan_to_num(0.0)
    terms = errors * (direction @ vectors.mT)
    random_walk, total = terms.norm(dim=-1), terms.sum(-1).abs()
    worst_case = terms.abs().sum(-1) * roundings**0.5

    def allowed(over_runs: Tensor) -> Tensor:
        cancelled = (over_runs.square() - total.square()).clamp(min=0).sqrt()
        return spread + torch.minimum(random_walk + total + _SIX_SIGMA * cancelled, worst_case)

    # Sorting is slow, so it is left for the rows that need it.
    over_runs = random_walk.clone()
    rows = distance > (0 if thorough else allowed(over_runs))
    if rows.any():
        over_runs[rows] = _by_weight(weights[rows], errors[rows], terms[rows])
    return allowed(over_runs)


def _by_weight(weights: Tensor, errors: Tensor, terms: Tensor) -> Tensor:
    """Weights a step apart share no error, so the sign alternates from one step to the next."""
    step = 2 * errors.abs().sum(-1, keepdim=True) / weights.abs().sum(-1, keepdim=True)
    signs = 1 - 2 * ((weights.abs().log() / step).floor() % 2).nan_to_num(0.0)
    order = weights.argsort(dim=-1, stable=True)
    return _largest_over_runs((terms * signs).gather(-1, order)[..., None])


def _by_position(errors: Tensor, vectors: Tensor) -> Tensor:
    size = -(-errors.shape[-1] // POSITION_BLOCKS)
    missing = -errors.shape[-1] % size
    errors = pad(errors, (0, missing)).unflatten(-1, (-1, size))
    vectors = pad(vectors, (0, 0, 0, missing)).unflatten(-2, (-1, size))
    return _largest_over_runs(torch.einsum("hrbt,hbtf->hrbf", errors, vectors))


def _largest_over_runs(terms: Tensor) -> Tensor:
    """Sums `(..., terms, features)` in runs of 1, 2, 4 and so on. Returns the largest norm."""
    count = terms.shape[-2]
    terms = pad(terms, (0, 0, 0, (1 << (count - 1).bit_length()) - count))
    norms = [terms.norm(dim=(-2, -1))]
    while terms.shape[-2] > 1:
        terms = terms[..., ::2, :] + terms[..., 1::2, :]
        norms.append(terms.norm(dim=(-2, -1)))
    return torch.stack(norms).amax(0)
