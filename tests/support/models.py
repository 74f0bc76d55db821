"""Tiny transformers models, on dualpath and on eager attention. Importing this may skip."""

import contextlib
import copy

import pytest
import torch

from dualpath import dispatch
from dualpath.integrations import transformers as integration
from tests.support import DEVICE

transformers = pytest.importorskip("transformers", reason="transformers is not installed")
try:
    integration.register()
except ImportError as error:
    pytest.skip(str(error), allow_module_level=True)

VOCABULARY = 96
# Large weights, so that attention is far from uniform and a wrong mask shows.
SIZES = dict(
    vocab_size=VOCABULARY, hidden_size=64, intermediate_size=96, num_hidden_layers=2,
    num_attention_heads=4, num_key_value_heads=2, head_dim=16, initializer_range=0.15,
    pad_token_id=0, bos_token_id=None, eos_token_id=None,
)  # fmt: skip
# Every token takes every expert: a routing decision that rounding flips would drown the rest.
EXPERTS = dict(num_local_experts=2, num_experts_per_tok=2)
OPTIONS = {
    "gemma2": dict(sliding_window=5, attn_logit_softcapping=1.5, query_pre_attn_scalar=9),
    "gpt_oss": dict(sliding_window=5, experts_implementation="eager", **EXPERTS),
    "llama4_text": dict(
        attention_chunk_size=5, no_rope_layers=[1, 0], intermediate_size_mlp=96, moe_layers=[]
    ),
    "mixtral": dict(experts_implementation="batched_mm", **EXPERTS),
}
DECODERS = ["llama", "gemma2", "gpt_oss"]
PADDING = {
    "right": ["1111111111111", "1111111100000", "1000000000000"],
    "left": ["1111111111111", "0000011111111", "0000000000001"],
    "both": ["0011111111100", "0000000000000", "0111111111111"],
    "holes": ["1110011110111", "0101010101011", "1111111111111"],
}


def build(kind, auto=transformers.AutoModelForCausalLM, **options):
    """The model on dualpath, on eager attention, and on eager attention in FP32."""

    def on(implementation):
        config = transformers.AutoConfig.for_model(kind, **SIZES | OPTIONS.get(kind, {}) | options)
        return auto.from_config(config, attn_implementation=implementation).to(DEVICE).eval()

    return in_three_ways(on)


def in_three_ways(on):
    ours, plain = on("dualpath"), on("eager")
    for name, parameter in ours.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(parameter, 1.0)
    plain.load_state_dict(ours.half().state_dict())
    return ours, plain.half(), copy.deepcopy(plain).float()


def assert_as_accurate(models, run):
    """Our error against FP32 must be within twice that of eager attention in our precision."""
    for ours, plain, exact in zip(*map(run, models), strict=True):
        assert (ours.float() - exact).norm() <= 2 * (plain.float() - exact).norm()


def tokens(*shape):
    return torch.randint(1, VOCABULARY, shape, device=DEVICE)


def padding(name):
    return torch.tensor([[int(bit) for bit in row] for row in PADDING[name]], device=DEVICE)


def positions(*rows):
    return torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows]).to(DEVICE)


def with_gradients(model, logits):
    weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)).to(logits)
    named = dict(model.named_parameters())
    gradients = dict(zip(named, torch.autograd.grad(logits, named.values(), weights), strict=True))
    for name, gradient in gradients.items():  # too few to show in the norm of them all
        assert "sinks" not in name or gradient.any()
    return logits, torch.cat([gradient.flatten() for gradient in gradients.values()])


def generated_logits(model, ids, mask, **options):
    """Every model is steered to the same tokens, so that a near tie can't send them apart."""
    result = model.generate(
        ids, attention_mask=mask, max_new_tokens=7, do_sample=False, output_logits=True,
        return_dict_in_generate=True, prefix_allowed_tokens_fn=lambda row, s: [row + 3 * len(s)],
        **options,
    )  # fmt: skip
    return [torch.stack(result.logits)]


@contextlib.contextmanager
def attention_calls():
    """Collects the arguments of the attention calls that reach dualpath."""
    calls = []
    with dispatch.watching(lambda op, args: op.name.endswith("attention") and calls.append(args)):
        yield calls
