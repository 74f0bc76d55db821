"""transformers models on dualpath, against the same weights on eager attention."""

import copy
import inspect
import pickle

import pytest
import torch

import dualpath
from dualpath import dispatch
from dualpath.integrations import transformers as integration
from tests.support import DEVICE, HAS_GPU, assert_same, capture, hub, on_gpu, prefix, python

transformers = pytest.importorskip("transformers", reason="transformers is not installed")
try:
    integration.register()
except ImportError as error:
    pytest.skip(str(error), allow_module_level=True)

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, name) for kind in DECODERS for name in ("right", "left", "both")]
    + [("llama", "holes")],
)
def test_padded_batches(kind, name):
    ids, mask = tokens(3, 13), padding(name)
    assert_as_accurate(
        build(kind), lambda m: with_gradients(m, m(ids, attention_mask=mask).logits[mask.bool()])
    )


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize("given", ["position_ids", "position_ids without a cache", "prefixes"])
def test_padding_free_batches_match_their_sequences_run_alone(kind, given):
    rows = [[9, 1, 4], [2, 12]]
    ids, lengths = tokens(2, 14), [n for row in rows for n in row]
    inputs = dict(position_ids=positions(*rows), use_cache=given == "position_ids")
    if given == "prefixes":
        cu, longest = prefix(lengths), torch.tensor(12, device=DEVICE)
        inputs |= dict(cu_seq_lens_q=cu, cu_seq_lens_k=cu, max_length_q=longest)
    models = build(kind)

    def run(model):
        if model is models[0]:
            return with_gradients(model, model(ids, **inputs).logits.flatten(0, 1))
        alone = [model(part[None]).logits[0] for part in ids.flatten().split(lengths)]
        return with_gradients(model, torch.cat(alone))

    assert_as_accurate(models, run)


def generated_logits(model, ids, mask, **options):
    """Every model is steered to the same tokens, so that a near tie can't send them apart."""
    result = model.generate(
        ids, attention_mask=mask, max_new_tokens=7, do_sample=False, output_logits=True,
        return_dict_in_generate=True, prefix_allowed_tokens_fn=lambda row, s: [row + 3 * len(s)],
        **options,
    )  # fmt: skip
    return [torch.stack(result.logits)]


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("prompt", ["padded", "shorter than the window"])
def test_generate(kind, cache, prompt):
    mask = padding("left") if prompt == "padded" else padding("left")[:1, :3]
    ids, options = tokens(*mask.shape), dict(cache_implementation=cache, disable_compile=True)
    assert_as_accurate(build(kind), lambda model: generated_logits(model, ids, mask, **options))


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("static", [False, True])
def test_a_cache_takes_several_tokens_at_a_time(kind, static):
    ids = tokens(2, 13)

    @torch.no_grad()
    def run(model):
        cache = transformers.DynamicCache(config=model.config)
        if static:
            cache = transformers.StaticCache(config=model.config, max_cache_len=16)
        return [model(part, None, None, cache).logits for part in ids.split([3, 4, 6], 1)]

    assert_as_accurate(build(kind), run)


def test_generate_with_a_compiled_decoding_step():
    torch.compiler.reset()
    backend = {} if HAS_GPU else dict(backend="aot_eager", mode=None)
    config = transformers.CompileConfig(fullgraph=True, **backend)
    config._compile_all_devices = True
    models, ids, mask = build("llama", num_hidden_layers=1), tokens(3, 13), padding("left")

    def run(model):
        options = dict(compile_config=config) if model is models[0] else dict(disable_compile=True)
        return generated_logits(model, ids, mask, cache_implementation="static", **options)

    assert_as_accurate(models, run)
    assert hasattr(models[0], "_compiled_call")


@pytest.mark.parametrize("batch", [on_gpu("padded"), "padding-free"])
def test_a_training_step_traces_whole(batch):
    torch.compiler.reset()
    models, ids = build("gemma2"), tokens(3, 13)
    integration.swap_gated_activations(models[0])
    inputs = dict(position_ids=positions([9, 4], [13], [1, 12]))
    real = torch.ones_like(ids, dtype=torch.bool)
    if batch == "padded":
        inputs, real = dict(attention_mask=padding("left")), padding("left").bool()
    backend = "inductor" if HAS_GPU else "aot_eager"

    def run(model):
        step = (
            torch.compile(model, fullgraph=True, backend=backend) if model is models[0] else model
        )
        return with_gradients(model, step(ids, **inputs, use_cache=False).logits[real])

    assert_as_accurate(models, run)


def test_nothing_is_read_on_the_host():
    model = build("gemma2")[0].to("meta")  # meta tensors have no values to read
    ids = tokens(3, 13).to("meta")
    for inputs in (dict(attention_mask=torch.ones_like(ids)), dict(position_ids=ids)):
        assert model(ids, **inputs).logits.shape == (3, 13, VOCABULARY)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["attention_mask", "position_ids"])
def test_a_captured_model_follows_new_lengths(name):
    model, ids = build("llama")[0], tokens(3, 13)
    before, after = padding("right"), padding("left")
    if name == "position_ids":
        before, after = positions([13], [6, 7], [13]), positions([9, 4], [13], [1, 12])
    step = torch.no_grad()(lambda given: model(ids, **{name: given}, use_cache=False).logits)
    graph, logits = capture(lambda: step(before))
    before.copy_(after)
    graph.replay()
    assert_same(logits, step(after))


def test_autocast_with_gradient_checkpointing():
    models, ids, mask = [model.float() for model in build("llama")], tokens(3, 13), padding("right")
    models[0].train()
    # transformers has renamed this.
    getattr(models[0], "activation_checkpointing_enable", models[0].gradient_checkpointing_enable)()

    def run(model):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=model is not models[2]):
            logits = model(ids, attention_mask=mask, use_cache=False).logits
        return with_gradients(model, logits[mask.bool()])

    assert_as_accurate(models, run)


@pytest.mark.parametrize("name", [None, "right"])
def test_an_encoder_with_a_bidirectional_window(name):
    ids, mask = tokens(3, 13), name and padding(name)
    real = mask.bool() if name else ...
    special = dict(cls_token_id=1, sep_token_id=2)
    models = build("modernbert", transformers.AutoModel, local_attention=6, **special)
    assert_as_accurate(models, lambda m: [m(ids, attention_mask=mask).last_hidden_state[real]])


@pytest.mark.parametrize("length", [6, 13])
def test_cross_attention_masks_only_the_keys(length):
    sizes = dict(d_model=64, encoder_layers=1, decoder_layers=1, init_std=0.15)
    sizes |= {f"{side}_attention_heads": 4 for side in ("encoder", "decoder")}
    sizes |= {f"{side}_ffn_dim": 64 for side in ("encoder", "decoder")}
    models = build("bart", transformers.AutoModelForSeq2SeqLM, **sizes)
    inputs = dict(input_ids=tokens(3, 13), decoder_input_ids=tokens(3, length))
    assert_as_accurate(models, lambda m: [m(**inputs, attention_mask=padding("holes")).logits])


def test_what_it_cannot_do_is_refused_by_name():
    model, ids = build("llama", attention_dropout=0.1)[0], tokens(3, 13)
    square = torch.zeros(3, 1, 13, 13, device=DEVICE)
    for inputs, message in [
        (dict(attention_mask=square), "no arbitrary masks"),
        (dict(output_attentions=True), "output_attentions"),
        (dict(position_bias=square), "position_bias"),
        (dict(attention_mask=padding("left"), cu_seq_lens_q=prefix([39])), "cu_seq_lens_q"),
    ]:
        with pytest.raises(dualpath.UnsupportedError, match=message):
            model(ids, **inputs)
    with pytest.raises(dualpath.UnsupportedError, match=r"dropout is 0\.1"):
        model.train()(ids)
    with pytest.raises(TypeError, match=r"load it with dtype=torch\.bfloat16"):
        model.eval().float()(ids)


def test_masks_that_are_not_a_band_are_refused():
    masks, config = transformers.masking_utils, build("gemma2")[0].config
    # On the CPU, because a failed assertion on a GPU would end every later test.
    embeddings = torch.empty(3, 13, 0)

    def create(function, mask=None, **options):
        cache = "cache" if "cache" in inspect.signature(function).parameters else "past_key_values"
        return function(config, embeddings, mask, **{cache: None}, **options)

    with pytest.raises(dualpath.UnsupportedError, match="or_mask_function"):
        create(masks.create_causal_mask, or_mask_function=lambda b, h, q, k: k < 3)
    with pytest.raises(RuntimeError, match="padding between tokens"):
        create(masks.create_sliding_window_causal_mask, padding("holes").cpu())
    blocks = masks.or_masks(masks.causal_mask_function, lambda b, h, q, k: (q < 4) & (k < 4))
    with pytest.raises(RuntimeError, match="bidirectional blocks"):
        transformers.AttentionMaskInterface()["dualpath"](3, 13, 13, blocks)
    config.attention_chunk_size = 8
    with pytest.raises(dualpath.UnsupportedError, match="attention_chunk_size is 8"):
        create(masks.create_chunked_causal_mask)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(kind, {}) for kind in (*DECODERS, "phi3", "mixtral")]
    + [("llama", {"hidden_act": name}) for name in ("gelu_new", "quick_gelu", "relu2", "sigmoid")],
)
def test_swapped_activations(kind, options):
    models, ids = build(kind, **options), tokens(2, 13)
    names, ran = list(models[0].state_dict()), set()
    assert [integration.swap_gated_activations(models[0]) for _ in range(2)] == [2, 2]
    assert list(models[0].state_dict()) == names
    with dispatch.watching(lambda op, _: ran.add(op.name)):
        assert_as_accurate(models, lambda model: with_gradients(model, model(ids).logits))
    assert {"gated_activation", "gated_activation_backward"} <= ran
    mlp, x = models[0].model.layers[0].mlp, torch.randn(1, 3, 64, device=DEVICE).half()
    assert_same(pickle.loads(pickle.dumps(mlp))(x), mlp(x))


def test_an_mlp_that_computes_something_else_is_left_alone():
    model = build("llama")[0]
    mlp = model.model.layers[0].mlp

    class Doubled(type(mlp)):
        def forward(self, x):
            return 2 * self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))

    mlp.__class__ = Doubled
    assert integration.swap_gated_activations(model) == 1
    assert type(mlp) is Doubled
    with pytest.raises(dualpath.UnsupportedError, match="LlamaForCausalLM has no gated MLP"):
        integration.swap_gated_activations(build("llama", hidden_act="gelu")[0])


def test_an_old_transformers_is_named(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    with pytest.raises(ImportError, match=r"version 4\.57\.1"):
        integration.register()


def test_importing_the_integrations_needs_no_other_library():
    modules = "flash_attn, flash_attn_3, flash_attn_4, torch_attention, transformers"
    code = f"import sys; from dualpath.integrations import {modules}; print(*sys.modules)"
    assert not {"transformers", "flash_attn"} & set(python("-c", code).stdout.split())


@pytest.fixture
def pretrained():
    return hub.fetch(PRETRAINED)


def test_a_pretrained_model_generates_the_same_text(pretrained):
    tokenizer = pretrained(transformers.AutoTokenizer, padding_side="left")
    prompts = ["One, two, three, four, five,", "Monday, Tuesday,"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
    auto = transformers.AutoModelForCausalLM
    ours, plain = (
        pretrained(auto, dtype=torch.float16, attn_implementation=name).to(DEVICE)
        for name in ("dualpath", "eager")
    )
    assert integration.swap_gated_activations(ours) == 30
    texts = []

    def run(model):
        result = model.generate(
            **inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True
        )
        texts.append(tokenizer.batch_decode(result.sequences[:, -3:]))
        return [torch.stack(result.logits)]

    assert_as_accurate((ours, plain, copy.deepcopy(plain).float()), run)
    assert texts == [[" six, seven", " Wednesday, Thursday"]] * 3
