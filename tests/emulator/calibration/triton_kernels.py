"""Matrix products that Triton compiles for sm_100. Its compiler chooses every descriptor."""

import json
import struct

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from tests.emulator import builds, host
from tests.emulator.grid import Launch

_ROWS, _STEPS = 128, 4
_POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.float8_e5m2: "*fp8e5",
    torch.uint8: "*u8",
}


@triton.jit
def _products(
    a,
    b,
    a_scales,
    b_scales,
    identity,
    out,
    steps,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    B_K_MAJOR: tl.constexpr,
    CHAINED: tl.constexpr,
    SCALED: tl.constexpr,
):
    rows, columns, k = tl.arange(0, 128)[:, None], tl.arange(0, WIDTH), tl.arange(0, DEPTH)
    total = tl.zeros((128, WIDTH), tl.float32)
    for step in range(steps):
        left = tl.load(a + (step * 128 + rows) * DEPTH + k[None, :])
        if CHAINED:  # As in attention, an A that a product made stays in tensor memory.
            left = tl.dot(left, tl.load(identity + k[:, None] * DEPTH + k[None, :])).to(left.dtype)
        if B_K_MAJOR:
            right = tl.load(b + (step * WIDTH + columns[None, :]) * DEPTH + k[:, None])
        else:
            right = tl.load(b + (step * DEPTH + k[:, None]) * WIDTH + columns[None, :])
        if SCALED:
            blocks = tl.arange(0, DEPTH // 32)[None, :]
            of_left = tl.load(a_scales + (step * 128 + rows) * (DEPTH // 32) + blocks)
            of_right = tl.load(
                b_scales + (step * WIDTH + columns[:, None]) * (DEPTH // 32) + blocks
            )
            total = tl.dot_scaled(left, of_left, "e4m3", right, of_right, "e4m3", total)
        else:
            total = tl.dot(left, right, total)
    tl.store(out + rows * WIDTH + columns[None, :], total)


def products(
    device, dtype, width, depth=128, majors="kn", warps=4, chained=False, scaled=False, b_dtype=None
):
    torch.manual_seed(0)
    a = torch.randn(_STEPS, _ROWS, depth).to(dtype)
    b = torch.randn(_STEPS, width, depth).to(b_dtype or dtype)
    scales = [torch.randint(124, 131, (*x.shape[:2], depth // 32)).byte() for x in (a, b)]
    exact = [x.double() for x in (a, b)]
    if scaled:
        factors = (2 ** (x.double() - 127).repeat_interleave(32, 2) for x in scales)
        exact = [x * factor for x, factor in zip(exact, factors, strict=True)]
    out = torch.full((_ROWS, width), torch.nan)
    stored = b if majors == "kk" else b.mT.contiguous()
    tensors = [a, stored, *scales, torch.eye(depth).to(dtype), out]
    constants = [width, depth, majors == "kk", chained, scaled]
    kernel, shared_bytes = _compile([_POINTERS[x.dtype] for x in tensors], constants, warps)
    for tensor in tensors:
        device.memory.add(tensor)
    arguments = [*(struct.pack("Q", x.data_ptr()) for x in tensors), struct.pack("i", _STEPS)]
    # Triton adds pointers to scratch memory, which these kernels don't use.
    arguments += [bytes(8)] * (len(kernel.function.parameters) - len(arguments))
    device.run(Launch(kernel, (1, 1, 1), (32 * warps, 1, 1), arguments, shared_bytes))
    return [(out, (exact[0] @ exact[1].mT).sum(0))]


def _compile(pointers, constants, warps):
    names, kinds = _products.arg_names, [*pointers, "i32", *["constexpr"] * len(constants)]

    def fill(folder):
        source = triton.compiler.ASTSource(
            _products,
            dict(zip(names, kinds, strict=True)),
            dict(zip(names[-len(constants) :], constants, strict=True)),
            {(i,): [["tt.divisibility", 16]] for i in range(len(pointers))},
        )
        options = {"num_warps": warps, "num_stages": 2, "enable_fp_fusion": True}
        compiled = triton.compile(source, GPUTarget("cuda", 100, 32), options)
        (folder / builds.PTX).write_text(compiled.asm["ptx"])
        (folder / "shared.json").write_text(json.dumps(compiled.metadata.shared))
        (folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
        builds.keep_registers(folder / "kernel.cubin", folder)

    folder = builds.cached((triton.__version__, _products.src, kinds, constants, warps), fill)
    (kernel,) = host.kernels(folder).values()
    return kernel, json.loads((folder / "shared.json").read_text())
