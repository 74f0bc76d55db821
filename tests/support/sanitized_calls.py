"""Calls for compute-sanitizer to watch: ragged ends at the buffers' edges, and bad lengths."""

import sys

import torch

import dualpath
from dualpath import MXFP8, NVFP4, BlockFP8
from tests.support import TUNED_HEAD_DIMS, Batch, activated_nvfp4, ints
from tests.support.gemm import Problem
from tests.support.moe import GPT_OSS, Layer
from tests.support.quantize import BOTH, GRADIENT, WEIGHT, varied
from tests.support.rotary import check_packed, check_slots
from tests.support.serving import FP8, KINDS, PLAIN, Flavour


def attention():
    for dims in [*TUNED_HEAD_DIMS, (40, 24)]:
        batch = Batch.of([1, 130, 0, 67], [200, 3, 9, 0], dims=dims)
        batch.run(causal=True)
        batch.run({"seqlens_q": ints([5, 20])}, window=(3, 3))
        for values in (
            [0, 150, 20, 190],
            [-(2**31), 2**31 - 1, 0],
            [2**31 - 1, 5],
            [100, 90, 10**6],
        ):
            batch.run({"cu_seqlens_q": ints(values)})
            batch.run(
                {"cu_seqlens_q": ints(values), "seqlens_q": ints(values[1:]), "rebase": False}
            )
            batch.run({"seqlens_q": ints(values)}, causal=True)
        dense = [x.unflatten(0, (2, -1)) for x in batch.qkv]
        dualpath.attention(
            *dense, seqlens_q=ints([10**6, -4]), seqlens_k=ints([10**6] * 2), return_lse=True
        )
    Batch.of([5, 9], [0, 0]).run()
    Batch.of([], rows=(6, 6)).run()


def warp_mma_attention():
    fp8 = [FP8] if torch.cuda.get_device_capability() >= (8, 9) else []
    _flavours([PLAIN._replace(page_size=16), Flavour(torch.float16, (40, 24)), *fp8])


def _flavours(flavours, deterministic=True):
    for flavour in flavours:
        case = flavour.case([1, 130, 2, 3], [4200, 131, 0, 1100])
        case.run(causal=True, deterministic=deterministic)
        case.run(window=(1050, 0))
        for name in ("seqlens_q", "seqlens_k", "page_table", "cu_seqlens_k"):
            if name in case.given:
                case.given[name][1::2] = 2**31 - 1
                case.given[name][2] = -(2**31)
                case.run()


def serving():
    cache = FP8._replace(page_size=16, queries=torch.bfloat16)
    _flavours([PLAIN, *KINDS, FP8._replace(page_size=16)])
    _flavours([cache], deterministic=False)
    for size in (64, 136):
        x = Batch.of([130, 67], dims=(size, size)).q
        for values in ([0, 150, 20, 197], [-(2**31), 2**31 - 1, 0], [140, 90, 10**6]):
            dualpath.quantize_sequences(x, "q", seqlens=ints(values))
            dualpath.quantize_sequences(x, "v", cu_seqlens=ints(values), rebase=False)


def attention_backward():
    for dims, deterministic in (((128, 128), False), ((40, 24), True), ((192, 128), False)):
        batch = Batch.of([1, 130, 0, 67], [200, 3, 9, 0], dims=dims)
        upstream, sinks = batch.upstream(with_lse=True), batch.q.new_ones(4)
        batch.gradients(upstream, causal=True, sinks=sinks, deterministic=deterministic)
        for values in ([0, 150, 20, 190], [-(2**31), 2**31 - 1, 0], [100, 90, 10**6]):
            for name in ("cu_seqlens_q", "seqlens_q"):
                batch.gradients(upstream, {name: ints(values)}, deterministic=deterministic)


def grouped_gemm():
    fp8 = [BlockFP8((128, 128))] if torch.cuda.get_device_capability() >= (8, 9) else []
    for weights in ("columns", MXFP8(), NVFP4(), *fp8):
        for sizes in ([5, 0, 17], [130, 0, 300]):
            problem = Problem.of(sizes, 160, 136, weights, tail=0)
            for offsets in ([-(2**31), 2**31 - 1, 0], [20, 3, 21], problem.offsets.tolist()):
                if weights == "columns":
                    problem.b.requires_grad_()
                    problem.run(ints(offsets)).sum().backward()
                else:
                    problem.run(ints(offsets))


def moe():
    for tokens in (3, 2100):
        Layer.of(tokens, 2, 5, 136, 88).check_gradients()
        Layer.of(tokens, 2, 5, 160, 96, "columns", **GPT_OSS).check_gradients()
        Layer.of(tokens, 2, 5, 160, 96, dualpath.MXFP4(), **GPT_OSS).check()


def merge():
    for parts, size in ((2, 64), (9, 24)):
        outs = varied(parts * 7 * 3, size).view(parts, 7, 3, size).requires_grad_()
        lses = torch.randn(parts, 3, 7, device=outs.device, requires_grad=True)
        out, lse = dualpath.merge_attention(outs, lses)
        (out.sum() + lse.sum()).backward()


def rotary():
    check_slots(torch.float8_e4m3fn, interleaved=True)
    check_packed(70)


def quantize():
    for fmt in (BOTH, BlockFP8((128, 128), columnwise=True)):
        for rows, columns in ((36, 384), (33, 13)):
            x, dy = varied(rows, 2 * columns), varied(rows, columns)
            dualpath.gated_activation_backward(dy, x, "swiglu", fmt, with_amax=True)
            qt, _ = dualpath.activation_backward(dy, dy, "gelu", fmt, dbias=True)
            dualpath.dequantize(qt, columnwise=True)
    dualpath.quantize(varied(36, 384).float(), BlockFP8(columnwise=True))
    x, dy = varied(36, 80), varied(36, 40)
    dualpath.gated_activation(
        x, "swiglu", BlockFP8(columnwise=True, dtype=torch.float8_e5m2), interleave=1
    )
    dualpath.gated_activation_backward(dy, x, "swiglu", BOTH, interleave=1)
    dualpath.fake_quantize(x, BlockFP8((128, 128)))


def nvfp4():
    for fmt, shape in ((GRADIENT, (144, 272)), (WEIGHT, (37, 45))):
        qt = dualpath.quantize(varied(*shape), fmt)
        dualpath.dequantize(qt, columnwise=True)
    dualpath.fake_quantize(varied(37, 48), NVFP4())
    for case in map(activated_nvfp4.CASES.get, ("swiglu", "paired", "dbias", "general")):
        getattr(dualpath, case.name)(**case.arguments(), fmt=case.fmt)
    for fmt in (GRADIENT, BOTH, BlockFP8(columnwise=True)):
        for sizes in ([130, 0, 17, 1], [-5, 2**31 - 1, 7], [299, 1], []):
            qt = dualpath.quantize(varied(300, 144), fmt, group_sizes=ints(sizes))
            dualpath.dequantize(qt, columnwise=True)


# torch's autograd thread can abort a process that exits straight after a backward pass.
torch.autograd.set_multithreading_enabled(False)
FAMILIES = (
    attention,
    warp_mma_attention,
    serving,
    attention_backward,
    grouped_gemm,
    moe,
    merge,
    nvfp4,
    quantize,
    rotary,
)
{f.__name__: f for f in FAMILIES}[sys.argv[1]]()
torch.cuda.synchronize()
