"""Debug mode raises no false alarm on the activations of real models."""

import pytest
import torch

import dualpath
from dualpath import dispatch
from dualpath.integrations.transformers import register
from tests.support import DEVICE, DTYPES, ROOT, hub, rounding_kernel

transformers = pytest.importorskip("transformers")


def text(load):
    tokenizer, words = (
        load(transformers.AutoTokenizer),
        " ".join((ROOT / "LICENSE").read_text().split()),
    )
    return dict(tokenizer(words, truncation=True, max_length=128, return_tensors="pt"))


def image(load):
    """A disc on a flat background, so that many patches are equal."""
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, 224)] * 2, indexing="ij")
    return {"pixel_values": torch.stack([x, y, x * y]).where(x * x + y * y < 0.4, 0.8)[None]}


def sound(load):
    """A rising tone, which is padded with silence to 30 seconds."""
    time = torch.linspace(0, 3, 48_000)
    features = load(transformers.AutoFeatureExtractor)(
        (torch.sin(900 * time**2) * torch.sin(7 * time)).numpy(),
        sampling_rate=16_000,
        return_tensors="pt",
    )
    return dict(features, decoder_input_ids=torch.tensor([[50258, 50259, 50359, 50363, 2425]]))


MODELS = {
    "openai-community/gpt2": text,
    "google-bert/bert-base-uncased": text,
    "google/vit-base-patch16-224": image,
    "openai/whisper-tiny": sound,
}
USUAL = "openai-community/gpt2", torch.bfloat16


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=[] if (name, dtype) == USUAL else [pytest.mark.exhaustive])
        for name in MODELS
        for dtype in DTYPES
    ],
    ids=str,
)
def test_a_training_step_is_quiet(monkeypatch, kernel_path, name, dtype):
    register()
    rounding_kernel.stand_in_for_triton(monkeypatch)
    load, seen = hub.fetch(name), []
    # The weights stay in FP32, in which a CPU is fast, and only attention's operands are cast.
    attend = transformers.AttentionInterface()["dualpath"]

    def in_16_bits(module, q, k, v, *args, **kwargs):
        out, weights = attend(module, *(x.to(dtype) for x in (q, k, v)), *args, **kwargs)
        return out.float(), weights

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "dualpath", in_16_bits)
    model = load(transformers.AutoModel, attn_implementation="dualpath").to(DEVICE)
    inputs = {key: value.to(DEVICE) for key, value in MODELS[name](load).items()}
    with dualpath.cross_check(), dispatch.watching(lambda op, _: seen.append(op.name)):
        hidden = model(**inputs).last_hidden_state
        hidden.backward(torch.randn_like(hidden))
    assert sum(op.endswith("backward") for op in seen) == len(seen) / 2 >= 12
