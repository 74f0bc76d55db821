"""A warm call does what a cold one does, with little Python, at any size."""

import dataclasses
import gc
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dualpath
from dualpath import MXFP8, NVFP4, BlockFP8
from dualpath.formats import encoding_of
from dualpath.runtime import plans, records, registry
from dualpath.specs.buffers import buffers
from dualpath.verify.draw import Draw
from tests.support import DEVICE, HAS_GPU, Batch, assert_same, launches, replace_kernels
from tests.support.quantize import assert_same_bits

CPU = torch.device("cpu")


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def plan_count():
    return sum(len(tree.plans) for tree in plans._plans.values())


def arguments(name, tokens):
    """A usual call of each op. Dense tensors are laid out as a KV cache is, so strides grow too."""
    x, lengths = zeros(tokens, 256), {"cu_seqlens_q": ints(0, 1, tokens), "causal": True}
    packed = {"q": zeros(tokens, 8, 64), "k": zeros(tokens, 2, 64), "v": zeros(tokens, 2, 64)}
    cached = zeros(2, 2, tokens, 64).transpose(1, 2)
    dense = {"q": zeros(2, 1, 8, 64), "k": cached, "v": cached}
    lse = torch.zeros(8, tokens)
    parts = {"outs": [packed["q"]] * 2, "lses": [lse] * 2}
    results = {"dout": dense["q"], "out": dense["q"], "lse": torch.zeros(2, 8, 1)}
    rotation = {"cos": zeros(9, 32), "sin": zeros(9, 32), "positions": ints(*[0] * tokens)}
    caches = {"k_cache": zeros(3, 16, 2, 64), "v_cache": zeros(3, 16, 2, 64)}
    layer = {"x": x, "up": zeros(2, 128, 256), "down": zeros(2, 256, 64)}
    layer |= {"expert_ids": zeros(tokens, 2, dtype=torch.int64), "expert_weights": zeros(tokens, 2)}
    return {
        "moe": layer,
        "moe_route": {x: layer[x] for x in ("expert_ids", "expert_weights")} | {"experts": 2},
        "moe_combine": {"terms": x, "rows": ints(*[0] * tokens)[:, None], "offsets": ints(tokens)},
        "quantize_routed": {
            "x": x,
            "tokens": rotation["positions"],
            "fmt": BlockFP8(columnwise=True),
            "group_sizes": ints(1, tokens - 1),
        },
        "moe_backward": layer | {"dout": x, "preactivation": zeros(2 * tokens, 128)},
        "latent_attention": {
            "q_latent": zeros(2, 16, 512),
            "q_rope": zeros(2, 16, 64),
            "latent": zeros(tokens, 512),
            "k_rope": zeros(tokens, 64),
            "cu_seqlens_k": ints(0, 1, tokens),
            "scale": 1 / tokens,
        },
        "rotary": rotation | {"x": packed["q"]},
        "append_kv": rotation | caches | packed | {"slots": rotation["positions"]},
        "varlen_attention": packed | lengths | {"max_seqlen_q": tokens, "scale": 1 / tokens},
        "attention": dense,
        "varlen_attention_backward": packed
        | lengths
        | dict(dout=packed["q"], out=packed["q"], lse=lse),
        "attention_backward": dense | results,
        "merge_attention": parts,
        "merge_attention_backward": parts | {"dout": packed["q"], "dlse": lse},
        "quantize_sequences": {"x": packed["v"], "operand": "v", "seqlens": ints(tokens)},
        "quantize": {"x": x, "fmt": MXFP8()},
        "amax": {"x": x, "fmt": NVFP4()},
        "fake_quantize": {"x": x, "fmt": BlockFP8()},
        "dequantize": {
            "qt": dualpath.QuantizedTensor(
                MXFP8(), x.shape, x.byte(), zeros(-(-tokens // 128) * 128, 8, dtype=torch.uint8)
            )
        },
        "activation": {"x": x[None], "kind": "gelu"},
        "activation_backward": {"dy": x, "x": x, "kind": "gelu", "dbias": True},
        "gated_activation": {"x": x, "kind": "swiglu"},
        "gated_activation_backward": {"dy": x[:, :128], "x": x, "kind": "swiglu"},
        "grouped_gemm": {"a": x, "b": zeros(2, 64, 256).mT, "offsets": ints(1, tokens)},
        "grouped_gemm_weight_gradient": {"left": x, "right": x, "offsets": ints(1, tokens)},
        "quantized_weight_gradient": dict.fromkeys(("left", "right"), grouped_columns(tokens)),
    }[name]


def grouped_columns(tokens):
    fmt = BlockFP8(rowwise=False, columnwise=True)
    data, scales = buffers(encoding_of(fmt), tokens, 256, True, 2)
    return dualpath.QuantizedTensor(
        fmt,
        torch.Size((tokens, 256)),
        columnwise_data=zeros(*data.shape, dtype=data.dtype),
        columnwise_scales=zeros(*scales.shape[::-1], dtype=scales.dtype).T,
        group_sizes=ints(1, tokens - 1),
    )


def calls_in(function):
    """The numbers of calls to Python functions and to built-ins."""
    events = []
    gc.collect()  # A finalizer would count too.
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return events.count("call") - 1, events.count("c_call") - 1


# The most calls to Python functions and to built-ins, without and with gradients.
BUDGETS = {
    "varlen_attention": ((12, 36), (16, 42)),
    "attention": ((12, 33), (16, 37)),
    "varlen_attention_backward": ((14, 58), None),
    "attention_backward": ((14, 55), None),
    "merge_attention": ((12, 36), (16, 38)),
    "merge_attention_backward": ((13, 45), None),
    "quantize_sequences": ((12, 30), None),
    "latent_attention": ((12, 42), None),
    "rotary": ((12, 36), None),
    "append_kv": ((14, 62), None),
    "quantize": ((17, 30), None),
    "amax": ((14, 26), None),
    "fake_quantize": ((14, 26), (18, 28)),
    "dequantize": ((13, 28), None),
    "activation": ((13, 26), (17, 28)),
    "activation_backward": ((13, 32), None),
    "gated_activation": ((13, 25), (17, 27)),
    "gated_activation_backward": ((14, 30), None),
    "grouped_gemm": ((12, 33), (16, 35)),
    "moe_route": ((12, 34), None),
    "moe_combine": ((12, 30), None),
    "quantize_routed": ((12, 40), None),
    "moe": ((12, 50), (16, 54)),
    "moe_backward": ((22, 112), None),
    "grouped_gemm_weight_gradient": ((12, 34), None),
    "quantized_weight_gradient": ((12, 44), None),
}


@pytest.mark.parametrize("name", registry.OPS)
def test_a_warm_call_keeps_to_its_budget_at_a_new_size(monkeypatch, name):
    launches.pretend_hopper(monkeypatch)
    function = registry.find(name).function
    for trains, budget in enumerate(BUDGETS[name]):
        first, second = arguments(name, 40), arguments(name, 44)
        for tensor in records.tensors([*first.values(), *second.values()]).values():
            tensor.requires_grad_(bool(trains) and tensor.is_floating_point())
        if budget is not None:
            function(**first)
            python, builtin = calls_in(lambda: function(**second))  # noqa: B023
            assert python <= budget[0] and builtin <= budget[1]


@pytest.mark.parametrize("recipe", ["blockfp8", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("path", ["cute", "triton"])
def test_each_pass_of_a_recipe_is_one_plan_with_the_same_launches(monkeypatch, path, recipe):
    launched = launches.record_launches(monkeypatch)
    weight, bias = zeros(256, 128).requires_grad_(), zeros(256).requires_grad_()

    def step(x, dout):
        launched.clear()
        torch.manual_seed(0)
        with dualpath.force(path):
            torch.autograd.grad(
                dualpath.linear(x, weight, bias, recipe=recipe), [x, weight, bias], dout
            )
        return launches.comparable(launched, [x, weight, dout]), torch.get_rng_state().tolist()

    for rows in (256, 320, 333, 256):
        given = zeros(rows, 128).requires_grad_(), zeros(rows, 256)
        planned = step(*given)
        assert {key[1].name for key in plans._plans} == {"_recipe_forward", "_recipe_backward"}
        with pytest.MonkeyPatch.context() as unplanned:
            unplanned.setattr(plans, "run", lambda function, *args: function(*args))
            assert planned == step(*given)
    assert plan_count() == 4  # A row count that needs padding has plans of its own.


@pytest.mark.offline
@pytest.mark.parametrize("name", ["grouped_gemm", "quantized_weight_gradient"])
def test_debug_mode_checks_the_ops_of_a_pass_that_has_a_plan(monkeypatch, name):
    op, (x, weight) = registry.find(name), torch.randn(2, 32, 128).bfloat16().requires_grad_()

    def faulty(kernel):
        def run(arch, call, outputs):
            kernel.run(arch, call, outputs)
            outputs.out.mul_(1.1)

        return dataclasses.replace(kernel, run=run) if kernel.path == "triton" else kernel

    def step():
        with dualpath.force("triton"):
            torch.autograd.grad(dualpath.linear(x, weight, recipe="blockfp8").sum(), [x, weight])

    with dualpath.cross_check():
        step()
    replace_kernels(monkeypatch, op, [faulty(kernel) for kernel in op.kernels])
    for _ in range(2):
        step()
        with dualpath.cross_check(), pytest.raises(dualpath.CrossCheckError):
            step()


def test_other_plans_of_the_same_key_cost_a_call_nothing(monkeypatch):
    launches.pretend_hopper(monkeypatch)
    call = arguments("varlen_attention", 40)
    dualpath.varlen_attention(**call)
    alone = calls_in(lambda: dualpath.varlen_attention(**call))
    for heads in range(10, 10 + 2 * (plans.MOST_PLANS_PER_KEY - 1), 2):
        dualpath.varlen_attention(**call | {"q": zeros(40, heads, 64)})
    assert plan_count() == plans.MOST_PLANS_PER_KEY
    assert calls_in(lambda: dualpath.varlen_attention(**call)) == alone


@pytest.mark.parametrize("path", ["cute", "triton"])
@pytest.mark.parametrize("name", registry.OPS)
def test_a_growing_sequence_makes_few_plans(monkeypatch, name, path):
    launches.record_launches(monkeypatch)
    with dualpath.force(path):
        for tokens in (*range(2, 40), *range(40, 1200, 37)):
            registry.find(name).function(**arguments(name, tokens))
    # A few sizes pick another kernel: the GEMM's three tile heights, and splitting along the keys.
    assert 0 < plan_count() <= 3


def _resized(tensor, axis, change):
    shape = list(tensor.shape)
    shape[axis] = max(shape[axis] + change, 0)
    return tensor.new_zeros(shape)


def _shifted(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape)


TENSOR_CHANGES = [
    *(
        lambda x, a=a, c=c: _resized(x, a % x.ndim, c)
        for a in range(4)
        for c in (1, 16, -(1 << 20))
    ),
    *(lambda x, t=t: x.to(t) for t in (torch.float16, torch.float32, torch.int64)),
    lambda x: _resized(x, -1, 3)[..., : x.shape[-1]],
    lambda x: _resized(x, -1, x.shape[-1])[..., ::2],
    lambda x: x[:1].expand(x.shape),
    lambda x: x[None],
    lambda x: x.clone(),
    lambda x: x.detach().requires_grad_(x.is_floating_point()),
    lambda x: None,
    _shifted,
]
OTHER_VALUES = [
    None,
    True,
    False,
    0,
    1,
    -1,
    3,
    0.0,
    -2.0,
    0.5,
    float("inf"),
    "x",
    (5, None),
    (0, 0),
]


@settings(max_examples=25 if HAS_GPU else 12)
@given(rng=st.randoms(use_true_random=True), path=st.sampled_from(["auto", "triton"]))
@pytest.mark.parametrize("name", registry.OPS)
def test_a_changed_call_does_the_same_on_a_warm_cache_as_with_no_plan(name, rng, path):
    op = registry.find(name)
    first = op.checks.sample(Draw(rng.random(), CPU))

    def changed():
        key = rng.choice([key for key, value in first.items() if value is not None])
        inside = [at for at, x in records.tensors(first[key]).items() if x.ndim and x.numel()]
        if not inside:
            return first | {key: rng.choice(OTHER_VALUES)}
        place, change = rng.choice(inside), rng.choice(TENSOR_CHANGES)
        value = records.replace(
            first[key], torch.Tensor, lambda at, x: change(x) if at == place else x
        )
        return first | {key: value}

    def outcome(call):
        launched.clear()
        try:
            result = op.function(**call)
        except (TypeError, ValueError) as error:
            return repr(error)
        gradients = [x.requires_grad for x in records.tensors(result).values()]
        return launches.comparable(
            [launched, list(records.tensors(result).items())], list(call.values())
        ), gradients

    with pytest.MonkeyPatch.context() as patch, dualpath.force(path):
        launched = launches.record_launches(patch)
        for call in (first, first, *(changed() for _ in range(6))):
            planned = outcome(call)
            with pytest.MonkeyPatch.context() as unplanned:
                unplanned.setattr(plans, "run", lambda function, *args: function(*args))
                assert planned == outcome(call)


@pytest.mark.parametrize("name", registry.OPS)
def test_a_plan_gives_the_bits_of_its_first_call(path, name):
    op = registry.find(name)
    for seed in range(6 if HAS_GPU else 1):
        call = op.checks.sample(Draw(seed, DEVICE))
        call |= {"deterministic": True} if "dout" in call and "q" in call else {}
        try:
            cold = records.replace(op.function(**call), torch.Tensor, lambda _, x: x.clone())
        except dualpath.UnsupportedError:
            assert path == "cute"
            continue
        made = plan_count()
        assert_same_bits(op.function(**call), cold)
        assert plan_count() == made > 0


def test_settings_hold_on_the_next_call(monkeypatch):
    launched, call = launches.record_launches(monkeypatch), arguments("attention", 9)

    def takes_triton():
        dualpath.attention(**call)
        return launched[-1][0] == "attention_forward"

    for _ in range(2):
        assert not takes_triton()
        with dualpath.force("triton"):
            assert takes_triton()
        monkeypatch.setenv("DUALPATH_FORCE", "Triton")
        assert takes_triton()
        monkeypatch.setenv("DUALPATH_FORCE", "trition")
        with pytest.raises(ValueError, match="DUALPATH_FORCE is 'trition'"):
            takes_triton()
        monkeypatch.delenv("DUALPATH_FORCE")


def test_torchs_deterministic_mode_holds_on_the_next_call(monkeypatch):
    launched, call = launches.record_launches(monkeypatch), arguments("attention_backward", 9)
    try:
        for deterministic in (False, True, False, True):
            torch.use_deterministic_algorithms(deterministic)
            registry.find("attention_backward").function(**call)
            assert launched[-1][0].config.deterministic == deterministic
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_buffer_that_becomes_an_input_is_seen():
    batch = Batch.of([9], heads=(2, 2))
    expected = batch.run(out=torch.empty_like(batch.q))
    assert_same(batch.run(out=batch.k), expected)


def test_the_cache_is_bounded(monkeypatch):
    launches.pretend_hopper(monkeypatch)
    monkeypatch.setattr(plans, "MOST_KEYS", 3)
    for limit in range(plans.MOST_PLANS_PER_KEY + 4):
        dualpath.gated_activation(zeros(1, 16), "clamped_swiglu", limit=limit)
    assert plan_count() == plans.MOST_PLANS_PER_KEY
    for kind in ("gelu", "silu", "relu", "srelu"):
        dualpath.activation(zeros(1, 16), kind)
    assert (len(plans._plans), plan_count()) == (3, 3)


def test_a_plan_keeps_no_tensor_alive():
    gc.disable()
    try:
        for _ in range(2):
            x = torch.ones(4, 16, requires_grad=True)
            references = [weakref.ref(each) for each in (x, dualpath.activation(x, "gelu"))]
            del x
            assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_threads_share_a_cache_that_keeps_overflowing(monkeypatch):
    monkeypatch.setattr(plans, "MOST_KEYS", 2)
    x, kinds = torch.randn(4, 32, device=DEVICE), ["gelu", "silu", "relu", "srelu"]
    with dualpath.force("reference"):
        expected = {kind: dualpath.activation(x, kind) for kind in kinds}

    def work(seed):
        with dualpath.force("reference"):
            for kind in random.Random(seed).choices(kinds, k=40):
                assert_same(dualpath.activation(x, kind), expected[kind])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert len(plans._plans) == 2
