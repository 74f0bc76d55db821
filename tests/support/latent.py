"""Latent attention calls, with NaN wherever nothing may be read, and their check against FP64."""

import math

import torch

import dualpath
from tests.support import DEVICE, Batch, back_to_back, ints, operand

SIZES = 512, 64


class Problem:
    """`batch` is the same problem as attention with one KV head."""

    def __init__(self, batch, size=SIZES[0], page_size=0):
        batch.v = batch.k[..., :size]
        self.batch, self.size, self.scale = batch, size, 1.5 * batch.q.shape[2] ** -0.5
        self.cache, self.lengths = batch.k[:, 0], batch.prefixes
        if page_size:
            self._page(page_size)

    @staticmethod
    def of(queries, keys, heads, page_size=0, sizes=SIZES, dtype=torch.bfloat16, spare=0):
        spans = back_to_back(queries), back_to_back(keys)
        return Problem.at(*spans, heads, page_size, sizes, dtype, spare)

    @staticmethod
    def at(q_spans, k_spans, heads, page_size=0, sizes=SIZES, dtype=torch.bfloat16, spare=0):
        q, k = (
            operand(spans, count, sum(sizes), dtype, sum(spans[-1]) + spare)
            for spans, count in ((q_spans, heads), (k_spans, 1))
        )
        return Problem(Batch(q, k, k, q_spans, k_spans), sizes[0], page_size)

    def _page(self, page_size):
        keys = [length for _, length in self.batch.k_spans]
        counts = [-(-length // page_size) for length in keys]
        pages = self.cache.new_full((sum(counts) + 2, page_size, self.cache.shape[1]), math.nan)
        order = torch.randperm(len(pages), device=DEVICE)[2:].split(counts)
        table = torch.full((len(keys), max(counts) + 1), -1, dtype=torch.int32, device=DEVICE)
        for row, own, (start, length) in zip(table, order, self.batch.k_spans, strict=True):
            key = torch.arange(length, device=DEVICE)
            row[: len(own)] = own
            pages[own[key // page_size], key % page_size] = self.cache[start : start + length]
        self.cache = pages
        del self.lengths["cu_seqlens_k"]
        self.lengths |= {"seqlens_k": ints(keys), "page_table": table}

    @property
    def given(self):
        q, cache, size = self.batch.q, self.cache, self.size
        operands = {"q_latent": q[..., :size], "q_rope": q[..., size:]}
        operands |= {"latent": cache[..., :size], "k_rope": cache[..., size:]}
        return operands | self.lengths | {"scale": self.scale, "return_lse": True}

    def run(self, **options):
        return dualpath.latent_attention(**self.given | options)

    def check(self, causal=False, **options):
        result = self.run(causal=causal, **options)
        self.batch.verify(result, causal=causal, scale=self.scale)
        return result


def check_mixed(heads, page_size, dtype=torch.bfloat16):
    """Sequences lack queries or keys, or have more queries than keys. Late scores jump."""
    problem = Problem.of([2, 0, 1, 3, 1], [330, 40, 0, 2, 65], heads, dtype=dtype, spare=2)
    problem.batch.k[200:203] *= 6
    Problem(problem.batch, page_size=page_size).check(causal=True)
