"""The expert layer on a published model's weights and activations.

Real routing is skewed, and in one of these layers the first token's result dwarfs all others.
"""

import contextlib

import pytest
import torch

import dualpath
from dualpath import dispatch
from tests.emulator import emulated
from tests.emulator.cases import WITHOUT_GPU, against_reference
from tests.support import ROOT, hub
from tests.support.models import transformers

pytestmark = [pytest.mark.exhaustive, *WITHOUT_GPU]

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
MASSIVE, ORDINARY = 5, 12  # These are layers.
TRAINED = ("x", "up", "down", "expert_weights")


@pytest.fixture(scope="module")
def load():
    return hub.fetch(MODEL)


def text(load, tokens):
    words = " ".join((ROOT / "LICENSE").read_text().split())
    options = dict(truncation=True, max_length=tokens, return_tensors="pt")
    return load(transformers.AutoTokenizer)(words, **options).input_ids


def model_on(load, implementation, dtype):
    options = dict(dtype=dtype, experts_implementation=implementation)
    return load(transformers.AutoModelForCausalLM, **options).requires_grad_(False)


@pytest.fixture(scope="module")
def layers(load):
    """The arguments of two layers in BF16, each with the loss's gradient for its result."""
    model, ids, seen = model_on(load, "eager", torch.float32), text(load, 128), {}
    model.enable_input_require_grads()
    modules = {model.model.layers[i].block_sparse_moe.experts: i for i in (MASSIVE, ORDINARY)}
    for module in modules:
        module.register_forward_hook(lambda module, *call: seen.update({module: call}))
    loss, found = model(ids, labels=ids).loss, {}
    douts = torch.autograd.grad(loss, [out for _, out in seen.values()])
    for (module, ((x, chosen, weights), out)), dout in zip(seen.items(), douts, strict=True):
        values = zip(TRAINED, (x, module.gate_up_proj, module.down_proj, weights), strict=True)
        given = {name: value.detach().bfloat16() for name, value in values}
        found[modules[module]] = given | {"expert_ids": chosen}, dout.bfloat16()
        assert (out[0].norm() > 100 * out[1:].norm(dim=1).max()) == (modules[module] == MASSIVE)
    return found


def both_passes(given, dout, recipe=None):
    leaves = {name: given[name].detach().requires_grad_() for name in TRAINED}
    out = dualpath.moe(**given | leaves, recipe=recipe)
    gradients = torch.autograd.grad(out, list(leaves.values()), dout)
    return dict(zip(TRAINED, gradients, strict=True), out=out.detach())


def errors(found, exact):
    return {x: (found[x].float() - exact[x]).norm() / exact[x].float().norm() for x in exact}


def test_the_model_is_as_accurate_as_on_eager_experts(load):
    ids, ops = text(load, 48), []
    exact = model_on(load, "eager", torch.float32)(ids).logits
    plain = model_on(load, "eager", torch.bfloat16)(ids).logits
    model = model_on(load, "dualpath", torch.bfloat16)
    with dispatch.watching(lambda op, _: ops.append(op.name)):
        ours = model(ids).logits
    assert ops == ["moe"] * model.config.num_hidden_layers
    assert (ours - exact).norm() <= 2 * (plain - exact).norm()


@pytest.mark.parametrize("recipe", [None, "blockfp8"])
@pytest.mark.parametrize("where", ["triton", "sm_90"])
def test_debug_mode_is_quiet_on_massive_activations(layers, where, recipe):
    """To be quick, it keeps two of the first token's experts. The others are on another rank."""
    given, dout = layers[MASSIVE]
    ids = given["expert_ids"]
    own, numbers = ids[0, given["expert_weights"][0].topk(2).indices], torch.full((32,), -1)
    numbers[own] = torch.arange(2)
    given = given | {"up": given["up"][own], "down": given["down"][own], "expert_ids": numbers[ids]}
    with contextlib.ExitStack() as stack:
        stack.enter_context(dualpath.force(where) if where == "triton" else emulated(where))
        stack.enter_context(dualpath.cross_check() if where == "triton" else against_reference())
        found = both_passes(given, dout, recipe)
    assert found["out"].abs().max() > 1000
    assert max(errors(found, both_passes(given, dout, recipe)).values()) < 2**-7


@pytest.mark.parametrize("layer", [MASSIVE, ORDINARY])
@pytest.mark.parametrize("recipe", ["blockfp8", "mxfp8"])
def test_fp8_gradients_survive_massive_activations(layers, recipe, layer):
    assert (
        max(errors(both_passes(*layers[layer], recipe), both_passes(*layers[layer])).values())
        < 0.15
    )


def test_nvfp4_weight_gradients_are_sound_without_the_massive_token(layers):
    """With it, their error depends on the text. The docs state that limit of the recipe."""
    given, dout = layers[MASSIVE]
    given = given | {"expert_ids": given["expert_ids"].index_fill(0, torch.tensor(0), -1)}
    for layer in ((given, dout), layers[ORDINARY]):
        found = errors(both_passes(*layer, "nvfp4"), both_passes(*layer))
        assert max(found["up"], found["down"]) < 0.35
