"""Masks beyond padding: those that become ranges of keys, and those that fall back to sdpa."""

import copy

import pytest
import torch

import dualpath
from tests.support import DEVICE, hub, prefix
from tests.support.models import (
    DECODERS,
    SIZES,
    VOCABULARY,
    assert_as_accurate,
    attention_calls,
    build,
    generated_logits,
    in_three_ways,
    padding,
    positions,
    tokens,
    transformers,
    with_gradients,
)

masks = transformers.masking_utils
no_fallback = pytest.mark.filterwarnings("error:an attention layer falls back")

TOWER = dict(
    hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
    image_size=16, patch_size=4,
)  # fmt: skip
IMAGE = VOCABULARY  # The token that stands for a patch.
TEXT = SIZES | dict(vocab_size=VOCABULARY + 1)


def multimodal(kind, **fields):
    def on(implementation):
        config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(fields))
        auto = transformers.AutoModelForImageTextToText
        model = auto.from_config(config, attn_implementation=implementation).to(DEVICE).eval()
        for name, parameter in model.named_parameters():
            if "projection_weight" in name:  # Gemma 3's starts at zero.
                torch.nn.init.normal_(parameter, std=0.2)
        return model

    return in_three_ways(on)


def images(count):
    return torch.randn(count, 3, 16, 16, device=DEVICE).half()


@no_fallback
@pytest.mark.parametrize("has_images", [False, True])
@pytest.mark.parametrize("is_padded", [False, True])
def test_gemma_3_sees_each_image_whole(has_images, is_padded):
    text = TEXT | dict(sliding_window=3, layer_types=["sliding_attention", "full_attention"])
    models = multimodal(
        "gemma3", text_config=text, vision_config=TOWER, mm_tokens_per_image=4,
        image_token_index=IMAGE,
    )  # fmt: skip
    ids, real = tokens(2, 13), padding("left")[[0, int(is_padded)]].bool()
    if has_images:
        ids[0, 1:5] = ids[0, 6:10] = ids[1, 7:11] = IMAGE
    inputs = dict(token_type_ids=(ids == IMAGE).long(), use_cache=False)
    inputs |= dict(pixel_values=images(3) if has_images else None)
    inputs |= dict(attention_mask=real.long() if is_padded else None)
    assert_as_accurate(models, lambda model: [model(ids, **inputs).logits[real]])


@no_fallback
def test_the_texts_boundaries_do_not_cut_an_image():
    models = multimodal(
        "llava", text_config=TEXT, vision_config=TOWER, image_token_index=IMAGE,
        vision_feature_layer=-1,
    )  # fmt: skip
    ids, pixels, lengths = tokens(1, 39), images(2), [18, 21]
    ids[0, 1:17] = ids[0, 20:36] = IMAGE
    packed = dict(cu_seq_lens_q=prefix(lengths), cu_seq_lens_k=prefix(lengths))

    def run(model):
        if model is models[0]:
            return [model(ids, pixels, position_ids=positions(lengths), **packed).logits]
        alone = zip(ids.split(lengths, 1), pixels.split(1), strict=True)
        return [torch.cat([model(*each).logits for each in alone], 1)]

    assert_as_accurate(models, run)


@no_fallback
def test_a_tower_takes_its_packed_branch():
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl

    tower = modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel
    sizes = dict(depth=2, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=32)
    sizes |= dict(patch_size=2, window_size=8, fullatt_block_indexes=[1], initializer_range=0.15)
    models = in_three_ways(
        lambda x: tower._from_config(tower.config_class(**sizes), attn_implementation=x).to(DEVICE)
    )
    patches, grids = torch.randn(64, 24).half().to(DEVICE), torch.tensor([[1, 6, 8], [1, 4, 4]])

    def run(model):
        return with_gradients(model, model(patches, grids.to(DEVICE)).pooler_output)

    with attention_calls() as calls:
        assert_as_accurate(models, run)
    assert [len(x.cu_seqlens_q) - 1 for x in calls] == [5, 2]
    with pytest.warns(dualpath.FallbackWarning, match="float32"):
        torch.testing.assert_close(run(models[0].float())[0], run(models[2])[0])


def described(function, mask=None, batch=3):
    return transformers.AttentionMaskInterface()["dualpath"](
        batch, 13, 13, function, attention_mask=mask, use_vmap=True, device=DEVICE
    )


FUNCTIONS = {
    "prefix": lambda b, h, q, k: (k <= q) | (k < 3 + b),
    "no diagonal": lambda b, h, q, k: (k < q) & (k > q - 6),
    "global tokens": lambda b, h, q, k: (k < 3) | ((k - q).abs() < 2),
}


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("name", [None, "both", "holes"])
def test_any_mask_function(function, name, recwarn, monkeypatch):
    monkeypatch.setattr("dualpath.integrations._transformers.describe._ELEMENTS_AT_ONCE", 200)
    real = name and padding(name).bool()
    q, k, v = torch.randn(3, 3, 2, 13, 16, device=DEVICE).half()
    attend = transformers.AttentionInterface()["dualpath"]
    out, _ = attend(torch.nn.Module(), q, k, v, described(FUNCTIONS[function], real))
    b, i, j = torch.meshgrid(*(torch.arange(n, device=DEVICE) for n in (3, 13, 13)), indexing="ij")
    seen = FUNCTIONS[function](b, 0, i, j) & (real[:, None] if name else True)
    scores = (q.float() @ k.float().mT / 4).masked_fill(~seen[:, None], -torch.inf)
    expected, rows = (scores.softmax(-1) @ v.float()).transpose(1, 2), seen.any(-1)
    torch.testing.assert_close(out[rows].float(), expected[rows], atol=4e-3, rtol=0)
    fell_back = [x for x in recwarn if "falls back to sdpa" in str(x.message)]
    assert len(fell_back) == (function == "global tokens")


def test_a_layer_that_computes_with_the_mask_gets_eagers():
    real = padding("holes").bool()
    mask = described(masks.causal_mask_function, real)
    eager = masks.eager_mask(3, 13, 13, attention_mask=real, device=DEVICE)
    for use in [
        lambda x: torch.ones(13, device=DEVICE) + x,
        lambda x: 1 - x[:, 0, :, :5],
        lambda x: torch.cat([x, x]),
        lambda x: x.to(torch.bool),
        lambda x: x.to(DEVICE, torch.float64).expand(-1, 2, -1, -1) == 0,
    ]:
        assert torch.equal(use(mask), use(eager))


@pytest.mark.parametrize("kind", DECODERS)
def test_a_4d_mask_falls_back_once_and_keeps_sinks_and_softcap(kind):
    ids, seen = tokens(3, 13), (torch.rand(3, 1, 13, 13) < 0.5) | torch.eye(13, dtype=torch.bool)
    mask = torch.where(seen, torch.randn(seen.shape), -6e4).half().to(DEVICE)
    with pytest.warns(dualpath.FallbackWarning, match="its mask is a tensor") as caught:
        assert_as_accurate(
            build(kind), lambda m: with_gradients(m, m(ids, mask.to(m.dtype)).logits)
        )
    assert sum(x.category is dualpath.FallbackWarning for x in caught) == 1


@pytest.mark.parametrize("given", ["holes", "position_ids", "a static cache"])
def test_fp32_falls_back_with_the_same_mask(given):
    (ours, _, exact), ids, real = build("gemma2"), tokens(3, 13), padding("holes").bool()

    def run(model):
        if given == "holes":
            return model(ids, real).logits[real]
        if given == "position_ids":
            places = positions([9, 4], [13], [1, 12])
            return model(ids, position_ids=places, use_cache=model is ours).logits
        options = dict(cache_implementation="static", disable_compile=True)
        return generated_logits(model, ids, padding("left"), **options)[0]

    with pytest.warns(dualpath.FallbackWarning, match=r"load the model with dtype=torch\.bfloat16"):
        torch.testing.assert_close(run(ours.float()), run(exact), atol=1e-4, rtol=0)


def test_fallbacks_obey_the_setting(monkeypatch, recwarn):
    model, ids, bias = build("llama")[0], tokens(1, 13), torch.zeros(1, 1, 13, 13, device=DEVICE)
    monkeypatch.setenv("DUALPATH_ON_FALLBACK", "error")
    with pytest.raises(dualpath.UnsupportedError, match="is error: it adds a position bias"):
        model(ids, position_bias=bias)
    with pytest.raises(dualpath.UnsupportedError, match="BloomForCausalLM can't run on dualpath"):
        build("bloom")
    monkeypatch.setenv("DUALPATH_ON_FALLBACK", "ignore")
    model(ids, position_bias=bias)
    assert build("bloom")[0].config._attn_implementation == "eager"
    assert not [x for x in recwarn if x.category is dualpath.FallbackWarning]


def test_a_fallback_traces_whole():
    torch.compiler.reset()
    q, k, v = torch.randn(3, 1, 2, 5, 16, device=DEVICE).half()
    attend, bias = transformers.AttentionInterface()["dualpath"], torch.randn_like(q[..., :5])
    compiled = torch.compile(attend, fullgraph=True, backend="eager")
    with pytest.warns(dualpath.FallbackWarning, match="position bias"):
        out, _ = compiled(torch.nn.Module(), q, k, v, is_causal=False, position_bias=bias)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias)
    assert torch.equal(out, expected.transpose(1, 2))


def test_a_models_own_request_goes_by_its_function_and_not_its_hints():
    describe, real = transformers.AttentionMaskInterface()["dualpath"], torch.ones(1, 13).bool()
    function = masks.bidirectional_mask_function
    keys = describe(1, 4, 13, function, q_offset=9, attention_mask=real, local_size=5).keys
    assert (keys.causal, keys.window) == (False, (None, None))


@pytest.mark.parametrize("overlay", ["none", "blocks"])
def test_tracing_tells_packed_sequences_from_blocks(overlay):
    torch.compiler.reset()
    sequences = torch.arange(13, device=DEVICE)[None] // 7

    @torch.compile(fullgraph=True, backend="eager")
    def keys():
        function = masks.causal_mask_function
        if overlay == "blocks":
            function = masks.or_masks(function, lambda b, h, q, k: (q < 3) & (k < 3))
        function = masks.and_masks(function, masks.packed_sequence_mask_function(sequences))
        return describe(1, 13, 13, function, device=DEVICE).keys

    describe = transformers.AttentionMaskInterface()["dualpath"]
    if overlay == "blocks":
        assert "can't be examined" in keys()
    else:
        assert keys().cu_seqlens_q.unique().tolist() == [0, 7, 13]


@pytest.mark.exhaustive
def test_flan_t5_falls_back_with_one_warning():
    load, auto = hub.fetch("google/flan-t5-small"), transformers.AutoModelForSeq2SeqLM
    prompts = ["Translate to German: How old are you?", "Is ice cold?"]
    inputs = load(transformers.AutoTokenizer)(prompts, padding=True, return_tensors="pt").to(DEVICE)
    with pytest.warns(dualpath.FallbackWarning) as caught:
        ours, plain = (
            load(auto, attn_implementation=name).to(DEVICE).generate(**inputs, max_new_tokens=8)
            for name in ("dualpath", "eager")
        )
    assert torch.equal(ours, plain)
    assert sum(x.category is dualpath.FallbackWarning for x in caught) == 1
