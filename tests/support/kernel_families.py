"""One call on CPU tensors for each family of kernels that dispatch can pick."""

import dataclasses

import torch

import dualpath
from dualpath import MXFP4, MXFP8, NVFP4, BlockFP8
from dualpath.ops.latent_attention import samples as latent_samples
from dualpath.ops.rotary import samples as rotary_samples
from dualpath.runtime import registry, settings
from dualpath.verify.draw import Draw

BF16, FP16, E4M3, E5M2 = torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2
BOTH, SQUARES = MXFP8(columnwise=True, swizzle=True), BlockFP8((128, 128), columnwise=True)
GRADIENT = NVFP4(columnwise=True, swizzle=True, hadamard=True, stochastic=True)
GPUS = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120", "sm_121", "gfx942"]
HEAD_DIMS = [(64, 64), (128, 128), (192, 128), (256, 256), (512, 512)]

_MATRIX, _LENGTH, _SIZES = (
    torch.ones(128, 512, dtype=BF16),
    torch.tensor([16]),
    torch.tensor([9, 7]),
)


def _attention(dims, dtype=BF16):
    q, k, v = (torch.ones(16, 2, size).to(dtype) for size in (dims[0], *dims))
    return {"q": q, "k": k, "v": v, "seqlens_q": _LENGTH}


def _backward(dims):
    given = _attention(dims)
    return given | {"out": given["v"], "dout": given["v"], "lse": torch.zeros(2, 16)}


def _fp8(size):
    scales = dict.fromkeys(("q_descale", "k_descale", "v_descale"), torch.ones(1))
    return _attention((size, size), E4M3) | scales


def _paged(given):
    pages = {"k": given["k"][None], "v": given["v"][None], "page_table": torch.tensor([[0]])}
    return given | pages | {"seqlens_k": _LENGTH}


def _decode(given):
    q, one = torch.ones(1, 2, 128, dtype=BF16), torch.tensor([1])
    return given | {"q": q, "seqlens_q": one, "seqlens_k": _LENGTH}


def _mxfp8(size):
    given = _attention((size, size))
    for x in "qkv":
        given[x], given[f"{x}_descale"] = dualpath.quantize_sequences(given[x], x, seqlens=_LENGTH)
    return given


def _gemm(weights, rows, depth=128):
    a, b = torch.ones(rows, depth, dtype=BF16), torch.ones(1, 128, depth, dtype=BF16)
    if isinstance(weights, BlockFP8):
        a = dualpath.quantize(a, BlockFP8())
    b = (
        {"rows": b.mT, "columns": b}[weights]
        if weights in ("rows", "columns")
        else dualpath.quantize(b, weights)
    )
    return {"a": a, "b": b, "offsets": torch.tensor([rows], dtype=torch.int32)}


def _step(fmt, weights_fmt, sizes):
    """The arguments of the three GEMMs of a training step."""
    sizes = torch.tensor(sizes, dtype=torch.int32)
    x = dualpath.quantize(torch.ones(int(sizes.sum()), 128, dtype=BF16), fmt, group_sizes=sizes)
    weights = dualpath.quantize(torch.ones(len(sizes), 128, 128, dtype=BF16), weights_fmt)
    forward = {"a": x, "b": weights, "offsets": sizes.cumsum(0, dtype=torch.int32)}
    return forward, forward | {"columnwise": True}, {"left": x, "right": x}


def _layer(tokens, fmt=None, by_column=False):
    up, down = torch.ones(2, 256, 128, dtype=BF16), torch.ones(2, 128, 128, dtype=BF16)
    given = {"up": up, "down": down}
    if by_column or fmt is not None:  # These take gpt-oss's options.
        given = {
            name: x.mT.contiguous().mT if fmt is None else dualpath.quantize(x, fmt)
            for name, x in given.items()
        }
        given |= {"up_bias": up[..., 0].clone(), "down_bias": down[..., 0].clone()}
        given |= {"activation": "clamped_swiglu", "interleave": 1}
    weights = torch.ones(tokens, 2)
    routed = {"expert_ids": weights.long(), "expert_weights": weights}
    return given | routed | {"x": torch.ones(tokens, 128, dtype=BF16)}


def _layers():
    yield "moe few", "moe", _layer(4)
    yield "moe mxfp4 few", "moe", _layer(4, dualpath.MXFP4())
    yield "moe mxfp4 many", "moe", _layer(200, dualpath.MXFP4())
    for name, given in {"rows": _layer(2100), "columns": _layer(200, by_column=True)}.items():
        yield f"moe {name} many", "moe", given | {"keeps_preactivation": True}
        saved = {"dout": given["x"], "preactivation": given["x"].repeat(2, 2)}
        yield f"moe backward {name}", "moe_backward", given | saved
    cpu, routed = torch.device("cpu"), registry.find("quantize_routed").checks
    yield "route", "moe_route", registry.find("moe_route").checks.typical(cpu)
    yield "combine", "moe_combine", registry.find("moe_combine").checks.typical(cpu)
    for fixed in routed.variants[:3]:
        yield f"routed {fixed['mode']}", "quantize_routed", routed.sample(Draw(0, cpu, fixed=fixed))
    yield "routed nvfp4", "quantize_routed", routed.sample(Draw(0, cpu, fixed=routed.variants[7]))


def _dequantize(fmt, **options):
    return {"qt": dualpath.quantize(_MATRIX, fmt, **options), "columnwise": fmt.columnwise}


def _calls():
    x, half, fp8_out = _MATRIX, _MATRIX[:, :256], {"out_dtype": E4M3, "out_scale": torch.ones(1)}
    for dims in HEAD_DIMS:
        yield f"attention {dims[0]}", "varlen_attention", _attention(dims)
        yield f"backward {dims[0]}", "varlen_attention_backward", _backward(dims)
    for name, given in {
        "paged": _paged(_attention((128, 128), FP16)) | {"softcap": 30.0},
        "fp8 128": _paged(_fp8(128)) | fp8_out | {"return_amax": True},
        "decode": _decode(_attention((128, 128))),
        "decode fp8 cache": _decode(_paged(_fp8(128))) | {"q_descale": None},
        "fp8 256": _fp8(256),
        "mxfp8 128": _mxfp8(128),
        "mxfp8 256": _mxfp8(256),
    }.items():
        yield f"attention {name}", "varlen_attention", given
    for operand in "kv":
        given = {"x": _attention((128, 128))["q"], "operand": operand, "seqlens": _LENGTH}
        yield f"sequences {operand}", "quantize_sequences", given

    given = latent_samples.typical(torch.device("cpu"))
    yield "latent", "latent_attention", given
    many = {name: given[name].repeat(1, 8, 1) for name in ("q_latent", "q_rope")}
    small_pages = {name: given[name][:, :7] for name in ("latent", "k_rope")}
    yield "latent gathered", "latent_attention", given | many | small_pages

    yield "rotary", "rotary", rotary_samples.typical(torch.device("cpu"))
    given = rotary_samples.typical_append(torch.device("cpu"))
    yield "append", "append_kv", given
    fp8 = {name: given[name].to(E4M3) for name in ("k_cache", "v_cache")} | {"interleaved": True}
    fp8 |= dict.fromkeys(("k_descale", "v_descale"), torch.ones(1))
    lengths = {"seqlens": _SIZES, "cu_seqlens": torch.tensor([0, 3, 9])}
    lengths |= {"page_table": torch.tensor([[2], [0]]), "slots": None, "positions": None}
    yield "append fp8", "append_kv", given | fp8 | lengths

    parts = {"outs": torch.ones(2, 16, 8, 128, dtype=BF16), "lses": torch.ones(2, 8, 16)}
    yield "merge", "merge_attention", parts
    upstream = {"dout": parts["outs"][0], "dlse": parts["lses"][0]}
    yield "merge backward", "merge_attention_backward", parts | upstream

    yield "mxfp8", "quantize", {"x": x, "fmt": BOTH, "with_amax": True}
    yield "groups", "quantize", {"x": x, "fmt": BlockFP8(columnwise=True), "group_sizes": _SIZES}
    yield "fake", "fake_quantize", {"x": x.half(), "fmt": SQUARES}
    yield "gated", "gated_activation", {"x": x, "kind": "situ_glu", "fmt": SQUARES, "interleave": 1}
    gated = {"dy": half, "x": x, "kind": "swiglu", "fmt": BOTH}
    yield "gated backward", "gated_activation_backward", gated
    odd = {"dy": x[:, :9], "x": x[:, :18], "kind": "clamped_swiglu", "fmt": MXFP8(E5M2)}
    yield "general", "gated_activation_backward", odd
    wide = {"dy": x.float(), "x": x.float(), "kind": "gelu", "fmt": SQUARES, "dbias": True}
    yield "dbias", "activation_backward", wide
    yield "nvfp4", "quantize", {"x": x, "fmt": NVFP4()}
    random = {"x": x, "fmt": GRADIENT, "group_sizes": _SIZES, "rng_state": _SIZES}
    yield "nvfp4 gradient", "quantize", random
    yield "nvfp4 general", "fake_quantize", {"x": x.float()[:, :45], "fmt": NVFP4(block_2d=True)}
    yield "nvfp4 gated", "gated_activation", {"x": x, "kind": "swiglu", "fmt": NVFP4()}
    drawn = {"fmt": GRADIENT, "rng_state": _SIZES}
    yield "nvfp4 gated backward", "gated_activation_backward", gated | drawn
    yield "nvfp4 dbias", "activation_backward", wide | {"fmt": NVFP4(columnwise=True)}
    yield "mxfp4", "quantize", {"x": x, "fmt": MXFP4(columnwise=True), "group_sizes": _SIZES}
    yield "mxfp4 general", "quantize", {"x": x.float()[:, :45], "fmt": MXFP4(columnwise=True)}
    yield "dequantize", "dequantize", _dequantize(BOTH)
    yield "dequantize nvfp4", "dequantize", _dequantize(NVFP4(columnwise=True), group_sizes=_SIZES)

    formats = {"mxfp8": MXFP8(), "nvfp4": NVFP4(), "squares": SQUARES, "strips": BlockFP8()}
    for name, weights in ({"rows": "rows", "columns": "columns"} | formats).items():
        yield f"gemm {name} few", "grouped_gemm", _gemm(weights, 8)
        yield f"gemm {name} many", "grouped_gemm", _gemm(weights, 200)
    given = _gemm("rows", 200)
    both = {"left": given["a"], "right": given["a"], "offsets": given["offsets"]}
    yield "weight gradient", "grouped_gemm_weight_gradient", both
    yield from _layers()
    bias = {"bias": torch.ones(1, 128, dtype=BF16)}
    for height, rows in (("few", 8), ("many", 200)):
        yield f"gemm mxfp4 bias {height}", "grouped_gemm", _gemm(MXFP4(), rows) | bias
        given = _gemm(SQUARES, rows) | {"a": _gemm("rows", rows)["a"]}
        yield f"gemm decoded squares {height}", "grouped_gemm", given
    yield "gemm split nvfp4 few", "grouped_gemm", _gemm(NVFP4(), 8, 1024)
    yield "gemm rows bias many", "grouped_gemm", _gemm("rows", 200) | bias
    given = _gemm(NVFP4(), 200)
    given["b"] = dataclasses.replace(given["b"], rowwise_amax=torch.ones(1, 2))
    yield "gemm nvfp4 runs many", "grouped_gemm", given | {"bias": torch.ones(1, 128)}
    strips, nvfp4 = BlockFP8(columnwise=True), NVFP4(columnwise=True, swizzle=True)
    for name, formats in {
        "squares": (strips, BlockFP8((128, 128), columnwise=True)),
        "mxfp8": (BOTH, BOTH),
        "nvfp4": (nvfp4, nvfp4),
    }.items():
        forward, backward, gradient = _step(*formats, [200, 56])
        yield f"gemm {name} step", "grouped_gemm", forward | {"bias": torch.ones(2, 128)}
        yield f"gemm {name} columnwise", "grouped_gemm", backward
        yield f"gemm {name} gradient", "quantized_weight_gradient", gradient


with settings.overridden("reference", False):
    CALLS = {family: (op, given) for family, op, given in _calls()}
