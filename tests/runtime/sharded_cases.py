"""Calls on DTensors, against the same calls on whole tensors. Each gloo rank runs this module.

Usage: python -m tests.runtime.sharded_cases RANK FOLDER
"""

import copy
import json
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import dualpath
from dualpath import MXFP8, NVFP4, BlockFP8
from dualpath.formats import FP8_DTYPES
from dualpath.runtime import records

RANKS = 4
MESHES = {}
CASES = {}


def case(function):
    CASES[function.__name__] = function


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def whole(value):
    def gather(_, x):
        if x.dtype not in FP8_DTYPES:
            return x.full_tensor()
        # gloo has no FP8.
        data = DTensor.from_local(x.to_local().view(torch.uint8), x.device_mesh, x.placements)
        return data.full_tensor().view(x.dtype)

    return records.replace(value, DTensor, gather)


def placed(tensor, axes):
    """`axes` has a sharded axis, or None, for each dimension of the mesh."""
    placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
    return distribute_tensor(tensor.detach(), MESHES[len(axes)], placements, src_data_rank=None)


def assert_same(ours, expected, exact=True):
    ours, expected = records.tensors([ours]), records.tensors([expected])
    assert ours.keys() == expected.keys()
    for mine, theirs in zip(ours.values(), expected.values(), strict=True):
        if mine.itemsize == 1:
            mine, theirs = mine.view(torch.uint8), theirs.view(torch.uint8)
        # Each rank rounds its partial sum to 16 bits before they are added.
        bound = 0 if exact else 2**-6 * theirs.abs().max().item()
        torch.testing.assert_close(mine, theirs, atol=bound, rtol=0)


def check(function, tensors, axes, trained=(), messages=0, exact=True):
    """Returns the sharded result. `messages` is how many collectives the forward call may make."""
    sharded = [x if at is None else placed(x, at) for x, at in zip(tensors, axes, strict=True)]
    tensors = [x.clone() for x in tensors]
    for index in trained:
        tensors[index].requires_grad_(), sharded[index].requires_grad_()
    with CommDebugMode() as communication:
        result = function(*sharded)
    assert communication.get_total_counts() == messages
    expected = function(*tensors)
    assert_same(whole(result), expected, exact)
    if trained:
        dout = torch.randn_like(expected)
        ours = torch.autograd.grad(result.full_tensor(), [sharded[i] for i in trained], dout)
        theirs = torch.autograd.grad(expected, [tensors[i] for i in trained], dout)
        assert_same(whole(ours), theirs, exact=False)
    return result


@case
def packed_attention_by_heads():
    def attend(q, k, v, sinks):
        return dualpath.varlen_attention(q, k, v, seqlens_q=ints(5, 4), sinks=sinks, causal=True)

    tensors = normal(9, 8, 16), normal(9, 4, 16), normal(9, 4, 16), torch.randn(8)
    out = check(attend, tensors, [[1], [1], [1], None], trained=range(4))
    assert out.placements == (Shard(1),)


@case
def attention_with_one_kv_head():
    tensors = normal(2, 5, 8, 16), normal(2, 5, 1, 16), normal(2, 5, 1, 16)
    check(dualpath.attention, tensors, [[2], [None], [None]], trained=range(3))


@case
def attention_by_an_uneven_batch_and_heads():
    def attend(q, k, lengths, lse=False):
        return dualpath.attention(q, k, k, seqlens_q=lengths, return_lse=lse)

    tensors = normal(3, 5, 4, 16), normal(3, 5, 2, 16), ints(5, 2, 3)
    check(attend, tensors, [[0, 2], [0, 2], None], trained=range(2))
    _, lse = check(lambda *x: attend(*x, lse=True), tensors, [[0, 2], [0, 2], [0, None]])
    assert lse.placements == (Shard(0), Shard(1))


@case
def attention_with_ranges_and_slopes():
    def attend(q, ranges, slopes):
        return dualpath.attention(q, q, q, key_ranges=ranges, alibi_slopes=slopes)

    q, ranges = normal(2, 5, 4, 16), torch.randint(6, (2, 5, 2))
    for slopes in (torch.rand(4), torch.rand(2, 4)):
        check(attend, (q, ranges, slopes), [[0, 2], None, None], trained=[0])


@case
def shares_get_dropout_masks_of_their_own():
    q = placed(normal(1, 16, 1, 16).repeat(2, 1, 2, 1), [0, 2])
    out = dualpath.attention(q, q, q, dropout=0.5).full_tensor()
    assert len(out.transpose(1, 2).flatten(0, 1).float().unique(dim=0)) == RANKS


@case
def fp8_attention_into_a_buffer():
    def attend(q, descale, out):
        descales = dict.fromkeys(("q_descale", "k_descale", "v_descale"), descale)
        return dualpath.attention(q, q, q, **descales, out=out, return_amax=True)

    tensors = normal(2, 5, 4, 16, dtype=torch.float8_e4m3fn), torch.rand(2, 4), normal(2, 5, 4, 16)
    sharded = [placed(x, [axis]) for x, axis in zip(tensors, (2, 1, 2), strict=True)]
    out, amax = attend(*sharded)
    assert out is sharded[2] and amax.placements == (Partial("max"),)
    assert_same(whole((out, amax)), attend(*tensors))


@case
def attention_gathers_what_it_cannot_divide():
    check(lambda q: dualpath.attention(q, q, q), [normal(1, 8, 2, 16)], [[1]], [0], messages=3)
    tensors = normal(1, 8, 4, 16), normal(1, 8, 2, 16)
    check(lambda q, k: dualpath.attention(q, k, k), tensors, [[2], [None]], [0, 1], messages=1)


@case
def compiled_attention():
    compiled = torch.compile(
        lambda q: dualpath.attention(q, q, q), fullgraph=True, backend="aot_eager"
    )
    q = normal(2, 5, 4, 16)
    assert_same(compiled(placed(q, [2])).full_tensor(), dualpath.attention(q, q, q))


@case
def merge_and_quantize_sequences():
    def merge(outs, lses):
        return dualpath.merge_attention(outs, lses)[0]

    tensors = normal(2, 6, 4, 8), torch.randn(2, 4, 6)
    check(merge, tensors, [[2], [1]], trained=range(2))
    check(merge, tensors, [[1], [2]], trained=range(2))
    check(lambda x: dualpath.quantize_sequences(x, "v", seqlens=ints(9)), [normal(9, 4, 32)], [[1]])


@case
def latent_attention_by_heads():
    def attend(q_latent, q_rope, latent, k_rope):
        given = {"scale": 0.2, "seqlens_k": ints(5, 4), "return_lse": True}
        return dualpath.latent_attention(q_latent, q_rope, latent, k_rope, **given)

    tensors = normal(2, 6, 16), normal(2, 6, 8), normal(9, 16), normal(9, 8)
    check(attend, tensors, [[1], [1], None, None])


@case
def rotary_and_append():
    cos, sin = torch.randn(2, 9, 8)
    for axis in range(3):
        tensors = normal(3, 5, 4, 16), torch.randint(9, (3, 5))
        check(lambda x, at: dualpath.rotary(x, cos, sin, at), tensors, [[axis], None], [0])

    def append(k_cache, v_cache, k):
        given = {"seqlens": ints(1, 3), "cos": cos, "sin": sin, "q": k}
        return dualpath.append_kv(k_cache, v_cache, k, k, **given), k_cache, v_cache

    check(append, [normal(2, 6, 4, 16), normal(2, 6, 4, 16), normal(2, 2, 4, 16)], [[2]] * 3)


@case
def activations():
    x = normal(3, 6, 32)
    for axis in range(3):
        check(lambda x: dualpath.activation(x, "gelu"), [x], [[axis]], [0])
        check(lambda x: dualpath.gated_activation(x, "swiglu", interleave=4), [x], [[axis]], [0])
    check(lambda x: dualpath.gated_activation(x, "swiglu"), [x], [[0, 1]], [0])
    check(lambda x: dualpath.gated_activation(x, "swiglu"), [x], [[2]], [0], messages=1)
    for axis in (1, 2):
        check(
            lambda x: dualpath.activation_backward(x, x, "silu", dbias=True),
            [x],
            [[axis]],
            exact=False,
        )
    check(lambda x: dualpath.gated_activation_backward(x[..., :16], x, "geglu"), [x], [[0]])


@case
def quantizers_by_rows():
    x = normal(8, 256, 64)
    for fmt in (
        MXFP8(swizzle=True),
        MXFP8(columnwise=True),
        BlockFP8(columnwise=True),
        BlockFP8((128, 128), columnwise=True),
    ):
        check(lambda x, f=fmt: dualpath.quantize(x, f, with_amax=True), [x], [[0]])
        check(lambda x, f=fmt: dualpath.gated_activation(x, "swiglu", f), [x], [[0]])
        check(lambda x, f=fmt: dualpath.fake_quantize(x, f), [x], [[0]], [0])
        check(
            lambda x, f=fmt: dualpath.dequantize(dualpath.quantize(x, f), columnwise=f.columnwise),
            [x],
            [[0]],
        )


@case
def nvfp4_reduces_only_its_amax():
    x, fmt = normal(512, 64), NVFP4(columnwise=True, hadamard=True)
    assert check(lambda x: dualpath.amax(x, fmt), [x], [[0]]).placements == (Partial("max"),)
    qt = check(lambda x: dualpath.quantize(x, fmt), [x], [[0]], messages=1)
    assert qt.rowwise_data.placements == (Shard(0),)
    assert_same(dualpath.dequantize(qt).full_tensor(), dualpath.dequantize(whole(qt)))
    check(lambda x: dualpath.fake_quantize(x, NVFP4()), [x[:9]], [[0]], [0], messages=1)


@case
def activations_to_nvfp4_reduce_only_their_amax():
    x, dy, fmt = normal(512, 64), normal(512, 32), NVFP4(columnwise=True, hadamard=True)
    for function in (
        lambda x, dy: dualpath.activation(x, "gelu", fmt),
        lambda x, dy: dualpath.activation_backward(dy, None, "identity", fmt),
        lambda x, dy: dualpath.activation_backward(x, x, "silu", fmt, dbias=True)[0],
        lambda x, dy: dualpath.gated_activation(x, "clamped_swiglu", fmt, limit=1, interleave=4),
        lambda x, dy: dualpath.gated_activation_backward(dy, x, "swiglu", fmt),
    ):
        qt = check(function, [x, dy], [[0], [0]], messages=1)
        assert qt.rowwise_data.placements == (Shard(0),)
    dbias = dualpath.activation_backward(placed(dy, [0]), None, "identity", fmt, dbias=True)[1]
    assert_same(dbias.full_tensor(), dy.float().sum(0).bfloat16(), exact=False)
    drawn = {"fmt": NVFP4(stochastic=True), "rng_state": torch.tensor([1, 2])}
    check(lambda x: dualpath.gated_activation(x, "swiglu", **drawn), [x], [[0]], messages=1)
    compiled = torch.compile(dualpath.gated_activation, fullgraph=True, backend="aot_eager")
    assert_same(
        whole(compiled(placed(x, [0]), "glu", fmt)), dualpath.gated_activation(x, "glu", fmt)
    )


@case
def quantizers_gather_rows_whose_scales_would_be_padded():
    check(lambda x: dualpath.quantize(x, MXFP8()), [normal(64, 64)], [[0]], messages=1)
    swizzled = MXFP8(columnwise=True, swizzle=True)
    check(lambda x: dualpath.quantize(x, swizzled), [normal(512, 256)], [[0]], messages=1)


@case
def grouped_gemm_by_every_axis():
    tensors = normal(16, 32), normal(8, 32, 16), ints(1, 1, 3, 7, 8, 8, 13, 15)
    for a, b in ((0, None), (None, 0), (None, 2), (1, 1)):
        check(dualpath.grouped_gemm, tensors, [[a], [b], None], [0, 1], exact=False)
    check(dualpath.grouped_gemm, tensors, [[0, None], [None, 2], [None, None]], [0, 1])


@case
def grouped_gemm_adds_its_bias_once():
    def biased(a, b, offsets, bias):
        return dualpath.grouped_gemm(a, b, offsets, bias=bias)

    tensors = normal(16, 32), normal(8, 32, 16), ints(1, 1, 3, 7, 8, 8, 13, 15), normal(8, 16)
    for a, b, bias, messages in ((0, None, None, 0), (None, 2, 1, 0), (1, 1, None, 2)):
        check(biased, tensors, [[a], [b], None, [bias]], [0, 1, 3], messages, exact=False)


@case
def a_ranks_own_rows_meet_its_own_experts():
    rank, weights, offsets = dist.get_rank(), normal(8, 64, 32), ints(1, 4)
    rows = normal(RANKS * 4, 32)
    own, experts = rows[4 * rank : 4 * rank + 4], slice(2 * rank, 2 * rank + 2)
    plain, quantized = (
        placed(weights, [0]).requires_grad_(),
        dualpath.quantize(placed(weights, [0]), MXFP8()),
    )
    for b, local in (
        (plain.mT, weights[experts].mT),
        (quantized, dualpath.quantize(weights[experts], MXFP8())),
    ):
        with CommDebugMode() as communication:
            results = [dualpath.grouped_gemm(a, b, offsets) for a in (own, placed(rows, [0]))]
        assert communication.get_total_counts() == 0
        assert_same(
            [results[0], results[1].to_local()], [dualpath.grouped_gemm(own, local, offsets)] * 2
        )
    dualpath.grouped_gemm(own, plain.mT, offsets).sum().backward()
    assert plain.grad.placements == (Shard(0),)


@case
def moe_by_tokens_and_by_experts():
    def layer(x, up, down, ids, weights, bias):
        return dualpath.moe(x, up, down, ids, weights, down_bias=bias)

    routed = torch.randint(-1, 9, (10, 2)), torch.rand(10, 2)
    tensors = normal(10, 16), normal(8, 32, 16), normal(8, 16, 16), *routed, normal(8, 16)
    by_tokens, by_experts = [0, None, None, 0, 0, None], [None, 0, 0, None, None, 0]
    for splits, placements in (
        ([by_tokens], (Shard(0),)),
        ([by_experts], (Partial(),)),
        ([by_tokens, by_experts], (Shard(0), Partial())),
    ):
        axes = [list(each) for each in zip(*splits, strict=True)]
        assert check(layer, tensors, axes, [0, 1, 2, 4, 5], exact=False).placements == placements


@case
def sharded_offsets_are_refused_as_ambiguous():
    try:
        dualpath.grouped_gemm(
            *(placed(x, [0]) for x in (normal(8, 8), normal(4, 8, 8), ints(2, 4, 6, 8)))
        )
    except ValueError as error:
        assert "offsets is sharded" in str(error)
    else:
        raise AssertionError("it ran")


@case
def swapped_activations_under_tensor_parallelism():
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

    from dualpath.integrations.transformers import swap_gated_activations

    config, x = (
        LlamaConfig(hidden_size=32, intermediate_size=64, num_attention_heads=2),
        torch.randn(2, 3, 32),
    )
    for local in (True, False):
        original = LlamaMLP(config)
        mlp = copy.deepcopy(original)
        styles = {
            name: ColwiseParallel(use_local_output=local) for name in ("gate_proj", "up_proj")
        }
        parallelize_module(mlp, MESHES[1], styles | {"down_proj": RowwiseParallel()})
        swap_gated_activations(mlp)
        with CommDebugMode() as communication:
            y = mlp(x) + 0
        assert communication.get_total_counts() == 1
        y.square().sum().backward()
        original(x).square().sum().backward()
        torch.testing.assert_close(y, original(x))
        torch.testing.assert_close(
            mlp.up_proj.weight.grad.full_tensor(), original.up_proj.weight.grad
        )


def main(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), RANKS, rank)
    MESHES.update({1: init_device_mesh("cpu", (RANKS,)), 2: init_device_mesh("cpu", (2, 2))})
    failures = {}
    for name, function in CASES.items():
        torch.manual_seed(0)
        try:
            function()
            failures[name] = ""
        except Exception:
            failures[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
