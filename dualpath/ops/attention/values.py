"""Debug mode's checks of attention's lengths and pages, which it reads on the host."""

import itertools

import torch
from torch import Tensor

from dualpath.specs.attention import AttentionCall
from dualpath.specs.sequence_scales import SequencesCall


def check(call: AttentionCall) -> None:
    """Names the first length or page that kernels would have to clamp."""
    of_q = ("cu_seqlens_q", call.cu_seqlens_q), ("seqlens_q", call.seqlens_q)
    of_k = ("cu_seqlens_k", call.cu_seqlens_k), ("seqlens_k", call.seqlens_k)
    prefix, lengths = (q if q[1] is k[1] else k for q, k in zip(of_q, of_k, strict=True))
    check_side(call, "q", *of_q, call.q.shape[-3], not call.dense)
    check_side(
        call, "k", prefix, lengths, call.key_rows, not call.dense and call.page_table is None
    )
    if call.page_table is not None and call.seqlens_k is not None:
        _check_pages(call.page_table, call.seqlens_k, *call.k.shape[:2])


def _check_pages(table: Tensor, lengths: Tensor, pages: int, page_size: int) -> None:
    used = torch.arange(table.shape[1], device=table.device) * page_size < lengths[:, None]
    for sequence, slot in (used & ((table < 0) | (table >= pages))).nonzero()[:1].tolist():
        raise ValueError(
            f"page_table[{sequence}, {slot}] is {int(table[sequence, slot])}; k has {pages} pages"
        )


def check_side(
    call: AttentionCall | SequencesCall,
    side: str,
    named_prefix: tuple[str, Tensor | None],
    named_lengths: tuple[str, Tensor | None],
    rows: int,
    shares_rows: bool,
) -> None:
    """Without `shares_rows`, each sequence has `rows` rows of its own."""
    (prefix_name, cu_seqlens), (name, seqlens) = named_prefix, named_lengths
    room = [rows] * call.batch
    if cu_seqlens is not None:
        prefix = cu_seqlens.tolist()
        base = prefix[0] if call.rebase else 0
        for i, entry in enumerate(prefix):
            if i and entry < prefix[i - 1]:
                raise ValueError(
                    f"{prefix_name}[{i}] is {entry}, after {prefix[i - 1]}; it must not decrease"
                )
            if not 0 <= entry - base <= rows:
                raise ValueError(
                    f"{prefix_name}[{i}] is {entry}, which is row {entry - base}; "
                    f"{side} has {rows} rows"
                )
        room = [end - start for start, end in itertools.pairwise(prefix)]
    total = 0
    for i, length in enumerate([] if seqlens is None else seqlens.tolist()):
        total += length
        if length < 0:
            raise ValueError(f"{name}[{i}] is {length}; it must not be negative")
        if cu_seqlens is None and shares_rows and total > rows:
            raise ValueError(
                f"{name}[{i}] is {length}, which brings the total to {total}; "
                f"{side} has {rows} rows"
            )
        if length > room[i]:
            raise ValueError(f"{name}[{i}] is {length}; its slot in {side} has {room[i]} rows")
