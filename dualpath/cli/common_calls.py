"""What `dualpath precompile` compiles for by default. A script of your own can look the same."""

import itertools

import torch

import dualpath


def ones(*shape: int) -> torch.Tensor:
    return torch.ones(shape, dtype=torch.bfloat16, requires_grad=True)


def main() -> None:
    lengths = torch.tensor([16])
    for size, group in itertools.product((64, 128), (1, 4, 8)):
        q, kv = ones(16, group, size), ones(16, 1, size)
        dualpath.varlen_attention(q, kv, kv, seqlens_q=lengths).sum().backward()
        dualpath.varlen_attention(q.detach(), kv.detach(), kv.detach(), seqlens_q=lengths)

    x, dy = ones(128, 256), ones(128, 128)
    dualpath.gated_activation(x, "swiglu").backward(dy)
    for fmt in (
        dualpath.MXFP8(),
        dualpath.MXFP8(columnwise=True, swizzle=True),
        dualpath.BlockFP8(),
    ):
        dualpath.dequantize(dualpath.quantize(x, fmt))
        dualpath.gated_activation(x, "swiglu", fmt)
        dualpath.gated_activation_backward(dy, x, "swiglu", fmt)
    dualpath.dequantize(dualpath.quantize(x, dualpath.NVFP4()))

    offsets = torch.tensor([128], dtype=torch.int32)
    dualpath.grouped_gemm(x, ones(1, 128, 256).mT, offsets).backward(dy)

    layer = x, ones(1, 256, 256), ones(1, 256, 128), torch.zeros(128, 1).long(), ones(128, 1)
    dualpath.moe(*layer).sum().backward()
    with torch.no_grad():
        dualpath.moe(*layer)


if __name__ == "__main__":
    main()
