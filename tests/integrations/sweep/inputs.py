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
    extras = {"decoder_input_ids": tokens(2, TOKENS - 3), "qformer_input_ids": tokens(2, 4)}
    images, sounds = list(_images(names, config)), list(_sounds(names, config))
    others = images + sounds + list(_series(names, config))
    batches = []
    if "input_ids" in names:
        batches += [_with_placeholders(model, text, x) for x in images]
        batches += [text | x for x in others] + [text]
        batches += [text | {"bbox": torch.zeros(2, TOKENS, 4).long()}]
    batches += others
    if "inputs_embeds" in names and hasattr(config, "hidden_size"):
        embeddings = torch.randn(2, TOKENS, config.hidden_size)
        batches.append({"inputs_embeds": embeddings, "attention_mask": padding()})
    for batch in filter(None, batches):
        yield {name: x for name, x in (batch | extras).items() if name in names}


def _field(config, *names, default=None):
    """Looks in the towers' configurations too."""
    towers = [getattr(config, x, None) for x in config.sub_configs if "text" not in x]
    found = (getattr(each, name, None) for each in (*towers, config) for name in names)
    return next((x for x in found if x), default)


def _images(names, config):
    channels = _field(config, "num_channels", "in_channels", default=3)
    size, patch = _field(config, "image_size", default=64), _field(config, "patch_size", default=16)
    size = (size, size) if isinstance(size, int) else tuple(size)[-2:]
    size = size if size[0] * size[1] <= 400**2 else (128, 128)
    patch = patch if isinstance(patch, int) else patch[-1]
    for name in {"image_grid_thw", "grid_thw"} & names.keys():
        grids = torch.tensor([[1, 4, 4], [1, 2, 4]])
        frames = _field(config, "temporal_patch_size", default=1)
        flat = [(24, channels * n * patch * patch) for n in {frames, 1}]
        for shape in [*flat, (24, channels, patch, patch), (1, 24, channels, patch, patch)]:
            yield dict.fromkeys(("pixel_values", "hidden_states"), torch.randn(shape)) | {
                name: grids,
                "merge_sizes": torch.tensor([1, 1]),
            }
    if "flattened_patches" in names:
        yield {"flattened_patches": torch.rand(2, TOKENS, 770), "attention_mask": padding()}
    if "pixel_position_ids" in names:
        places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).repeat(2, 1, 1)
        yield {"pixel_values": torch.rand(2, 36, 3 * patch * patch), "pixel_position_ids": places}
    if "spatial_shapes" in names:
        yield {
            "pixel_values": torch.randn(2, TOKENS, channels * patch * patch),
            "pixel_attention_mask": (torch.arange(TOKENS) < torch.tensor([[12], [8]])).long(),
            "spatial_shapes": torch.tensor([[4, 3], [2, 4]]),
        }
    for name in [x for x in ("pixel_values", "pixel_values_videos") if x in names][:1]:
        sizes = {"image_sizes": torch.tensor([size] * 2)}
        frames = _field(config, "num_frames", "frames_per_clip", default=2)
        for shape in [(channels, *size), (frames, channels, *size), (1, channels, *size)]:
            yield {name: torch.randn(2, *shape)} | sizes


def _sounds(names, config):
    for name in [x for x in ("input_features", "input_values") if x in names][:1]:
        bins = _field(
            config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel",
            "input_dim", "feature_size", default=80,
        )  # fmt: skip
        frames = 2 * _field(config, "max_source_positions", default=32)
        shapes = [((64, bins), 64), ((bins, frames), frames), ((4000,), 4000)]
        for shape, length in shapes[:: -1 if name == "input_values" else 1]:
            masks = ["input_features_mask", *([] if "input_ids" in names else ["attention_mask"])]
            yield {name: torch.randn(2, *shape)} | dict.fromkeys(masks, padding(length))
            yield {name: torch.randn(2, *shape)}
        yield from ({name: torch.randn(2, *x)} for x in [(1, 3840), (3840,), (64, 128), (64, 320)])


def _series(names, config):
    if "past_values" in names:
        length = _field(config, "context_length", default=32)
        channels = _field(config, "num_input_channels", default=1)
        yield {"past_values": torch.randn(2, length, channels)}
        yield {"past_values": torch.randn(2, length)}
        length += max(_field(config, "lags_sequence", default=[0]))
        ahead = _field(config, "prediction_length", default=1)
        yield {
            "past_values": torch.randn(2, length),
            "past_observed_mask": torch.ones(2, length),
            "past_time_features": torch.zeros(2, length, 0),
            "future_values": torch.randn(2, ahead),
            "future_time_features": torch.zeros(2, ahead, 0),
        }


def _with_placeholders(model, text, images):
    """A language model takes each image's features in place of as many special tokens."""
    token = getattr(model.config, "image_token_id", None)
    images = {name: x for name, x in images.items() if name in arguments(model)}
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
