"""moe in CUDA graphs, on streams, at large sizes and under the sanitizer."""

import math

import pytest
import torch

import dualpath
from dualpath import MXFP4
from tests.support import DEVICE, assert_same, capture, no_synchronisation, sanitize
from tests.support.guarded_memory import guarded
from tests.support.moe import GPT_OSS, ROUTINGS, Layer

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("tokens", "weights"), [(3, MXFP4()), (3, "rows"), (2500, "rows")], ids=str
)
def test_replay_follows_new_routing(kernel_path, tokens, weights):
    layer = Layer.of(tokens, 2, 8, 256, 128, weights, **GPT_OSS)
    graph, out = capture(layer.run)
    for ids in ROUTINGS:
        layer.reroute(ids)
        out.fill_(math.nan)
        graph.replay()
        layer.verify(out)


def test_replay_of_both_passes(kernel_path):
    # Among so many sums, one may round either way at a clamp's limit, where the gradient jumps.
    layer = Layer.of(2500, 2, 8, 256, 128, **GPT_OSS | {"limit": 100.0})
    dout = layer.upstream()
    graph, (out, gradients) = capture(lambda: layer.gradients(dout))
    for ids in ROUTINGS:
        layer.reroute(ids)
        graph.replay()
        layer.verify(out)
        layer.verify_gradients(gradients, dout)


def test_two_streams_at_once(kernel_path):
    layers = [Layer.of(tokens, 4, 16, 512, 256) for tokens in (3, 5, 1200, 1500)]
    expected, results = [layer.run() for layer in layers], []
    streams = [torch.cuda.Stream() for _ in layers]
    torch.cuda.synchronize()
    for _ in range(20):
        for layer, stream in zip(layers, streams, strict=True):
            with torch.cuda.stream(stream):
                results.append(layer.run())
    torch.cuda.synchronize()
    assert_same(results, expected * 20)


@pytest.mark.parametrize("tokens", [3, 2500])
def test_nothing_synchronises(kernel_path, tokens):
    layer = Layer.of(tokens, 2, 8, 256, 128, **GPT_OSS)
    dout = layer.upstream()
    with no_synchronisation():
        _, gradients = layer.gradients(dout)
    layer.verify_gradients(gradients, dout)


def test_no_permuted_copy_of_the_tokens_exists(kernel_path):
    """One buffer has a row of H for each choice, for its result. A copy of x would be a second."""
    layer = Layer.of(4096, 8, 16, 2048, 64, ids="uniform")
    dout, permuted = layer.upstream(), 8 * layer.given["x"].nbytes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    layer.gradients(dout)
    assert torch.cuda.max_memory_allocated() - before < 1.75 * permuted


@pytest.mark.huge
@pytest.mark.usefixtures("gigabytes")
def test_offsets_past_2_to_the_31(kernel_path):
    """In the tokens, the preactivation and every buffer of rows."""
    small, tokens = Layer.of(200, 1, 2, 1024, 1024, ids="one"), 2**21 + 300
    dout = small.upstream()

    def at_the_end(rows):
        whole = rows.new_zeros(tokens, rows.shape[1])
        whole[-len(rows) :] = rows
        return whole

    by_token = {x: at_the_end(small.given[x]) for x in ("x", "expert_ids", "expert_weights")}
    out, gradients = Layer(small.given | by_token, {}, {}).gradients(at_the_end(dout))
    small.verify(out[-200:])
    ends = {name: x[-200:] if name in by_token else x for name, x in gradients.items()}
    small.verify_gradients(ends, dout)


def test_80000_experts():
    ids = torch.randint(60, (3000, 2), device=DEVICE) * 1355
    with dualpath.force("triton"):
        Layer.of(3000, 2, 80_000, 16, 8, ids=ids).check_gradients()


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("tokens", [3, 150])
def test_nothing_is_read_outside_the_tensors(kernel_path, tokens, at_end):
    layer = Layer.of(tokens, 2, 3, 40, 24, biases=torch.bfloat16)
    layer.given = {name: guarded(x, at_end) for name, x in layer.given.items()}
    dout = guarded(layer.upstream(), at_end)
    out, gradients = layer.gradients(dout)
    layer.verify(out)
    layer.verify_gradients(gradients, dout)


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.exhaustive
def test_sanitizer(kernel_path, tool):
    sanitize(tool, "moe", kernel_path)


@pytest.mark.parametrize(("weights", "interleave"), [("rows", None), ("columns", 1)])
def test_many_full_tiles(kernel_path, weights, interleave):
    Layer.of(3000, 2, 3, 520, 712, weights, interleave=interleave).check_gradients()
