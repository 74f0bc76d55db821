"""Where sequences lie. Unlike the kernels, this reads the lengths on the host."""

import itertools

from torch import Tensor

from dualpath.specs.attention import AttentionCall
from dualpath.specs.sequence_scales import SequencesCall


def spans(
    call: AttentionCall | SequencesCall,
    cu_seqlens: Tensor | None,
    seqlens: Tensor | None,
    rows: int,
    paged: bool = False,
) -> list[tuple[int, int]]:
    """Returns each sequence's first row and length, clamped to be disjoint and in the buffer."""

    def clamp(value: int) -> int:
        return min(max(value, 0), rows)

    lengths = [rows] * call.batch if seqlens is None else [clamp(n) for n in seqlens.tolist()]
    if call.dense or paged:
        return [(0, length) for length in lengths]
    if cu_seqlens is None:
        edges = [clamp(total) for total in itertools.accumulate(lengths, initial=0)]
    else:
        prefix = cu_seqlens.long()
        prefix = prefix - prefix[0] if call.rebase else prefix
        edges = list(itertools.accumulate(map(clamp, prefix.tolist()), max))
    slots = zip(itertools.pairwise(edges), lengths, strict=True)
    return [(start, min(length, end - start)) for (start, end), length in slots]
