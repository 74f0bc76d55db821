"""Shrinks any default configuration, by the names of its fields."""

import copy
import re

import transformers

VOCABULARY = 128
FIRST_SPECIAL = 96  # Inputs stay below this, and large special ids move above it.
WINDOW = 5

_WIDTH = (
    r"(\w+_)?(hidden_size|d_model|n_embd|embed_dim|hidden_dim|embedding_size|embedding_dim|emb_dim"
    r"|adapter_(in|out)_dim|codebook_dim|projection_dim|output_dim|lora_rank)|dim|hidden_size_\w+|word_embed_proj_dim|d_embed"
)
_INNER = (
    r"(\w+_)?(intermediate_size|intermediate_dim|ffn_dim|mlp_dim|d_ff|n_inner|ffn_hidden_size)\w*"
)
_HEADS = r"(\w+_)?(attention_heads|num_heads|n_heads?|query_heads)"
_HEAD_SIZE = r"(\w+_)?(head_dim|d_kv|dim_head|d_head|kv_channels|head_size)"
_DEPTH = (
    r"(\w+_)?(num_hidden_layers|num_layers|n_layers?|encoder_layers|decoder_layers)|depth|layers"
)
# Every token takes every expert, since a routing decision that rounding flips would drown the rest.
_ALWAYS = {
    _INNER: 48,
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(\w+_)?(num_experts|routed_experts|local_experts)": 2,
    r"num_experts_per_tok|top_k_experts|moe_topk|moe_top_k|moe_k|experts_per_token": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"sliding_window(_size)?|attention_chunk_size": WINDOW,
    r"local_attention": 2 * WINDOW,
    r"num_nextn_predict_layers|num_mtp_layers|num_kv_shared_layers": 0,
    r"(mamba_)?d_state|mamba_state_dim|(ssm_)?state_size|mamba_chunk_size": 8,
    r"max_position_embeddings|n_positions": 512,
    r"max_source_positions": 32,
    r"num_queries": 10,
    r"num_filters|d_latents": 16,
    r"base_channels": 32,
}
_NARROW = {
    _WIDTH: 32,
    r"(\w+_)?(key_value_heads|kv_heads)": 2,
    _HEADS: 2,
    r"qk_(rope|nope)_head_dim": 8,
    _HEAD_SIZE: 16,
    r"rotary_dim": 8,
    r"linear_num_(key|value)_heads": 2,
    r"mamba_n_groups|n_groups": 1,
    r"mamba_d_ssm": 32,
}
# Some defaults leave these out, though the model can't do without them.
_REQUIRED = {
    "head_dim": 16, "num_experts_per_tok": 2, "n_routed_experts": 2, "n_shared_experts": 1,
    "num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 48, "prediction_length": 4,
}  # fmt: skip
_RESNET = dict(
    model_type="resnet", embedding_size=32, hidden_sizes=[32] * 4, depths=[1] * 4,
    out_indices=[2, 3, 4],
)  # fmt: skip
_PERIODS = {"attn_layer_period": 2, "attn_layer_offset": 1, "full_attention_interval": 2}
# What the rules above get wrong, or the defaults lack.
_FIXES = {
    "bamba": dict(attn_layer_indices=[1], mamba_d_head=32),
    "falcon_h1": dict(mamba_d_head=16),
    "granitemoehybrid": dict(layer_types=["mamba", "attention"], mamba_d_head=32),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"]),
    "esm": dict(vocab_size=VOCABULARY, pad_token_id=1),
    "esmc": dict(vocab_size=VOCABULARY),
    "chameleon": dict(vocabulary_map={"<image>": FIRST_SPECIAL}),
    "emu3": dict(vocabulary_map={"<image>": FIRST_SPECIAL, "<|extra_200|>": FIRST_SPECIAL + 1}),
    "dbrx": dict(attn_config={"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}),
    "moonshine_streaming": dict(num_key_value_heads=2),
    "nemotron": dict(num_key_value_heads=2),
    "xmod": dict(default_language="en_XX"),
    "recurrent_gemma": dict(block_types=["recurrent", "attention"], attention_window_size=WINDOW),
    "t5gemma2_text": dict(dropout_rate=0.0),
    "qwen3_omni_moe_talker_text": dict(shared_expert_intermediate_size=48),
    "fastspeech2_conformer": dict(vocab_size=VOCABULARY),
    "audio-spectrogram-transformer": dict(max_length=64, num_mel_bins=128),
    "blip-2": dict(image_token_index=FIRST_SPECIAL, num_query_tokens=4),
    "instructblip": dict(image_token_index=FIRST_SPECIAL, num_query_tokens=4),
    "qwen2_5_omni_thinker": dict(vision_start_token_id=VOCABULARY - 1),
    "qwen3_omni_moe_thinker": dict(vision_start_token_id=VOCABULARY - 1),
    "blt": dict(encoder_hash_byte_group_vocab=64, num_hidden_layers=2),
    "vits": dict(vocab_size=VOCABULARY),
}


def candidates(kind):
    """Configurations of this model type, the smallest first. Not all of them are valid."""
    default = transformers.CONFIG_MAPPING[kind]()
    for widths, is_shallow in [("set", True), ("divided", True), ("set", False), ("kept", True)]:
        yield lambda widths=widths, is_shallow=is_shallow: _rebuilt(
            default, _shrunk(default.to_dict(), widths, is_shallow, {})
        )


def _rebuilt(default, fields):
    fields.pop("model_type", None)
    return type(default)(**copy.deepcopy(fields))


def _shrunk(fields, widths, is_shallow, special):
    fields = {name: x for name, x in fields.items() if not name.startswith("_")}
    if is_shallow:
        _keep_few_layers(fields)
    for name, value in fields.items():
        if isinstance(value, dict) and (name.endswith("config") or "model_type" in value):
            fields[name] = _shrunk(value, widths, is_shallow, special)
        elif re.search(r"token_(id|index)s?$|_token$|^pad\w*_(idx|id|index)$", name):
            fields[name] = _special(value, special)
        elif type(value) is int and value > 0:
            fields[name] = _number(name, value, widths)
        elif name in ("conv_dim", "tdnn_dim"):
            fields[name] = [32] * len(value)
        elif value is None and name in _REQUIRED and widths == "set":
            fields[name] = _REQUIRED[name]
    if (fields.get("backbone_config") or {}).get("model_type") == "timm_backbone":
        fields["backbone_config"] = _RESNET
    _fit_images(fields)
    _fit_rotary_sections(fields, widths)
    return fields | _FIXES.get(fields.get("model_type"), {})


def _number(name, value, widths):
    for pattern, small in (_ALWAYS | (_NARROW if widths == "set" else {})).items():
        if re.fullmatch(pattern, name):
            return min(value, small)
    if widths == "divided" and re.fullmatch(f"{_WIDTH}|{_HEAD_SIZE}|rotary_dim", name):
        return value // 8 if value % 8 == 0 else value
    return value


def _special(value, special):
    if isinstance(value, (list, tuple)):
        return [_special(x, special) for x in value]
    if type(value) is int and value >= 10:
        return special.setdefault(value, FIRST_SPECIAL + len(special) % 32)
    return value


def _keep_few_layers(fields):
    """Keeps a layer of each type, and at least two."""
    for name, depth in list(fields.items()):
        if re.fullmatch(_DEPTH, name) and type(depth) is int and depth > 2:
            lists = [x for x, y in fields.items() if isinstance(y, list) and len(y) == depth]
            types = next((fields[x] for x in lists if re.search(r"layer\w*types?$", x)), [0])
            kept = sorted({types.index(x) for x in types})
            kept = kept if len(kept) > 1 else [0, 1]
            fields.update({x: [fields[x][i] for i in kept] for x in lists})
            fields[name] = len(kept)
            fields.update({x: y for x, y in _PERIODS.items() if x in fields})
            for x in ("out_features", "out_indices", "stage_names", "per_layer_config"):
                fields.pop(x, None)
            for x in ("index_layers", "kv_source_layers"):
                if x in fields:
                    fields[x] = [0]
            for x in ("fullatt_block_indexes", "deepstack_visual_indexes", "global_attn_indexes"):
                if x in fields:
                    fields[x] = [1]
    if isinstance(fields.get("depths"), (list, tuple)):
        fields["depths"] = [min(x, 2) for x in fields["depths"]]


def _fit_images(fields):
    size, patch = fields.get("image_size"), fields.get("patch_size")
    if type(size) is type(patch) is int and "depths" not in fields:
        fields["image_size"] = min(size, 4 * patch)


def _fit_rotary_sections(fields, widths):
    """Multimodal rotary embeddings share half a head among three axes."""
    rope = fields.get("rope_parameters")
    if widths == "set" and isinstance(fields.get("mrope_section"), (list, tuple)):
        half = fields.get("qk_rope_head_dim", 16) // 2
        fields["mrope_section"] = [half // 3] * 2 + [half - half // 3 * 2]
    if (
        widths == "set"
        and isinstance(rope, dict)
        and re.search("vl|omni|4v|ocr|image|cosmos", fields.get("model_type", ""))
    ):
        half = int(fields.get("qk_rope_head_dim", 16) * rope.get("partial_rotary_factor", 1)) // 2
        fields["rope_parameters"] = rope | {
            "mrope_section": [half // 3] * 2 + [half - half // 3 * 2]
        }
