"""One rank of a large ring: its memory, its share of the work, and the order of its steps.

The other ranks don't exist, and tensors are on the meta device, where a host read would raise.
"""

import contextlib
import weakref
from unittest import mock

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from dualpath.distributed import ring
from dualpath.distributed.masks import RingMask
from dualpath.specs.attention import UNBOUNDED

pytestmark = pytest.mark.offline


class Trace(TorchDispatchMode):
    """Records the live bytes at their peak, and the kernels and transfers in order."""

    def __init__(self):
        super().__init__()
        self.live, self.peak, self.events, self.sent = weakref.WeakKeyDictionary(), 0, [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for x in pytree.tree_leaves(result):
            if isinstance(x, torch.Tensor):
                self.live[x.untyped_storage()] = x.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.live.values()))
        if "varlen_attention" in str(function):
            self.events.append("attend")
        return result

    def all_to_all_single(self, received, sent, *splits, group, async_op):
        self.events.append("send" if async_op else "block")
        self.sent += sent.nbytes
        return Work(self.events, sent)


class Work:
    def __init__(self, events, sent):
        self.events, self.sent = events, sent  # A real one keeps the buffer too.

    def wait(self):
        self.events.append("wait")


@contextlib.contextmanager
def traced(ranks):
    group = mock.Mock(rank=lambda: 1, size=lambda: ranks)
    with (
        Trace() as trace,
        mock.patch("torch.distributed.all_to_all_single", trace.all_to_all_single),
        mock.patch.object(ring.torch_private, "process_group", lambda _: group),
    ):
        yield trace


def both_passes(ranks, rows=4096, left=UNBOUNDED):
    """The two traces, and the bytes of q and of k and v. It calls the ops' Python functions."""
    q = torch.empty(rows, 8, 128, dtype=torch.bfloat16, device="meta")
    k = v = q.new_empty(rows, 2, 128)
    cu_seqlens = q.new_empty(4, dtype=torch.int32)
    rest = ring.Ring(cu_seqlens, None, "", left, 0, None, None, False, None, None)
    with traced(ranks) as forward:
        out, lse, kv = ring.forward._init_fn(q, k, v, None, *rest)
    with traced(ranks) as backward:
        ring.backward._init_fn(out, None, q, kv, None, out, lse, *rest)
    assert kv.untyped_storage().nbytes() == 2 * k.nbytes  # It is saved in place of k and v.
    return forward, backward, q.nbytes, kv.nbytes


@pytest.mark.parametrize("ranks", [2, 4, 24, 64])
def test_memory_follows_the_shard_whatever_the_ring(ranks):
    forward, backward, q, kv = both_passes(ranks)
    assert 2 * q < forward.peak < min(ranks + 1.2, 11.3) * q + 2 * kv
    # The saved keys and values take 1, their FP32 gradients 2, three buffers 6, and results 3.
    assert 3 * q < backward.peak < 3.1 * q + 12 * kv


def test_a_kernel_runs_during_every_transfer():
    forward, backward, _, kv = both_passes(4)
    assert forward.events == ["send", "attend", "wait"] * 3 + ["attend"]
    assert backward.events == ["send", "attend", "wait"] * 4
    assert (forward.sent, backward.sent) == (3 * kv, 6 * kv)


def test_a_narrow_window_stops_the_ring_early():
    forward, backward, *_ = both_passes(16, left=2)
    assert forward.events.count("attend") == backward.events.count("attend") == 3


def test_every_step_of_every_rank_has_the_same_work():
    lengths, ranks = torch.tensor([0, 9000, 3, 701, 30000, 1]), 8
    tokens, work = int(lengths.sum()), []
    for rank in range(ranks):
        mask = RingMask(lengths.cumsum(0), None, UNBOUNDED, 0, -(-tokens // ranks), rank, ranks)
        keys = torch.stack([mask.options(step)["seqlens_k"] for step in range(ranks)])
        work += (keys * (keys + 1) // 2).sum(1).tolist()
    assert sum(work) == (lengths * (lengths + 1) // 2).sum()
    assert max(work) < 1.002 * min(work)
