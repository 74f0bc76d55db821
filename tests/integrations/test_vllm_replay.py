"""The vLLM backend on vLLM's arguments and strides, with no vLLM installed."""

import pytest
import torch

import dualpath
from dualpath.integrations._vllm.attention import Attention
from tests.support import capture, python
from tests.support.vllm_steps import CASES, STEPS, LatentReplay, Replay


def check_eagerly(replay):
    for counts in STEPS:
        replay.buffers.advance(counts)
        replay.verify(replay.run())


def check_a_graph(replay):
    """It is captured with no request at all, and must follow the buffers from there."""
    graph, out = capture(replay.run)
    for counts in STEPS:
        replay.buffers.advance(counts)
        out.fill_(torch.nan)
        graph.replay()
        replay.verify(out)


@pytest.mark.parametrize("name", [*CASES, "mla"])
def test_on_the_reference_path(name):
    with dualpath.force("reference"):
        check_eagerly(LatentReplay() if name == "mla" else Replay(CASES[name]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_attention_eagerly_and_from_a_graph(kernel_path, name):
    with torch.inference_mode():
        check_eagerly(Replay(CASES[name]))
    check_a_graph(Replay(CASES[name]))


@pytest.mark.gpu
def test_mla_eagerly_and_from_a_graph(kernel_path):
    with torch.inference_mode():
        check_eagerly(LatentReplay())
    check_a_graph(LatentReplay())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dual_chunk_attention_config": {}}, "does not implement dual_chunk_attention_config;"),
        ({"kv_cache_dtype": "nvfp4"}, "kv_cache_dtype is 'nvfp4'"),
        ({"attn_type": "sparse"}, "attn_type is 'sparse'"),
    ],
)
def test_what_a_layer_lacks_is_named(given, message):
    with pytest.raises(dualpath.UnsupportedError, match=message):
        Attention(4, 64, 0.1, **given)


@pytest.mark.offline
def test_importing_the_plugin_imports_no_vllm():
    job = "import sys; sys.modules['vllm'] = None; import dualpath.integrations.vllm; print('done')"
    assert python("-c", job).stdout == "done\n"
