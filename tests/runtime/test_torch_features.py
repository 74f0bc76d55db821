"""Every op behaves like torch's own: subclasses, `torch.func`, autocast, FLOPs and export."""

import contextlib
import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import dualpath
from dualpath import MXFP8, NVFP4, BlockFP8
from dualpath.runtime import records, registry
from dualpath.verify.draw import Draw
from tests.support import DEVICE, HAS_GPU, Batch, assert_same, ints, plant, python
from tests.support.quantize import assert_same_bits

BACKEND = "inductor" if HAS_GPU else "aot_eager"

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def sample(name, seed=0):
    call = registry.find(name).checks.sample(Draw(seed, DEVICE))
    return call | ({"deterministic": True} if "dout" in call and "q" in call else {})


def with_one_changed(call, change):
    """Yields the call with `change` applied to each of its tensors in turn."""
    for key, value in call.items():
        for place in records.tensors(value):

            def swap(at, x, place=place):
                return change(x) if at == place else x

            yield call | {key: records.replace(value, torch.Tensor, swap)}


def plain(result):
    return records.replace(result, AsyncCollectiveTensor, lambda _, x: x.wait())


def negated_view(x):
    """It has `x`'s values, while its memory holds their negatives."""
    return x.neg()._neg_view() if x.itemsize > 1 else x


@pytest.mark.parametrize("change", [AsyncCollectiveTensor, negated_view])
@pytest.mark.parametrize("name", registry.OPS)
def test_every_argument_may_be_a_subclass_or_a_negated_view(monkeypatch, name, change):
    op, call = registry.find(name), sample(name)
    if op.writes:
        call.pop(op.writes, None)

    def strict(op, args):
        """The reference would cope with these, so this holds what kernels get to plain memory."""
        for tensor in records.tensors(args).values():
            assert type(tensor) is torch.Tensor and not tensor.is_neg()

    monkeypatch.setenv("DUALPATH_ON_FALLBACK", "ignore")
    expected = op.function(**call)
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            for changed in with_one_changed(call, change):
                result = plain(op.function(**changed))
                # A copy may be laid out so that another kernel takes it.
                if change is AsyncCollectiveTensor or not HAS_GPU:
                    assert_same_bits(result, expected)
            stack.enter_context(dualpath.dispatch.watching(strict))


def test_kernels_read_a_subclass_and_a_negated_view(kernel_path):
    batch = Batch.of([20, 9])
    expected = batch.run({"seqlens_q": ints([20, 9])})
    assert_same(plain(batch.run({"seqlens_q": AsyncCollectiveTensor(ints([20, 9]))})), expected)
    batch.v = negated_view(batch.v)
    assert_same(batch.run({"seqlens_q": ints([20, 9])}), expected)
    out = negated_view(torch.zeros_like(batch.q))
    batch.run({"seqlens_q": ints([20, 9])}, out=out)
    assert_same(out, expected[0])


def _merged(x):
    return dualpath.merge_attention(
        [x, x * 2], [x[..., 0].float(), x[..., 1].float()], lse_layout="token_major"
    )[0]


def _multiplied(x):
    return dualpath.grouped_gemm(
        x.flatten(0, 1), x.reshape(2, 16, 8).repeat(1, 1, 2), ints([5, 16])
    )


def _routed(x):
    up, ids = x.reshape(2, 8, 16) / 4, ints([[0, 1], [1, 1], [2, 0], [0, -1]] * 2)
    return dualpath.moe(x[:, 0], up, up[:, :4].mT, ids, x[:, 1, :2])


# Each takes a tensor of shape (8, 2, 16).
DIFFERENTIABLE = {
    "varlen_attention": lambda x: dualpath.varlen_attention(
        x, x * 2, x, seqlens_q=ints([5, 3]), deterministic=True
    ),
    "attention": lambda x: dualpath.attention(
        x[None], x[None], x[None], causal=True, deterministic=True
    ),
    "merge_attention": _merged,
    "activation": lambda x: dualpath.activation(x, "gelu"),
    "gated_activation": lambda x: dualpath.gated_activation(x, "swiglu"),
    "activation_backward": lambda x: dualpath.activation_backward(x, x * 2, "silu"),
    "gated_activation_backward": lambda x: dualpath.gated_activation_backward(
        x[..., :8], x, "geglu"
    ),
    "fake_quantize": lambda x: dualpath.fake_quantize(x, NVFP4()),
    "grouped_gemm": _multiplied,
    "moe": _routed,
    "rotary": lambda x: dualpath.rotary(x, *ints([[[2] * 8], [[3] * 8]]).float(), ints(0)),
}
OTHERS = {
    "quantize": lambda x: dualpath.dequantize(dualpath.quantize(x, BlockFP8())),
    "amax": lambda x: dualpath.amax(x, NVFP4()),
    "quantize_sequences": lambda x: dualpath.quantize_sequences(x, "k", seqlens=ints([8]))[1],
}
EVERY = DIFFERENTIABLE | OTHERS


def loss_of(name):
    return lambda x: DIFFERENTIABLE[name](x).float().square().sum()


def by_autograd(loss, x):
    leaf = x.clone().requires_grad_()
    return torch.autograd.grad(loss(leaf), leaf)[0]


@pytest.mark.parametrize("name", EVERY)
def test_forward_mode_is_refused(name):
    x, message = normal(8, 2, 16), f"dualpath.{name} has no forward-mode derivative"
    EVERY[name](x)
    with pytest.raises(NotImplementedError, match=message):
        torch.func.jvp(EVERY[name], (x,), (x,))
    with forward_ad.dual_level():
        assert_same(EVERY[name](x), EVERY[name](x.clone()))
        with pytest.raises(NotImplementedError, match=message), torch.no_grad():
            EVERY[name](forward_ad.make_dual(x, x))


def test_a_tangent_is_refused_beneath_other_transforms():
    x, loss = normal(8, 2, 16), loss_of("activation")
    for function in (torch.func.grad(loss), torch.func.vmap(DIFFERENTIABLE["activation"])):
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            torch.func.jvp(function, (x,), (x,))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_grad_and_gradients_for_each_sample(name):
    xs, loss = normal(3, 8, 2, 16), loss_of(name)
    expected = torch.stack([by_autograd(loss, x) for x in xs])
    assert expected.abs().sum() > 0
    assert_same(torch.func.grad(loss)(xs[0]), expected[0])
    assert_same(torch.func.vmap(torch.func.grad(loss))(xs), expected)
    assert_same(torch.func.grad(lambda x: torch.func.vmap(loss)(x).sum())(xs), expected)
    assert_same(by_autograd(lambda x: torch.func.vmap(loss)(x).sum(), xs), expected)


def test_grad_inside_compiled_code():
    x, loss = normal(8, 2, 16), loss_of("attention")
    compiled = torch.compile(torch.func.grad(loss), fullgraph=True, backend="aot_eager")
    assert_same(compiled(x), by_autograd(loss, x))


def test_grad_of_grad():
    x = normal(8, dtype=torch.float32)

    def second(function):
        return torch.func.grad(lambda x: torch.func.grad(lambda y: function(y).sum())(x).sum())(x)

    ours = second(lambda y: dualpath.activation(y, "silu"))
    torch.testing.assert_close(ours, second(torch.nn.functional.silu))


@pytest.mark.parametrize("name", EVERY)
def test_vmap(name):
    xs = normal(8, 3, 2, 16)
    expected = torch.stack([EVERY[name](x.contiguous()) for x in xs.unbind(1)])
    assert_same(torch.func.vmap(EVERY[name], in_dims=1)(xs), expected)


def test_vmap_returns_a_quantized_tensor_and_fills_a_batched_buffer():
    xs = normal(3, 1, 8, 2, 32)
    qt = torch.func.vmap(lambda x: dualpath.quantize(x, MXFP8()))(xs)
    assert_same(qt.rowwise_scales[2], dualpath.quantize(xs[2], MXFP8()).rowwise_scales)
    outs = torch.zeros_like(xs)
    torch.func.vmap(lambda x, out: dualpath.attention(x, x, x, out=out))(xs, outs)
    assert_same(outs[1], dualpath.attention(*[xs[1]] * 3))
    with pytest.raises(ValueError, match="out is not batched"):
        torch.func.vmap(lambda x: dualpath.attention(x, x, x, out=outs[0]))(xs)


AUTOCAST = {name: EVERY[name] for name in ("attention", "quantize_sequences")} | {
    "mixed": lambda x: dualpath.varlen_attention(
        x, x.half().float(), x.half(), seqlens_q=ints([8])
    ),
    "grouped_gemm": _multiplied,
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", AUTOCAST)
def test_autocast_casts_fp32_operands(name, compiled):
    # These values are exact in both 16-bit types.
    x, function = normal(8, 2, 16).float().mul(8).round().div(8), AUTOCAST[name]
    run = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(DEVICE.type, dtype):
            result = run(x)
        operand = x.to(dtype)
        expected = (
            dualpath.varlen_attention(*[operand] * 3, seqlens_q=ints([8]))
            if name == "mixed"
            else function(operand)
        )
        assert_same(result, expected)
    with pytest.raises(TypeError, match=r"has dtype torch\.float32"):
        function(x)


def test_autocast_casts_the_queries_over_an_fp8_cache():
    q, cache = normal(1, 4, 2, 16), normal(1, 9, 2, 16, dtype=torch.float8_e5m2)
    descales = dict.fromkeys(("k_descale", "v_descale"), torch.ones((), device=DEVICE))
    with dualpath.force("reference"):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            out = dualpath.attention(q.float(), cache, cache, **descales)
        assert_same(out, dualpath.attention(q, cache, cache, **descales))


def test_autocast_gives_fp32_weights_an_fp32_gradient():
    a, offsets = normal(16, 16), ints([5, 16])
    master = normal(2, 16, 8).float().requires_grad_()
    low = master.detach().bfloat16().requires_grad_()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        dualpath.grouped_gemm(a, master, offsets).sum().backward()
    dualpath.grouped_gemm(a, low, offsets).sum().backward()
    assert_same(master.grad, low.grad.float())


def test_autocast_leaves_an_op_that_takes_fp32():
    x = normal(16, 32, dtype=torch.float32)
    transformed = NVFP4(columnwise=True, hadamard=True)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        results = dualpath.activation(x, "gelu"), dualpath.quantize(x, transformed)
    assert_same_bits(
        results, (dualpath.activation(x, "gelu"), dualpath.quantize(x.bfloat16(), transformed))
    )


def flops(function, *leaves):
    with FlopCounterMode(display=False) as counter:
        result = function(*leaves)
        forward = counter.get_total_flops()
        result.sum().backward()
    return forward, counter.get_total_flops() - forward


def test_attentions_flops_are_those_of_torchs():
    q, k = (normal(2, tokens, 4, 16).requires_grad_() for tokens in (8, 24))

    def torchs(q, k):
        with sdpa_kernel(SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(
                *(x.transpose(1, 2) for x in (q, k, k))
            )

    forward, _ = flops(torchs, q, k)
    # A fused backward pass computes the scores again, so it has five GEMMs to the forward's two.
    assert flops(lambda q, k: dualpath.attention(q, k, k), q, k) == (forward, forward * 5 // 2)
    on_meta = (x.detach().to("meta").requires_grad_() for x in (q, k))
    assert flops(lambda q, k: dualpath.attention(q, k, k), *on_meta) == (forward, forward * 5 // 2)
    packed = flops(DIFFERENTIABLE["varlen_attention"], normal(8, 2, 16).requires_grad_())
    assert packed[0] == 2 * 2 * (5 * 5 + 3 * 3) * (16 + 16)


def test_the_grouped_gemms_flops_are_those_of_a_matmul():
    a, b = normal(24, 16).requires_grad_(), normal(2, 16, 8).requires_grad_()
    ours = flops(lambda a, b: dualpath.grouped_gemm(a, b, ints([5, 24])), a, b)
    assert ours == flops(lambda a, b: a @ b[0], a, b)


def test_a_counter_made_before_the_first_call_counts_it():
    code = """
import torch, dualpath
from torch.utils.flop_counter import FlopCounterMode
q = torch.ones(1, 4, 1, 8).half()
with torch.inference_mode(), FlopCounterMode(display=False) as counter:
    dualpath.attention(q, q, q)
print(counter.get_total_flops())
"""
    assert int(python("-c", code).stdout) == 2 * 4 * 4 * (8 + 8)


@pytest.mark.parametrize("inside", [True, False])
def test_both_documented_ways_keep_an_override_in_a_recomputation(monkeypatch, inside):
    x, seen = normal(4, 64).requires_grad_(), []
    plant(monkeypatch, "triton", lambda outputs: seen.append(outputs))

    def layer(x):
        with dualpath.force("triton") if inside else contextlib.nullcontext():
            return dualpath.activation(x, "gelu").square()

    def contexts():
        return dualpath.force("triton"), dualpath.force("triton")

    options = {} if inside else {"context_fn": contexts}
    checkpoint(layer, x, use_reentrant=False, **options).sum().backward()
    assert len(seen) == 3


@pytest.mark.parametrize("backend", ["eager", BACKEND])
def test_one_graph_serves_every_scale_and_softcap(backend):
    def attend(qkv, scale, softcap):
        return dualpath.attention(*qkv, scale=scale, softcap=softcap, deterministic=True)

    counter = CompileCounterWithBackend(backend)
    qkv = [normal(2, 9, 3, 16).requires_grad_() for _ in range(3)]
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend=counter)
    frames = []
    for step in range(1, 11):
        results = [function(qkv, step / 13, 2.5 + step) for function in (compiled, attend)]
        assert_same(*((y, torch.autograd.grad(y, qkv, y)) for y in results))
        frames.append(counter.frame_count)
    assert frames[-1] == frames[0] > 0


class Experts(torch.nn.Module):
    def forward(self, x, weights, offsets):
        hidden = dualpath.grouped_gemm(x, weights, offsets)
        return dualpath.gated_activation(hidden, "swiglu", BlockFP8(columnwise=True)), hidden


@pytest.mark.parametrize("strict", [False, True])
def test_a_program_that_takes_and_returns_quantized_tensors_is_saved(strict):
    inputs = normal(8, 64), dualpath.quantize(normal(2, 32, 64), NVFP4()), ints([3, 8])
    file = io.BytesIO()
    torch.export.save(torch.export.export(Experts(), inputs, strict=strict), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_same_bits(loaded(*inputs), Experts()(*inputs))


def test_inductor_writes_to_a_view_at_a_symbolic_offset():
    def append(cache, new):
        dualpath.append_kv(*cache.unbind(), *new.unbind(), torch.tensor([5, 1], device=DEVICE))

    torch.compiler.reset()
    ours, new = (torch.randn(2, *x, 16, device=DEVICE).bfloat16() for x in ((3, 4, 5), (2, 5)))
    expected = ours.clone()
    append(expected, new)
    torch.compile(append, fullgraph=True, dynamic=True)(ours, new)
    assert torch.equal(ours, expected)


@pytest.mark.exhaustive
def test_aot_inductor_takes_an_op_whose_outputs_may_be_absent(tmp_path):
    class Attend(torch.nn.Module):
        def forward(self, x):
            return dualpath.attention(x, x, x) * 2

    x = torch.randn(1, 9, 2, 16, device=DEVICE).bfloat16()
    program, path = torch.export.export(Attend(), (x,)), str(tmp_path / "attend.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=path)
    assert torch.equal(torch._inductor.aoti_load_package(path)(x), Attend()(x))


def test_a_program_exported_for_inference_can_be_trained():
    class Attend(torch.nn.Module):
        def forward(self, x):
            return DIFFERENTIABLE["attention"](x).float().square().sum()

    x = normal(8, 2, 16)
    assert_same(
        by_autograd(torch.export.export(Attend(), (x,)).module(), x), by_autograd(Attend(), x)
    )


def test_compiled_autograd_runs_an_eager_calls_backward():
    x = normal(4, 64).requires_grad_()
    (expected,) = torch.autograd.grad(dualpath.activation(x, "silu").sum(), x)
    loss = dualpath.activation(x, "silu").sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    assert_same(x.grad, expected)
