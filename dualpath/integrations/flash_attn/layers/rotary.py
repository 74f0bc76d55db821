"""`flash_attn.layers.rotary`, run by `dualpath.rotary`.

`cos` and `sin` are `(positions, R / 2)`, and rotate the first R features of each head. A sequence's
first token is at `seqlen_offsets`, which is one number or a `(B,)` tensor.
"""

from typing import Any

import torch
from torch import Tensor

from dualpath.integrations._flash import arguments, rows
from dualpath.ops.rotary.api import rotary

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]

# What to take of a tensor's third axis (None for all of it), and the tables for that.
_Parts = list[tuple[int | slice | None, Tensor, Tensor]]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of features (a, b) into (-b, a)."""
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-b, a], axis).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """The rotation in plain PyTorch. The tables have a row for each token, and may be batched."""
    head, tail = x.tensor_split([2 * cos.shape[-1]], -1)
    axis = -1 if interleaved else -2
    cos, sin = (torch.stack([t, t], axis).flatten(-2).unsqueeze(-2) for t in (cos, sin))
    return torch.cat([head * cos + rotate_half(head, interleaved) * sin, tail], -1)


@torch.no_grad()
def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`apply_rotary_emb` with no gradient. `conjugate` rotates by the opposite angle."""
    rows.check_side("x", x, "cu_seqlens", cu_seqlens)
    positions = _positions(x, cos, seqlen_offsets, cu_seqlens)
    if not inplace:
        return rotary(x, cos, sin, positions, interleaved=interleaved, conjugate=conjugate)
    _rotate_(x, [(None, cos, sin)], positions, interleaved, conjugate)
    return x


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates `x`, which is `(B, S, H, D)`, or `(T, H, D)` with `cu_seqlens`."""
    rows.check_side("x", x, "cu_seqlens", cu_seqlens)
    positions = _positions(x, cos, seqlen_offsets, cu_seqlens)
    if inplace:
        return _in_place(x, [(None, cos, sin)], positions, interleaved)
    return rotary(x, cos.detach(), sin.detach(), positions, interleaved=interleaved)


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates Q and K in place, within `(B, S, 3, H, D)` or `(B, S, Hq + 2 * Hkv, D)`."""
    for_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    parts: _Parts
    if qkv.ndim == 4:
        q, end = qkv, qkv.shape[2] - arguments.kv_heads(qkv, num_heads_q)
        parts = [(slice(num_heads_q), cos, sin), (slice(num_heads_q, end), *for_k)]
        if cos_k is None and sin_k is None:
            parts = [(slice(end), cos, sin)]
    else:
        q = arguments.unstack("qkv", qkv, ("batch", "tokens"), 3)[0]
        parts = [(0, cos, sin), (1, *for_k)]
    return _in_place(qkv, parts, _positions(q, cos, seqlen_offsets), interleaved)


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotates K in place, within `(B, S, 2, H, D)`."""
    k = arguments.unstack("kv", kv, ("batch", "tokens"), 2)[0]
    return _in_place(kv, [(0, cos, sin)], _positions(k, cos, seqlen_offsets), interleaved)


class RotaryEmbedding(torch.nn.Module):
    """Keeps the tables for `dim` features, and rotates Q and K in place.

    `scale_base` adds the decay of xPos (Sun and others, 2022). Models subclass this, so its private
    names are flash-attn's.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        decay = None if scale_base is None else (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Takes `qkv` as `apply_rotary_emb_qkv_` does, or Q there and `kv` beside it.

        With a tensor of offsets, `max_seqlen` says how many positions the tables need.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + qkv.shape[1]
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("seqlen_offset is a tensor, so the first call needs max_seqlen")
        for_q = self._cos_cached, self._sin_cached
        for_k = self._cos_k_cached, self._sin_k_cached
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *for_q, *for_k, self.interleaved, seqlen_offset, num_heads_q
            )
        for_k = for_q if self.scale is None else for_k
        return (
            apply_rotary_emb(qkv, *for_q, self.interleaved, True, seqlen_offset),
            apply_rotary_emb_kv_(kv, *for_k, self.interleaved, seqlen_offset),
        )

    def _fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return torch.pow(self.base, self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        table = self._cos_cached
        fits = table is not None and (table.device, table.dtype) == (device, dtype)
        if fits and seqlen <= self._seq_len_cached:
            return
        # Autograd can't save a table that was made in inference mode.
        with torch.inference_mode(False):
            # A model that was cast to 16 bits has rounded its frequencies too far.
            exact = self.inv_freq.dtype == torch.float32
            frequencies = self.inv_freq.to(device) if exact else self._compute_inv_freq(device)
            positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
            angles = positions * frequencies
            tables = torch.stack([angles.cos(), angles.sin()])
            if self.scale is not None and self.scale_base is not None:
                decay = self.scale.to(device).pow((positions - seqlen // 2) / self.scale_base)
                self._cos_k_cached, self._sin_k_cached = (tables / decay).to(dtype)
                tables = tables * decay
            self._cos_cached, self._sin_cached = tables.to(dtype)
        self._seq_len_cached = seqlen


def _positions(
    x: Tensor, cos: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None = None
) -> Tensor:
    if isinstance(offsets, Tensor):
        rows.check_per_sequence("seqlen_offsets", offsets, x, cu_seqlens)
    if cu_seqlens is not None:
        sequence, position = rows.places(x, cu_seqlens)
        return position + (offsets[sequence] if isinstance(offsets, Tensor) else offsets)
    if isinstance(offsets, Tensor):
        return offsets[:, None] + torch.arange(x.shape[1], dtype=torch.int32, device=x.device)
    end = offsets + x.shape[1]
    if offsets < 0 or end > cos.shape[0]:
        raise ValueError(
            f"the tokens are at positions {offsets} to {end - 1}, but cos has {cos.shape[0]} rows"
        )
    return torch.arange(offsets, end, dtype=torch.int32, device=x.device)


def _part(x: Tensor, index: int | slice | None) -> Tensor:
    return x if index is None else x[:, :, index]


def _rotate_(
    x: Tensor, parts: _Parts, positions: Tensor, interleaved: bool, conjugate: bool = False
) -> None:
    # As in flash-attn, the write is hidden from autograd. It would refuse one to a leaf, or to one
    # of several views of a fused projection.
    memory = x if torch.compiler.is_compiling() else x.data
    for index, cos, sin in parts:
        part, tables = _part(memory, index), (cos.detach(), sin.detach())
        rotary(part, *tables, positions, interleaved=interleaved, conjugate=conjugate, out=part)


class _InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parts: _Parts, positions: Tensor, interleaved: bool) -> Tensor:
        ctx.rotation = parts, positions, interleaved
        _rotate_(x, *ctx.rotation)
        return x.data

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        _rotate_(gradient, *ctx.rotation, conjugate=True)  # type: ignore[misc]
        return gradient, None, None, None


def _in_place(x: Tensor, parts: _Parts, positions: Tensor, interleaved: bool) -> Tensor:
    if not (x.requires_grad and torch.is_grad_enabled()):
        _rotate_(x, parts, positions, interleaved)
        return x
    if not torch.compiler.is_compiling():
        rotated: Tensor = _InPlace.apply(x, parts, positions, interleaved)
        return rotated
    # The compiler can't trace a hidden write, so only the result is rotated.
    rotated = x.clone()
    for index, cos, sin in parts:
        turned = rotary(
            _part(x, index), cos.detach(), sin.detach(), positions, interleaved=interleaved
        )
        _part(rotated, index).copy_(turned)
    return rotated
