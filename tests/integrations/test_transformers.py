"""transformers models on dualpath, against the same weights on eager attention."""

import copy
import pickle

import pytest
import torch

import dualpath
from dualpath import dispatch
from dualpath.integrations import transformers as integration
from tests.support import DEVICE, HAS_GPU, assert_same, capture, hub, ints, on_gpu, prefix, python
from tests.support.models import (
    DECODERS,
    VOCABULARY,
    assert_as_accurate,
    attention_calls,
    build,
    generated_logits,
    padding,
    positions,
    tokens,
    transformers,
    with_gradients,
)

pytestmark = pytest.mark.filterwarnings("error:an attention layer falls back")

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, name) for kind in DECODERS for name in ("right", "left", "both")]
    + [("llama", "holes"), ("gemma2", "holes"), ("llama4_text", "left"), ("llama4_text", "holes")],
)
def test_padded_batches(kind, name):
    ids, mask = tokens(3, 13), padding(name)
    assert_as_accurate(
        build(kind), lambda m: with_gradients(m, m(ids, attention_mask=mask).logits[mask.bool()])
    )


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize(
    "given", ["position_ids", "position_ids without a cache", "an all-ones mask", "prefixes"]
)
def test_padding_free_batches_match_their_sequences_run_alone(kind, given):
    rows = [[9, 1, 4], [2, 12]]
    ids, lengths = tokens(2, 14), [n for row in rows for n in row]
    inputs = dict(position_ids=positions(*rows), use_cache=given == "position_ids")
    if given == "an all-ones mask":
        inputs["attention_mask"] = torch.ones_like(ids)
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


@pytest.mark.parametrize("kind", [*DECODERS, "llama4_text"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("prompt", ["left", "right", "shorter than the window"])
def test_generate(kind, cache, prompt):
    if (kind, cache) == ("llama4_text", "static") and transformers.__version__.startswith("5.17."):
        pytest.skip("in transformers 5.17, Llama 4 takes no static cache with any attention")
    mask = padding("left")[:1, :3] if "window" in prompt else padding(prompt)
    if prompt == "right":  # Its last token is padding, which must have a real one in sight.
        mask = mask[:2, :10]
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


def test_it_can_do_without_reading_the_device():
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
    model, ids = build("llama")[0], tokens(3, 13)
    for inputs, message in [
        (dict(output_attentions=True), "output_attentions"),
        (dict(head_mask=torch.ones(4)), "head_mask"),
        (dict(attention_mask=padding("left"), cu_seq_lens_q=prefix([39])), "cu_seq_lens_q"),
    ]:
        with pytest.raises(dualpath.UnsupportedError, match=message):
            model(ids, **inputs)


@pytest.mark.parametrize("name", ["right", "left"])
def test_padding_copies_nothing_and_is_described_once(name):
    model, cache = build("llama")[0], transformers.DynamicCache()
    mask = torch.nn.functional.pad(padding("left"), (0, 1), value=1)
    with torch.no_grad(), attention_calls() as calls:
        model(tokens(3, 13), padding(name), None, cache)
        assert [x.k.data_ptr() for x in calls] == [x.keys.data_ptr() for x in cache.layers]
        model(tokens(3, 1), mask, None, cache)
    assert [x.v.data_ptr() for x in calls[2:]] == [x.values.data_ptr() for x in cache.layers]
    assert calls[0].key_ranges is calls[1].key_ranges is not None
    assert calls[2].key_ranges is calls[3].key_ranges is not None


def test_an_all_ones_mask_takes_the_plain_kernel():
    with attention_calls() as calls:
        build("llama")[0](tokens(3, 13), torch.ones_like(padding("left")))
    assert [(x.key_ranges, x.seqlens_k, x.cu_seqlens_q) for x in calls] == [(None,) * 3] * 2


@pytest.mark.parametrize("name", ["right", "left", "holes"])
@pytest.mark.parametrize("may_read", [True, False])
def test_packed_rows_with_padding(name, may_read, monkeypatch):
    monkeypatch.setattr(
        "dualpath.integrations._transformers.keys._is_traced", lambda _: not may_read
    )
    models, ids, real = build("llama"), tokens(3, 13), padding(name).bool()
    places = ((real.cumsum(1) - 1) % 5).masked_fill(~real, 1)

    def run(model):
        if model is models[0]:
            return [model(ids, real, places).logits[real]]
        parts = (x for row, kept in zip(ids, real, strict=True) for x in row[kept].split(5))
        return [torch.cat([model(x[None]).logits[0] for x in parts])]

    assert_as_accurate(models, run)


@pytest.mark.parametrize("use_cache", [True, False])
def test_positions_that_rise_by_two_are_treated_as_under_eager(use_cache):
    ids, inputs = tokens(1, 13), dict(position_ids=2 * positions([13]), use_cache=use_cache)
    assert_as_accurate(build("llama"), lambda model: [model(ids, **inputs).logits])


@pytest.mark.parametrize("kind", ["llama", "modernbert"])
def test_bidirectional_sequences_are_kept_apart(kind):
    ids, inputs = tokens(1, 13), dict(position_ids=positions([9, 4]))
    if kind == "llama":
        models = build(kind, transformers.AutoModel, is_causal=False)
    else:
        models = build(kind, transformers.AutoModel, cls_token_id=1, sep_token_id=2)
        inputs |= dict(cu_seq_lens_q=prefix([9, 4]), cu_seq_lens_k=prefix([9, 4]))

    def run(model):
        if model is models[0]:
            return [model(ids, **inputs)[0]]
        return [torch.cat([model(part)[0] for part in ids.split([9, 4], 1)], 1)]

    assert_as_accurate(models, run)


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_attention_dropout_follows_the_seed_and_checkpointing(kind):
    others = dict(hidden_dropout_prob=0.0, resid_pdrop=0.0, embd_pdrop=0.0, use_cache=False)
    model, ids = build(kind, transformers.AutoModel, **others)[0].train(), tokens(3, 13)

    def run(seed):
        torch.manual_seed(seed)
        model.zero_grad()
        model(ids, attention_mask=padding("right"))[0][..., 0].sum().backward()
        return model.get_input_embeddings().weight.grad.float()

    with attention_calls() as calls:
        run(0)
    assert [x.dropout for x in calls] == [0.1, 0.1]
    first = run(0)
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    assert 20 * (run(0) - first).norm() < (run(1) - first).norm()


def check_generate_batch(ours, exact, cuda_graphs=False):
    if not HAS_GPU and not hasattr(transformers.ContinuousBatchingConfig, "page_size"):
        pytest.importorskip("psutil", reason="this transformers sizes a CPU's cache with psutil")
    prompts = [tokens(n).tolist() for n in (9, 2, 14)]
    size = (
        "page_size" if hasattr(transformers.ContinuousBatchingConfig, "page_size") else "block_size"
    )
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=64, max_batch_tokens=16, use_cuda_graph=cuda_graphs, **{size: 4}
    )
    greedy = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    results = ours.generate_batch(prompts, greedy, batching, progress_bar=False)
    assert ours.config._attn_implementation == "dualpath"
    assert [len(result.generated_tokens) for result in results.values()] == [6] * 3
    for result in results.values():
        made = torch.tensor(result.generated_tokens, device=DEVICE)
        whole = torch.cat([torch.tensor(result.prompt_ids, device=DEVICE), made])
        logits = exact(whole[None, :-1]).logits[0, -6:]
        # Each token is the likeliest, unless rounding broke a near tie the other way.
        assert (logits.amax(1) - logits.gather(1, made[:, None])[:, 0] < 0.02).all()


@pytest.mark.parametrize(
    ("kind", "cuda_graphs"), [("llama", False), ("gpt_oss", False), on_gpu("llama", True)]
)
def test_generate_batch(kind, cuda_graphs):
    ours, _, exact = build(kind)
    with attention_calls() as calls:
        check_generate_batch(ours, exact, cuda_graphs)
    assert calls
    if kind == "llama" and hasattr(transformers.generation.continuous_batching, "initialization"):
        assert any(x.page_table is not None for x in calls)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "reason"),
    [(torch.float32, 16, "computes in torch.float32"), (torch.float16, 520, "larger than 512")],
)
def test_generate_batch_falls_back(dtype, head_dim, reason):
    ours, _, exact = build("llama", head_dim=head_dim)
    with pytest.warns(dualpath.FallbackWarning, match=reason):
        check_generate_batch(ours.to(dtype), exact)


def test_a_decode_that_falls_back_ignores_padding_rows_and_unused_slots():
    q, k, v = torch.randn(3, 1, 2, 3, 16, device=DEVICE)  # The last of three requests is padding.
    pages = torch.full((2, 4, 2, 2, 16), torch.nan, device=DEVICE)
    pages[:, 1] = torch.randn(2, 2, 2, 16, device=DEVICE)
    expected = pages.clone()
    expected[:, 0, 0], expected[:, 2, 0] = torch.cat([k, v]).unbind(2)[:2]
    batch = dict(block_table=ints([[1, 0], [2, -1], [-1, -1]]), k_cache=pages[0], v_cache=pages[1])
    batch |= dict(cu_seq_lens_q=prefix([1, 1, 0]), cu_seq_lens_k=prefix([3, 1, 0]), write_index=[])
    with pytest.warns(dualpath.FallbackWarning, match="float32"):
        out, _ = transformers.AttentionInterface()["dualpath"](torch.nn.Module(), q, k, v, **batch)
    torch.testing.assert_close(pages, expected, atol=0, rtol=0, equal_nan=True)
    seen = expected[:, [1, 0]].flatten(1, 2)[:, :3].transpose(1, 2)
    first = torch.nn.functional.scaled_dot_product_attention(q[0, :, :1], *seen)
    torch.testing.assert_close(out[0, :2], torch.stack([first[:, 0], v[0, :, 1]]))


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


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "auto"),
    [
        ("google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
        ("FacebookAI/roberta-base", "AutoModelForMaskedLM"),
        ("openai-community/gpt2", "AutoModelForCausalLM"),
    ],
)
def test_a_pretrained_model_trains_with_its_default_dropout(name, auto):
    load = hub.fetch(name)
    tokenizer = load(transformers.AutoTokenizer)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["Seven green herons audit the marmalade ledger twice a week.", "Nobody objects."]
    batch = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
    batch["labels"] = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    model = load(getattr(transformers, auto), attn_implementation="dualpath").to(DEVICE)
    autocast = torch.autocast(DEVICE.type, torch.bfloat16, cache_enabled=False)
    loss = autocast(lambda: model(**batch).loss)
    before, optimizer = loss().item(), torch.optim.Adam(model.parameters(), 1e-4)
    model.set_attn_implementation("eager")
    assert before == pytest.approx(model(**batch).loss.item(), rel=0.03)
    model.train().set_attn_implementation("dualpath")
    with attention_calls() as calls:
        for _ in range(4):
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert [x.dropout for x in calls] == [0.1] * 48
    model.eval()
    assert loss().item() < 0.7 * before
