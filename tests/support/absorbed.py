"""An oracle for flash-attn's `qv`."""

import dataclasses

import torch

from tests.support import Batch


def apart(batch, size):
    """The q, k, v and qv of a batch whose q and k have qv and v as their later features."""
    return batch.q[..., :size], batch.k[..., :size], batch.v, batch.q[..., size:]


def absorbed_batch(q_spans, k_spans, heads, dims, rows=(None, None)):
    """Attention over it is what `qv` means."""
    batch = Batch.at(q_spans, k_spans, heads, (sum(dims), dims[1]), rows=rows)
    return dataclasses.replace(batch, k=torch.cat([batch.k[..., : dims[0]], batch.v], -1))
