"""The serving example gives the tokens of transformers' greedy `generate`."""

import random

import numpy as np
import pytest
import torch

from tests.support import DEVICE, hub
from tests.support.models import transformers

# isort: split
from examples import serve

TINY = dict(
    vocab_size=96, hidden_size=128, intermediate_size=96, num_hidden_layers=2,
    num_attention_heads=4, num_key_value_heads=2, head_dim=64,
    bos_token_id=None, eos_token_id=None,
)  # fmt: skip
# Prompts span several steps, and requests wait both for a place and for pages that others used.
TIGHT = serve.Limits(tokens=24, requests=3, length=64, pages=6)
SEED = 16  # With these weights, no token is close to a tie.
SHAPES = [(40, 6), (3, 9), (17, 1), (1, 5), (31, 4), (15, 7)]


def tiny_model():
    """Its weights are the same on every machine and in every release of transformers."""
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY))
    rng = np.random.RandomState(SEED)
    for _, weight in sorted(model.named_parameters()):
        if weight.ndim == 2:
            weight.data.copy_(torch.from_numpy(rng.normal(0, 0.1, weight.shape)))
    return model.to(DEVICE).eval()


def greedy(model, prompt, count):
    out = model.generate(
        torch.tensor([prompt], device=DEVICE), max_new_tokens=count, do_sample=False,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    best = torch.cat(out.logits).topk(2).values
    assert (best[:, 0] - best[:, 1]).min() > 0.01, "an FP16 cache could tip so near a tie"
    return out.sequences[0, len(prompt) :].tolist()


def check_a_crowd(server):
    server.caches.fill_(torch.nan)
    rng = random.Random(0)
    requests = [server.add(rng.choices(range(96), k=length), new) for length, new in SHAPES]
    mixed = 0
    while server.waiting or server.running:
        server.step()
        queries = server.staged.cu_seqlens.diff()
        mixed += bool((queries == 1).any() and (queries > 1).any())
    assert mixed > 1
    assert sorted(server.free_pages) == list(range(TIGHT.pages))
    for request in requests:
        assert request.answer == greedy(server.model, request.prompt, request.most_new)


def test_requests_that_share_steps_and_pages_get_their_own_tokens():
    check_a_crowd(serve.Server(tiny_model(), TIGHT, graph=False))


@pytest.mark.gpu
def test_one_graph_serves_every_step(kernel_path):
    server = serve.Server(tiny_model(), TIGHT)
    server.forward = None  # Only the graph can run the model now.
    check_a_crowd(server)


def test_a_pretrained_model_answers_and_stops():
    load = hub.fetch(serve.MODEL)
    tokenizer = load(transformers.AutoTokenizer)
    model = load(transformers.AutoModelForCausalLM, dtype=torch.float32).to(DEVICE)
    server = serve.Server(model, TIGHT._replace(tokens=64), [tokenizer.eos_token_id])
    (prompt,) = serve.chat_prompts(tokenizer, 1)
    request = server.add(prompt, 12)
    server.run()
    assert request.answer == greedy(model, prompt, 12)
    assert request.answer[-1] == tokenizer.eos_token_id
    assert "Paris" in tokenizer.decode(request.answer)


def test_the_command_reports_its_rate(monkeypatch, capsys):
    monkeypatch.setattr(serve, "SIZES", TINY)
    serve.main(["--random", "--requests", "2", "--new-tokens", "3"])
    report = capsys.readouterr().out
    assert "and 6 new tokens" in report and "new tokens a second" in report


@pytest.mark.parametrize(
    ("length", "new", "message"), [(0, 1, "needs a prompt"), (60, 5, "65 tokens doesn't fit")]
)
def test_a_request_that_could_never_finish_is_refused(length, new, message):
    with pytest.raises(ValueError, match=message):
        serve.Server(tiny_model(), TIGHT, graph=False).add([1] * length, new)
