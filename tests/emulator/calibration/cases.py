"""The calibration cases. Each calls a peer's own launch code, and says what FP64 gives."""

import itertools
from typing import Any, NamedTuple

import torch

from tests.emulator.calibration import triton_kernels
from tests.support import Batch

BF16, FP16, E4M3, E5M2 = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2


class Case(NamedTuple):
    peer: str  # The distribution that has the kernel.
    call: Any  # It returns pairs of an output and its exact values.
    options: dict
    rounding: torch.dtype  # The narrowest type that the kernel rounds to on the way.
    gpu: str = "sm_100"


def flash_attention(dtype, dims, q_lengths, k_lengths, heads=(2, 2), causal=False):
    from flash_attn.cute.interface import _flash_attn_fwd

    batch = Batch.of(q_lengths, k_lengths, heads=heads, dims=dims, dtype=torch.float32)
    batch.k[256:300] *= 6  # The scores jump, so the accumulators are rescaled.
    batch.q, batch.k, batch.v = (x.to(dtype) for x in batch.qkv)
    if len(q_lengths) == 1:
        operands, options = [x[None] for x in batch.qkv], {}
    else:
        longest = {"max_seqlen_q": max(q_lengths), "max_seqlen_k": max(k_lengths)}
        operands, options = batch.qkv, batch.prefixes | longest
    out, lse, *_ = _flash_attn_fwd(*operands, causal=causal, return_lse=True, **options)
    return list(zip((out, lse), batch.oracle(causal=causal), strict=True))


def _block_scaled(rows, depth, name):
    """Returns the data, its scales in 128 x 4 tiles, and the values that they stand for."""
    padded = -(-rows // 128) * 128
    if name == "nvfp4":
        codes = torch.randint(16, (rows, depth))
        data = (codes[:, 0::2] | codes[:, 1::2] << 4).byte().view(torch.float4_e2m1fn_x2)
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * (1 - codes // 8 * 2)
        scales = (4 * torch.rand(padded, depth // 16) + 0.1).to(E4M3)
    else:
        values = data = torch.randn(rows, depth).to(E5M2 if "e5m2" in name else E4M3)
        scales = torch.randint(124, 131, (padded, depth // 32)).byte().view(torch.float8_e8m0fnu)
    tiles = scales.view(torch.uint8).view(1, -1, 4, 32, scales.shape[1] // 4, 4)
    tiles = tiles.permute(0, 1, 4, 3, 2, 5).contiguous().view(scales.dtype)
    factors = scales.float()[:rows].repeat_interleave(depth // scales.shape[1], 1)
    return data, tiles, values.double() * factors


def quack_gemm(types, width, majors="kk", blocks=1, out_major="n"):
    """`types` are dtypes or the names of block-scaled formats. A major is "k", "m" or "n"."""
    from quack.gemm import gemm

    rows, columns, depth = 272, 2 * width + 32, 1024
    operands, exact, scaling = [], [], {}
    for name, size, kind, major in zip("AB", (rows, columns), types, majors, strict=True):
        if isinstance(kind, str):
            data, scaling[f"SF{name}"], values = _block_scaled(size, depth, kind)
            scaling[f"bs_format_{name.lower()}"] = kind
        else:
            values = data = torch.randn(size, depth).to(kind)
        operands.append((data if major == "k" else data.T.contiguous().T)[None])
        exact.append(values.double())
    out = torch.empty(1, rows, columns, dtype=BF16)
    out = out if out_major == "n" else out.mT.contiguous().mT
    gemm(*operands, out, None, None, 128 * blocks, width, blocks, 1, **scaling)
    return [(out, exact[0] @ exact[1].T)]


def _flash(dtype, dims, **options):
    lengths = {"q_lengths": [300], "k_lengths": [330]}
    options = {"dtype": dtype, "dims": dims} | lengths | options
    return Case("flash-attn-4", flash_attention, options, dtype)


def _quack(types, width, gpu="sm_100", **options):
    return Case("quack-kernels", quack_gemm, {"types": types, "width": width} | options, BF16, gpu)


def _triton(dtype, width, **options):
    options = {"dtype": dtype, "width": width} | options
    return Case("triton", triton_kernels.products, options, torch.float32)


_PACKED = {"q_lengths": [150, 1, 79], "k_lengths": [300, 140, 79], "heads": (4, 2), "causal": True}
_MX4, _MX5, _FP4 = "mxfp8_e4m3", "mxfp8_e5m2", ("nvfp4", "nvfp4")
CASES = {
    "flash packed": _flash(BF16, (128, 128), **_PACKED),
    "flash paired": _flash(BF16, (128, 128), q_lengths=[500]),
    "flash fp16 96": _flash(FP16, (96, 96), causal=True),
    "flash e4m3 128": _flash(E4M3, (128, 128), causal=True),
    "flash e5m2 64": _flash(E5M2, (64, 64), causal=True),
    "quack bf16 256": _quack((BF16, BF16), 256, majors="mn"),
    "quack bf16 paired": _quack((BF16, BF16), 128, blocks=2),
    "quack e4m3 256": _quack((E4M3, E4M3), 256, majors="mn"),
    "quack e5m2 192": _quack((E5M2, E5M2), 192, majors="kn"),
    "quack mxfp8 128": _quack((_MX4, _MX4), 128),
    "quack mxfp8 256": _quack((_MX4, _MX5), 256, majors="kn"),
    "quack mxfp8 64": _quack((_MX5, _MX5), 64, majors="kn"),
    "quack mxfp8 192": _quack((_MX4, _MX4), 192, majors="mk"),
    "quack nvfp4": _quack(_FP4, 128),
    "triton bf16 16": _triton(BF16, 16, warps=8),
    "triton fp16 32": _triton(FP16, 32, majors="kk", depth=32),
    "triton e4m3 64": _triton(E4M3, 64),
    "triton e4m3 128": _triton(E4M3, 128, majors="kk", depth=64),
    "triton chained bf16": _triton(BF16, 256, depth=64, chained=True),
    "triton chained e4m3": _triton(E4M3, 128, majors="kk", chained=True),
    "triton chained mixed": _triton(E4M3, 128, chained=True, b_dtype=E5M2),
    "triton scaled": _triton(E4M3, 128, scaled=True),
    "triton scaled 32": _triton(E4M3, 32, majors="kk", scaled=True),
    "triton chained scaled": _triton(E4M3, 128, chained=True, scaled=True),
    **{
        f"quack bf16 {width}": _quack((BF16, BF16), width, majors=majors)
        for width, majors in zip((48, 80, 112, 160, 224), itertools.cycle(("kk", "kn")))
    },
    "quack bf16 paired 256": _quack((BF16, BF16), 256, majors="mn", blocks=2, out_major="m"),
    "quack bf16 paired 192": _quack((BF16, BF16), 192, blocks=2),
    "quack fp16 paired 64": _quack((FP16, FP16), 64, blocks=2),
    "quack fp8 paired 256": _quack((E4M3, E4M3), 256, blocks=2),
    "quack fp8 paired 192": _quack((E4M3, E4M3), 192, blocks=2),
    "quack fp8 paired 128": _quack((E4M3, E4M3), 128, blocks=2),
    "quack fp8 paired 64": _quack((E5M2, E5M2), 64, blocks=2),
    "quack mxfp8 paired 256": _quack((_MX4, _MX5), 256, majors="mn", blocks=2),
    "quack mxfp8 paired 192": _quack((_MX5, _MX4), 192, blocks=2),
    "quack mxfp8 paired 128": _quack((_MX4, _MX4), 128, blocks=2),
    "quack mxfp8 paired 64": _quack((_MX5, _MX5), 64, blocks=2),
    **{f"quack nvfp4 paired {n}": _quack(_FP4, n, blocks=2) for n in (64, 128, 192, 256)},
    "quack sm_120 mxfp8": _quack((_MX4, _MX4), 128, "sm_120"),
    "quack sm_120 mxfp8 mixed": _quack((_MX5, _MX4), 128, "sm_120", majors="kn"),
    "quack sm_120 mxfp8 mixed back": _quack((_MX4, _MX5), 128, "sm_120", majors="mk"),
    "quack sm_120 mxfp8 e5m2": _quack((_MX5, _MX5), 128, "sm_120"),
    "quack sm_120 nvfp4": _quack(_FP4, 128, "sm_120"),
}
