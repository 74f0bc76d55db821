"""An expert layer's result and gradients, against FP64."""

import dataclasses
import math

import pytest
import torch

import dualpath
from dualpath import MXFP4, MXFP8, NVFP4, BlockFP8
from dualpath.ops.moe.api import FORWARD
from dualpath.runtime import frontend
from dualpath.specs.activations import GATED_KINDS
from tests.support import DEVICE, assert_same, ints, on_gpu, paths, slow_on_cpu
from tests.support.gemm import E5M2, SQUARES
from tests.support.moe import DIFFERENTIABLE, GPT_OSS, ROUTINGS, Layer
from tests.support.quantize import assert_within_a_step

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DECODE, PREFILL = 5, 70  # With two choices of four experts, these take different kernels.
path, kernel_path = paths.path, paths.kernel_path


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


# The Triton path has nearly the same code for both, and only the CuTe path needs a GPU.
both_sizes = pytest.mark.parametrize("tokens", [slow_on_cpu(DECODE), PREFILL])


@pytest.fixture
def any_layout(path):
    if path == "cute":
        pytest.skip("the CuTe kernels leave such layouts to Triton")


@pytest.mark.parametrize(
    ("tokens", "ids"),
    [
        (
            pytest.param
            if ids == "mixed" or (tokens > DECODE and ids in ("one", "none"))
            else exhaustive
        )(tokens, ids)
        for tokens in (DECODE, 140)
        for ids in ROUTINGS
    ],
)
def test_routing(path, tokens, ids):
    Layer.of(tokens, ids=ids, biases=BF16).check_gradients()


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"),
    [
        (1, 1, 1),
        exhaustive(1, 8, 16),
        exhaustive(33, 3, 2),
        (6, 10, 3),
        on_gpu(128, 8, 128),
        on_gpu(3000, 6, 300),
    ],
)
def test_counts(path, tokens, top_k, experts):
    Layer.of(tokens, top_k, experts, 32, 32).check_gradients()


def test_ids_far_out_of_range_add_nothing(path):
    """Some would be real ids if they were cut to 32 bits."""
    ids = ints([[0, 2**32], [2**32 + 1, 3], [-(2**63), 2**63 - 1], [2**31, -4]], torch.int64)
    layer = Layer.of(4, ids=ids, biases=BF16)
    layer.given["x"][2:] = math.nan
    out, gradients = layer.gradients(dout := layer.upstream())
    layer.verify(out)
    layer.verify_gradients(gradients, dout)


@pytest.mark.parametrize(
    ("hidden", "inner", "weights"),
    [
        (176, 88, "rows"),
        exhaustive(88, 176, "columns"),
        exhaustive(136, 264, ("columns", "rows")),
        on_gpu(2880, 2880, "rows"),
        on_gpu(2880, 2880, "columns"),
    ],
)
@both_sizes
def test_widths(path, tokens, hidden, inner, weights):
    Layer.of(tokens, 2, 3, hidden, inner, weights).check_gradients()


@pytest.mark.parametrize(
    ("hidden", "inner", "weights", "interleave"),
    [
        (37, 21, "rows", 3),
        exhaustive(33, 1, "rows", None),
        (40, 12, "columns", None),
        (40, 16, "columns", 2),
    ],
)
def test_unaligned_widths(any_layout, hidden, inner, weights, interleave):
    layer = Layer.of(PREFILL, 2, 3, hidden, inner, weights, biases=FP32, interleave=interleave)
    layer.check_gradients()


@pytest.mark.parametrize(
    ("activation", "interleave"),
    [
        (exhaustive if (index + run) % 2 else pytest.param)(kind, run or None)
        for index, kind in enumerate(GATED_KINDS)
        for run in (0, 1)
    ],
)
def test_activations(path, activation, interleave):
    params = {
        "clamped_swiglu": {"limit": 2.5, "alpha": 1.3, "offset": 0.5},
        "situ_glu": {"beta1": 1.5, "beta2": 3.0},
    }.get(activation, {})
    Layer.of(
        PREFILL, 2, 2, activation=activation, interleave=interleave, **params
    ).check_gradients()


@pytest.mark.parametrize(
    ("weights", "interleave"), [("columns", 1), ("rows", 32), exhaustive("columns", 32)]
)
def test_interleaved_gates_in_either_order(path, weights, interleave):
    options = GPT_OSS | {"interleave": interleave}
    Layer.of(PREFILL, 2, 3, 40, 96, weights, **options).check_gradients()


@pytest.mark.parametrize(
    ("dtype", "biases", "id_dtype", "weight_dtype"),
    [
        (FP16, FP32, torch.int32, FP16),
        exhaustive(FP16, BF16, torch.int64, BF16),
        (BF16, FP16, torch.int32, BF16),
    ],
)
@both_sizes
def test_dtypes(path, tokens, dtype, biases, id_dtype, weight_dtype):
    layer = Layer.of(
        tokens, dtype=dtype, biases=biases, id_dtype=id_dtype, weight_dtype=weight_dtype
    )
    layer.check_gradients()


@pytest.mark.exhaustive
@pytest.mark.parametrize("dropped", ["up_bias", "down_bias"])
def test_one_bias_alone(path, dropped):
    layer = Layer.of(PREFILL, biases=BF16)
    del layer.given[dropped]
    layer.check_gradients()


@pytest.mark.parametrize(
    ("weights", "options"),
    [
        (MXFP4(), GPT_OSS),
        (NVFP4(swizzle=True), {"interleave": 32}),
        exhaustive(MXFP8(), {"dtype": FP16}),
        (SQUARES, {}),
        exhaustive(BlockFP8(dtype=E5M2), {}),
        exhaustive(MXFP4(swizzle=True), {"dtype": FP16}),
        exhaustive(MXFP8(E5M2, swizzle=True), GPT_OSS),
        exhaustive((NVFP4(), "rows"), {}),
    ],
    ids=str,
)
@both_sizes
def test_quantized_weights(path, tokens, weights, options):
    """The other arguments' gradients go through the decoded weights."""
    Layer.of(tokens, 2, 3, 160, 96, weights, **options).check_gradients()


@both_sizes
def test_nvfp4_with_an_amax_for_each_experts_gate_and_linear_rows(path, tokens):
    layer, ratios = Layer.of(tokens, weights=NVFP4()), torch.rand(4, 2, device=DEVICE) + 0.5
    up = layer.given["up"]
    layer.given["up"] = dataclasses.replace(up, rowwise_amax=up.rowwise_amax * ratios)
    layer.decoded["up"] *= ratios.repeat_interleave(64, 1)[..., None]
    layer.check_gradients()


@pytest.mark.parametrize("fmt", [exhaustive(NVFP4()), SQUARES], ids=str)
def test_weights_quantized_as_equal_groups(path, fmt):
    layer = Layer.of(PREFILL)
    with dualpath.force("reference"):
        for name in ("up", "down"):
            weights = layer.given[name]
            sizes = ints([weights.shape[1]] * len(weights))
            layer.given[name] = dualpath.quantize(weights.flatten(0, 1), fmt, group_sizes=sizes)
            exact = dualpath.dequantize(layer.given[name], FP32 if fmt == NVFP4() else BF16)
            layer.decoded[name] = exact.double().view(weights.shape)
    layer.check_gradients()


def _spaced(x):
    return x.repeat_interleave(2, -1)[..., ::2]


def _padded(x):
    return torch.cat([x, x[..., :8]], -1)[..., : x.shape[-1]]


def _shifted(x):
    return torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape)


@pytest.mark.parametrize("view", [_spaced, _shifted, exhaustive(lambda x: x.mT.contiguous().mT)])
def test_any_strides(any_layout, view):
    layer = Layer.of(PREFILL, biases=BF16)
    layer.given = {name: view(x) for name, x in layer.given.items()}
    layer.check_gradients()
    out = view(torch.full_like(layer.given["x"], math.nan))
    assert layer.run(out=out) is out
    layer.verify(out)


@both_sizes
def test_padded_rows(path, tokens):
    layer = Layer.of(tokens, biases=BF16)
    layer.given = {name: _padded(x) for name, x in layer.given.items()}
    layer.check_gradients()
    whole = torch.ones(tokens + 1, 104, dtype=BF16, device=DEVICE)
    layer.verify(layer.run(out=whole[:-1, :96]))
    assert (whole[-1] == 1).all() and (whole[:, 96:] == 1).all()


def test_expanded_arguments(any_layout):
    layer = Layer.of(PREFILL, ids="uniform", biases=BF16)
    for name in ("down", "up_bias", "expert_ids", "expert_weights"):
        layer.given[name] = layer.given[name][:1].expand_as(layer.given[name])
    layer.check_gradients()


@both_sizes
def test_out_may_be_x(path, tokens):
    layer = Layer.of(tokens)
    expected = layer.run()
    assert_same(layer.run(out=layer.given["x"]), expected)


@pytest.mark.parametrize(("tokens", "top_k", "experts"), [(0, 2, 4), (5, 0, 4), (5, 2, 0)])
def test_empty_inputs(path, tokens, top_k, experts):
    layer = Layer.of(tokens, top_k, experts, ids="none", biases=BF16)
    out, gradients = layer.gradients(layer.upstream())
    assert_same(out, torch.zeros_like(layer.given["x"]))
    assert_same(gradients, {name: torch.zeros_like(layer.given[name]) for name in DIFFERENTIABLE})


@pytest.mark.parametrize("name", [x if x == "down" else exhaustive(x) for x in DIFFERENTIABLE])
def test_one_gradient_alone(path, name):
    layer = Layer.of(PREFILL, 2, 2, 32, 32, biases=BF16)
    assert layer.check_gradients([name]).keys() == {name}


@pytest.mark.parametrize("weights", ["rows", "columns"])
def test_weight_gradients_have_their_weights_order(weights):
    layer = Layer.of(weights=weights)
    _, gradients = layer.gradients(layer.upstream())
    assert all(gradients[x].stride() == layer.given[x].stride() for x in ("up", "down"))


def test_a_nan_stays_with_its_token_and_its_expert(path):
    layer = Layer.of(PREFILL, 1, 3, ids=torch.arange(PREFILL, device=DEVICE)[:, None] % 3)
    dout = layer.upstream()
    clean_out, clean = layer.gradients(dout)
    layer.given["x"][1], dout[1] = math.nan, math.nan
    out, gradients = layer.gradients(dout)
    others = [0, *range(2, PREFILL)]
    assert out[1].isnan().all()
    assert_same(out[others], clean_out[others])
    for name, kept in {"x": others, "expert_weights": others, "up": [0, 2], "down": [0, 2]}.items():
        assert_same(gradients[name][kept], clean[name][kept])


def test_every_run_gives_the_same_bits(kernel_path):
    sizes = (4000, 4, 16, 512, 256) if DEVICE.type == "cuda" else (PREFILL, 4, 3, 32, 32)
    layer = Layer.of(*sizes, biases=BF16)
    dout = layer.upstream()
    assert_same(layer.gradients(dout), layer.gradients(dout))


@pytest.mark.parametrize(
    ("activation", "interleave"), [("swiglu", None), ("geglu", 32), ("clamped_swiglu", 1)]
)
@both_sizes
def test_the_activation_is_gated_activations_of_the_kept_preactivation(
    path, tokens, activation, interleave
):
    """With one choice of weight 1 and an identity for `down`, the result is the activation."""
    layer = Layer.of(tokens, 1, 2, 64, 64, activation=activation, interleave=interleave)
    ids, x = layer.given["expert_ids"][:, 0], layer.given["x"]
    layer.given["down"] = torch.eye(64, dtype=BF16, device=DEVICE).repeat(2, 1, 1)
    layer.given["expert_weights"].fill_(1)
    args = FORWARD.bind(**layer.given, **layer.options)._replace(keeps_preactivation=True)
    out, preactivation = frontend.call(FORWARD, args)

    order = torch.cat([(ids == expert).nonzero()[:, 0] for expert in range(2)])
    kept, left_over = preactivation[: len(order)], preactivation[len(order) :]
    exact = (layer.given["up"][ids[order]].double() @ x[order, :, None].double())[..., 0]
    assert_within_a_step(kept, exact, absolute=1e-5)
    assert not left_over.any()
    assert_same(out[order], dualpath.gated_activation(kept, activation, interleave=interleave))
