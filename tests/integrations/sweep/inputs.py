"""Makes inputs for any model, by the names of its arguments."""

import inspect

import torch

from tests.integrations.sweep.configs import FIRST_SPECIAL

TOKENS, REAL = 12, 7  # The second row of a batch has this many real tokens.


def arguments(model):
    return inspect.signature(model.forward).parameters


def tokens(*shape):
    return torch.randint(10, FIRST_SPECIAL, shape)


def padding(length=TOKENS):
    return (torch.arange(length) < torch.tensor([[length], [length * REAL // TOKENS]])).long()


def candidates(model):
    """Batches of two, padded on the right, the fullest first. Not all of them are valid."""
    names, config = arguments(model), model.config
    text = {"input_ids": tokens(2, TOKENS), "attention_mask": padding()}
    decoder = {"decoder_input_ids": tokens(2, TOKENS - 3)} if "decoder_input_ids" in names else {}
    others = list(_other_inputs(model, names, config))
    batches = []
    if "input_ids" in names:
        batches += [_with_placeholders(model, text, other) for other in others]
        batches += [text | other for other in others] + [text]
    batches += others
    if "inputs_embeds" in names and hasattr(config, "hidden_size"):
        embeddings = torch.randn(2, TOKENS, config.hidden_size)
        batches.append({"inputs_embeds": embeddings, "attention_mask": padding()})
    for batch in filter(None, batches):
        yield {name: x for name, x in batch.items() if name in names} | decoder


def _field(config, *names, default=None):
    """Looks in the towers' configurations too."""
    towers = [getattr(config, x, None) for x in config.sub_configs if "text" not in x]
    found = (getattr(each, name, None) for each in (*towers, config) for name in names)
    return next((x for x in found if x), default)


def _other_inputs(model, names, config):
    channels = _field(config, "num_channels", "in_channels", default=3)
    size, patch = _field(config, "image_size", default=64), _field(config, "patch_size", default=16)
    size = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    if "image_grid_thw" in names and isinstance(patch, int):
        grids = torch.tensor([[1, 4, 4], [1, 2, 4]])
        frames = _field(config, "temporal_patch_size", default=1)
        for shape in [(channels * frames * patch * patch,), (channels, patch, patch)]:
            yield {"pixel_values": torch.randn(24, *shape), "image_grid_thw": grids}
    for name in {"pixel_values", "pixel_values_videos"} & names.keys():
        if (name == "pixel_values_videos" and "pixel_values" in names) or size[0] * size[
            1
        ] > 400**2:
            continue
        sizes = {"image_sizes": torch.tensor([size] * 2)} if "image_sizes" in names else {}
        frames = _field(config, "num_frames", "frames_per_clip", default=1)
        for shape in [(channels, *size), (frames, channels, *size)]:
            yield {name: torch.randn(2, *shape)} | sizes
    if "input_features" in names or "input_values" in names:
        name = "input_features" if "input_features" in names else "input_values"
        bins = _field(
            config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel",
            "input_dim", "feature_size", default=80,
        )  # fmt: skip
        frames = 2 * _field(config, "max_source_positions", default=32)
        masked = {} if "input_ids" in names else {"attention_mask": padding(64)}
        yield {name: torch.randn(2, 64, bins)} | masked
        yield {name: torch.randn(2, bins, min(frames, 3000))}
        masked = {} if "input_ids" in names else {"attention_mask": padding(4000)}
        yield {name: torch.randn(2, 4000)} | masked
        yield {name: torch.randn(2, 1, 4000)}
    if "past_values" in names:
        length = _field(config, "context_length", default=32)
        yield {
            "past_values": torch.randn(2, length, _field(config, "num_input_channels", default=1))
        }
        yield {"past_values": torch.randn(2, length)}


def _with_placeholders(model, text, images):
    """A language model takes each image's features in place of as many special tokens."""
    token = getattr(model.config, "image_token_id", None)
    try:
        with torch.no_grad():
            features = model.get_image_features(**images)
        features = getattr(features, "pooler_output", features)
        counts = [x.numel() // x.shape[-1] for x in features]
        ids = tokens(2, max(counts) + TOKENS)
        for row, count in zip(ids, counts, strict=True):
            row[2 : 2 + count] = token
    except Exception:  # This model takes its images some other way.
        return None
    mask = torch.cat([torch.ones(2, max(counts)).long(), padding()], 1)
    types = {"mm_token_type_ids": (ids == token).long()}
    # Gemma 3 sees its ones as one block, and PaliGemma its zeros.
    types["token_type_ids"] = (torch.arange(ids.shape[1]) < 2 + max(counts)).long().repeat(2, 1)
    return {"input_ids": ids, "attention_mask": mask} | types | images
