"""`experts_implementation="dualpath"`, against the same weights on eager experts."""

import contextlib
import copy
import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch

import dualpath
from dualpath import dispatch
from dualpath.integrations.transformers import swap_gated_activations
from tests.support import DEVICE
from tests.support.models import (
    SIZES,
    assert_as_accurate,
    generated_logits,
    in_three_ways,
    padding,
    tokens,
    transformers,
    with_gradients,
)

# isort: split
from transformers.integrations import finegrained_fp8, moe
from transformers.models.auto.configuration_auto import model_type_to_module_name

from tests.integrations.sweep import check

pytestmark = pytest.mark.filterwarnings("error:.*Experts falls back")

EXPERTS, HIDDEN, INNER, TOKENS, TOP_K = 5, 32, 24, 19, 3
_DECORATED = re.compile(r"^@use_experts_implementation.*\n(?:[ )].*\n)*class (\w+)", re.MULTILINE)
CLASSES = {
    name: path
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for name in _DECORATED.findall(path.read_text())
}
# One class of each kind, and the op that must serve it.
KINDS = {
    "MixtralExperts": "moe",
    "Gemma4TextExperts": "moe",  # GeLU.
    "Lfm2MoeExperts": "moe",  # Its activation is a function.
    "GptOssExperts": "moe",  # Transposed and interleaved, with biases.
    "OpenAIPrivacyFilterExperts": "moe",  # The same gate, in halves.
    "DeepseekV4Experts": "moe",  # SwiGLU with clamps.
    "NemotronHExperts": "grouped_gemm",  # No gate.
    "ErgoExperts": "grouped_gemm",  # No gate, and a norm for each expert.
    "MuseSparkExperts": "grouped_gemm",  # A gate and a norm.
    "Inkling2Experts": "grouped_gemm",  # Its gate is a module.
}


class Tiny:
    """A default configuration with other sizes."""

    def __init__(self, config, **fields):
        vars(self).update(fields, default=config, _experts_implementation="dualpath")

    def __getattr__(self, name):
        if re.fullmatch(r"(moe_)?(num|n)_(local_|routed_)?experts", name):
            return EXPERTS
        if re.search("intermediate_size|ffn_hidden_size", name):
            return INNER
        return HIDDEN if name.endswith("hidden_size") else getattr(self.default, name)


def experts(name, **fields):
    """The module in FP16. Its weights have few bits, so rounding moves nothing past a clamp."""
    if name not in CLASSES:
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    package, stem = f"transformers.models.{CLASSES[name].parent.name}", CLASSES[name].stem
    kind = getattr(importlib.import_module(f"{package}.{stem}"), name)
    configs = importlib.import_module(f"{package}.{stem.replace('modeling', 'configuration')}")
    layer = {"layer_idx": 0} if "layer_idx" in inspect.signature(kind.__init__).parameters else {}
    for config in configs.__all__:
        with contextlib.suppress(AttributeError):  # It is the configuration of another tower.
            return randomised(kind(Tiny(getattr(configs, config)(), **fields), **layer))
    raise AssertionError(f"no configuration builds {name}")


def randomised(module):
    for parameter in module.parameters():
        parameter.data = torch.randint(-2, 3, parameter.shape) / 2
    module.down_proj.data /= 64
    return module.to(DEVICE, torch.float16)


def routed(hidden=HIDDEN, dtype=torch.float16):
    """The last expert gets no token."""
    x = torch.randint(-2, 3, (TOKENS, hidden)).to(DEVICE, dtype).requires_grad_()
    weights, ids = torch.rand(TOKENS, EXPERTS - 1, device=DEVICE).topk(TOP_K)
    return x, ids, weights.requires_grad_()


def eager(module, x, ids, weights):
    """In FP32, with gradients for the module's own parameters."""
    wide = {name: parameter.float() for name, parameter in module.named_parameters()}
    module.config._experts_implementation = "eager"
    out = torch.func.functional_call(module, wide, (x.float(), ids, weights))
    module.config._experts_implementation = "dualpath"
    return out


def assert_matches(ours, exact, inputs, tolerance=2e-3):
    """A few roundings to FP16, of 2^-11 each, lie between the two."""
    upstream = torch.randn_like(ours) / 8
    results = [(x, *torch.autograd.grad(x, inputs, upstream.to(x.dtype))) for x in (ours, exact)]
    for mine, theirs in zip(*results, strict=True):
        assert (mine.float() - theirs.float()).norm() < tolerance * theirs.float().norm()


def op_that_matches_eager(module):
    (x, ids, weights), ops = routed(), []
    with dispatch.watching(lambda op, _: ops.append(op.name)):
        out = module(x, ids, weights)
    assert out.dtype == x.dtype
    assert_matches(out, eager(module, x, ids, weights), [x, weights, *module.parameters()])
    return ops[0]


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.exhaustive] * (x not in KINDS)) for x in KINDS | CLASSES],
)
def test_every_experts_class(name, record_property):
    op = op_that_matches_eager(experts(name))
    record_property("op", op)
    assert op == KINDS.get(name, op)


@pytest.mark.parametrize(
    ("activation", "op"),
    [
        *((x, "moe") for x in ("swish", "gelu_new", "quick_gelu", "relu", "relu2", "sigmoid")),
        *((x, "grouped_gemm") for x in ("gelu", "mish", "prelu")),
    ],
)
def test_activations(activation, op):
    assert op_that_matches_eager(experts("MixtralExperts", hidden_act=activation)) == op


def _clamps_late(self, x):
    gate, up = x.chunk(2, -1)
    return self.act_fn(gate).clamp(max=self.limit) * up.clamp(-self.limit, self.limit)


def _hides_an_option(self, x):
    gate, up = x.chunk(2, -1)
    return self.act_fn(gate) * up * getattr(self, "gain", 1.0)


def _swaps_its_halves(self, x):
    up, gate = x.chunk(2, -1)
    return self.act_fn(gate) * up


def _clamps_at_a_constant(self, x):
    gate, up = x.chunk(2, -1)
    return self.act_fn(gate) * up.clamp(max=1e4)


@pytest.mark.parametrize(
    "gate", [_clamps_late, _hides_an_option, _swaps_its_halves, _clamps_at_a_constant]
)
def test_a_gate_that_is_nearly_ours_is_not_taken_for_it(gate):
    module = experts("DeepseekV4Experts")  # Its eager loop calls `_apply_gate` too.
    module.gain, module.limit, module._apply_gate = 0.5, 3.0, gate.__get__(module)
    assert op_that_matches_eager(module) == "grouped_gemm"


def test_a_changed_limit_is_followed():
    module = experts("GptOssExperts")
    for module.limit in (7.0, 2):
        assert op_that_matches_eager(module) == "moe"


def test_a_swapped_activation_stays_fused():
    module = experts("GptOssExperts")
    assert swap_gated_activations(module) == 1
    assert op_that_matches_eager(module) == "moe"


@pytest.mark.parametrize("name", ["GptOssExperts", "NemotronHExperts", "ErgoExperts"])
def test_an_expert_on_another_rank_adds_nothing(path, name):
    module, (x, ids, weights) = experts(name), routed()
    elsewhere = ids == 1
    elsewhere[0] = True
    out = module(x, ids.masked_fill(elsewhere, EXPERTS), weights)
    exact = eager(module, x, ids, weights.masked_fill(elsewhere, 0))
    assert_matches(out, exact, [x, weights, *module.parameters()])
    assert module(x[:0], ids[:0], weights[:0]).shape == (0, HIDDEN)


@pytest.mark.parametrize("name", ["GptOssExperts", "NemotronHExperts"])
def test_fp32_takes_autocast_or_falls_back(name):
    module, (x, ids, weights) = experts(name).float(), routed(dtype=torch.float32)
    inputs = [x, weights, *module.parameters()]
    with torch.autocast(DEVICE.type, torch.float16):
        out = module(x, ids, weights)
    assert out.dtype == torch.float32
    assert_matches(out, eager(module, x, ids, weights), inputs)
    with pytest.warns(dualpath.FallbackWarning, match="weights are torch.float32"):
        out = module(x, ids, weights)
    assert_matches(out, eager(module, x, ids, weights), inputs, 1e-5)


@pytest.mark.parametrize(
    "names",
    [
        ["GptOssExperts", "MixtralExperts"],
        pytest.param(["NemotronHExperts", "Gemma4TextExperts"], marks=pytest.mark.exhaustive),
    ],
    ids=" ".join,
)
def test_unlike_layers_compile_into_one_graph(names):
    modules, (x, ids, weights) = torch.nn.ModuleList(map(experts, names)), routed()

    def both(*inputs):
        return torch.stack([module(*inputs) for module in modules])

    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    exact = torch.stack([eager(module, x, ids, weights) for module in modules])
    assert_matches(compiled(x, ids, weights), exact, [x, weights, *modules.parameters()])


def test_a_first_call_may_be_an_export():
    module, inputs = experts("GptOssExperts"), tuple(x.detach() for x in routed())
    module.limit = 1.25  # No other test has made dualpath look at this gate.
    program = torch.export.export(module, inputs, strict=False)
    assert "dualpath.moe" in program.graph_module.code
    assert torch.equal(program.module()(*inputs), module(*inputs))


def fp8_experts(block, inner=128):
    """The module that transformers loads FP8 checkpoints into, and the same weights in FP32."""
    fields = dict(hidden_size=256, intermediate_size=inner, moe_intermediate_size=inner)
    plain = experts("MixtralExperts", **fields)
    kind = moe.use_experts_implementation(
        type("FP8Experts", (finegrained_fp8.FP8Experts,), {}),
        experts_interface=finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS,
    )
    module = kind(plain.config, block).to(DEVICE).requires_grad_(False)
    for name in ("gate_up_proj", "down_proj"):
        weight, scales = getattr(module, name), getattr(module, f"{name}_scale_inv")
        weight.copy_(torch.randn(weight.shape))
        scales.copy_(torch.rand(scales.shape) / 16)
        decode = finegrained_fp8.Fp8Dequantize(None)._dequantize_one
        getattr(plain, name).data = decode(weight, scales)
    return module, plain


def test_block_fp8_experts(path):
    (module, plain), (x, ids, weights) = fp8_experts((128, 128)), routed(256)
    assert_matches(module(x, ids, weights), eager(plain, x, ids, weights), [x, weights])


@pytest.mark.exhaustive
def test_block_fp8_experts_compile():
    module, inputs = fp8_experts((128, 128))[0], routed(256)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs), module(*inputs))


@pytest.mark.parametrize(
    ("block", "inner", "reason"),
    [(None, 128, "whole matrices"), ((128, 128), 192, "both the gate and the up")],
)
def test_other_fp8_experts_fall_back(monkeypatch, block, inner, reason):
    monkeypatch.setenv("DUALPATH_ON_FALLBACK", "error")
    with pytest.raises(dualpath.UnsupportedError, match=reason):
        fp8_experts(block, inner)[0](*routed(256))


def models(kind):
    def on(implementation):
        sizes = SIZES | dict(num_local_experts=2, num_experts_per_tok=2, moe_intermediate_size=48)
        config = transformers.AutoConfig.for_model(kind, **sizes)
        options = dict(experts_implementation=implementation, attn_implementation="eager")
        return transformers.AutoModelForCausalLM.from_config(config, **options).to(DEVICE).eval()

    return in_three_ways(on)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_a_model_trains_and_generates(kind):
    three, ids, mask = models(kind), tokens(3, 13), padding("left")
    assert_as_accurate(three, lambda model: with_gradients(model, model(ids).logits))
    assert_as_accurate(three, functools.partial(generated_logits, ids=ids, mask=mask))
    assert three[0].config._experts_implementation == "dualpath"


_PACKAGES = {path.parent.name for path in CLASSES.values()}


@pytest.mark.exhaustive
@pytest.mark.offline
@pytest.mark.parametrize(
    "kind", [x for x in check.classes() if model_type_to_module_name(x) in _PACKAGES]
)
def test_every_model(kind):
    """Only the experts are rounded, to FP16."""
    plain, _, batch = check._working_model(kind)
    if plain is None:
        pytest.skip(f"no tiny model works ({batch['verdict']}): {batch['cause']}")
    ours, ops = copy.deepcopy(plain), set()
    for model, implementation in ((plain, "eager"), (ours, "dualpath")):
        for module in (x for x in model.modules() if type(x).__name__ in CLASSES):
            module.config._experts_implementation = implementation
            if model is ours:
                module.forward = torch.autocast("cpu", torch.float16)(module.forward)
    with dispatch.watching(lambda op, _: ops.add(op.name)):
        found = check._gradients(ours, batch)
    if not ops:
        pytest.skip("the tiny model has no layer with experts")
    assert check._error(found, check._gradients(plain, batch)) < check.TOLERANCE


@pytest.mark.parametrize("name", ["GptOssExperts", "NemotronHExperts"])
def test_convert_gives_the_experts_a_recipe(name):
    module, (x, ids, weights), ops = dualpath.nn.convert(experts(name), "mxfp8"), routed(), []
    x.data /= 4  # Many sums would be exactly at a clamp's limit, which FP8 may move them past.
    with dispatch.watching(lambda op, _: ops.append(op.name)):
        inputs = [x, weights, *module.parameters()]
        assert_matches(module(x, ids, weights), eager(module, x, ids, weights), inputs, 0.15)
    assert ops.count("quantized_weight_gradient") == 2
    module.config._experts_implementation = "eager"
    with pytest.warns(UserWarning, match='experts_implementation="dualpath"'):
        dualpath.nn.convert(module, "mxfp8")
