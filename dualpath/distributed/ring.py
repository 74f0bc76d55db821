"""Ring attention's two passes. Each is one torch op, so that a compiler keeps its schedule.

Keys and values travel side by side in one tensor. The forward pass ends holding another rank's, and
saves those in place of its own. The backward pass turns the ring the other way and so comes to its
own keys last. That leaves a kernel to overlap every transfer, the last gradients' included.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dualpath.distributed import groups, transfers
from dualpath.distributed.masks import RingMask
from dualpath.ops.attention import values
from dualpath.ops.attention.api import varlen_attention
from dualpath.ops.attention.backward import varlen_attention_backward
from dualpath.ops.merge.api import merge_attention
from dualpath.runtime import settings, torch_private
from dualpath.runtime.autograd import no_second_derivative
from dualpath.specs.attention import AttentionCall
from dualpath.specs.merge import MOST_PARTS, Part


class Ring(NamedTuple):
    """The last arguments of both ops."""

    cu_seqlens: Tensor
    key_ranges: Tensor | None
    group: str
    left: int
    right: int
    scale: float | None
    softcap: float | None
    deterministic: bool
    path: str | None
    cross_check: bool | None

    @contextlib.contextmanager
    def entered(self, q: Tensor) -> Iterator[tuple[dist.ProcessGroup, RingMask]]:
        group = torch_private.process_group(self.group)
        place = q.shape[0], group.rank(), group.size()
        with torch.no_grad(), settings.overridden(self.path, self.cross_check):
            yield group, RingMask(self.cu_seqlens, self.key_ranges, self.left, self.right, *place)

    def options(self, mask: RingMask, step: int, sinks: Tensor | None) -> dict[str, Any]:
        """A sink must join the softmax once, so it goes with the rank's own keys."""
        shared = {"scale": self.scale, "softcap": self.softcap, "deterministic": self.deterministic}
        return shared | mask.options(step) | {"sinks": None if step else sinks}


_RING = (
    "Tensor cu_seqlens, Tensor? key_ranges, str group, int left, int right, float? scale, "
    "float? softcap, bool deterministic, str? path, bool? cross_check"
)


@torch.library.custom_op(
    "dualpath::ring_attention",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, Tensor? sinks, {_RING}) -> (Tensor, Tensor, Tensor)",
)
def forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, the head-major LSE, and the last step's keys and values."""
    ring, kv = Ring(*rest), torch.cat([k, v], -1).contiguous()
    with ring.entered(q) as (group, mask):
        if groups.is_checking(q):
            _check_across_ranks(AttentionCall(q, k, v, ring.cu_seqlens), ring, group)
        parts, total = list[Part](), None
        for step in range(mask.steps):
            is_last = step == mask.steps - 1
            finish = transfers.start(group, {} if is_last else {1: kv})
            options = ring.options(mask, step, sinks)
            parts.append(Part(*varlen_attention(q, *_split(kv, q), return_lse=True, **options)))
            # Merging several parts at once moves far fewer bytes than updating an FP32 result.
            if is_last or len(parts) == MOST_PARTS:
                parts = [_merged(parts)]  # This frees them before any FP32 copy is made.
                total = _merged_in_fp32(total, parts.pop())
            kv = finish().get(1, kv)
    assert total is not None
    return total.out.to(q.dtype), total.lse, kv


@torch.library.custom_op(
    "dualpath::ring_attention_backward",
    mutates_args=(),
    schema="(Tensor dout, Tensor? dlse, Tensor q, Tensor kv, Tensor? sinks, Tensor out, "
    f"Tensor lse, {_RING}) -> (Tensor, Tensor, Tensor?)",
)
def backward(
    dout: Tensor, dlse: Tensor | None, q: Tensor, kv: Tensor, sinks: Tensor | None, out: Tensor,
    lse: Tensor, *rest: Any,
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    """Returns the gradients of `q`, of this rank's keys and values side by side, and of `sinks`.

    A step's dK and dV go straight to their owner, which adds them in FP32. They are already rounded
    to 16 bits, so passing an FP32 sum round the ring would double the bytes and gain nothing.
    """
    ring, dout = Ring(*rest), dout.contiguous()
    dq, dkv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (q, kv))

    def differentiate(step: int, kv: Tensor) -> tuple[Tensor, Tensor | None]:
        options = ring.options(mask, step, sinks)
        part = varlen_attention_backward(dout, q, *_split(kv, q), out, lse, dlse=dlse, **options)
        dq.add_(part.dq)
        return torch.cat([part.dk, part.dv], -1), part.dsinks

    with ring.entered(q) as (group, mask):
        finished: dict[int, Tensor] = {}
        for step in reversed(range(mask.steps)):
            finish = transfers.start(group, finished | ({-1: kv} if step else {}))
            of_keys, dsinks = differentiate(step, kv)
            received = finish()
            for distance in finished:
                dkv += received[distance]
            if step:
                kv, finished = received[-1], {-step: of_keys}
        dkv += of_keys
    return dq.to(q.dtype), dkv.to(q.dtype), dsinks


def _split(kv: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    return kv[..., : q.shape[-1]], kv[..., q.shape[-1] :]


def _merged(parts: Sequence[Part]) -> Part:
    if len(parts) == 1:
        return parts[0]
    return Part(*merge_attention([x.out for x in parts], [x.lse for x in parts]))


def _merged_in_fp32(total: Part | None, part: Part) -> Part:
    """Rounding the running result at each merge would lose more with each rank."""
    return part if total is None else _merged([Part(x.out.float(), x.lse) for x in (total, part)])


def _check_across_ranks(call: AttentionCall, ring: Ring, group: dist.ProcessGroup) -> None:
    """Debug mode's check, which reads the lengths on the host."""
    facts = {f"{name}'s shape": tuple(getattr(call, name).shape) for name in "qkv"} | {
        "the dtype": call.q.dtype,
        "cu_seqlens": ring.cu_seqlens.tolist(),
        "the window": (ring.left, ring.right),
    }
    groups.check_across(facts, group)
    prefix, tokens = ("cu_seqlens", ring.cu_seqlens), call.q.shape[0] * group.size()
    values.check_side(call, "the whole batch", prefix, ("", None), tokens, shares_rows=True)


@forward.register_fake
def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = AttentionCall(q, k, v)
    kv = k.new_empty((*k.shape[:-1], k.shape[-1] + v.shape[-1]))
    return q.new_empty(call.out_shape), q.new_empty(call.lse_shape, dtype=torch.float32), kv


@backward.register_fake
def _fake_backward(
    dout: Tensor, dlse: Tensor | None, q: Tensor, kv: Tensor, sinks: Tensor | None, *_: Any
) -> tuple[Tensor | None, ...]:
    return tuple(None if x is None else x.new_empty(x.shape) for x in (q, kv, sinks))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    (q, _, _, sinks, cu_seqlens, key_ranges, *ctx.constants), (out, lse, kv) = inputs, output
    ctx.save_for_backward(q, kv, sinks, out, lse, cu_seqlens, key_ranges)
    ctx.mark_non_differentiable(kv)
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: None
) -> tuple[Tensor | None, ...]:
    q, kv, sinks, out, *rest = ctx.saved_tensors
    dout = torch.zeros_like(out) if dout is None else dout
    dq, dkv, dsinks = backward(dout, dlse, q, kv, sinks, out, *rest, *ctx.constants)
    return dq, *_split(dkv, q), dsinks, *[None] * len(Ring._fields)


forward.register_autograd(_differentiate, setup_context=_save)
backward.register_autograd(no_second_derivative("ring_attention"))
