"""The vLLM backend under vLLM's own selector, layers and cache layouts, on CPU tensors."""

import pickle
import re

import numpy as np
import pytest
import torch

import dualpath
from dualpath import dispatch
from dualpath.integrations.vllm import register
from dualpath.runtime import records
from tests.support import ROOT, Batch, assert_same, back_to_back, ints, largest_error
from tests.support import vllm_steps as steps
from tests.support.vllm_layers import NAME, bind_cache, common, engine, forward
from tests.support.vllm_steps import CASES, HEADS, SCALE, STEPS, TOKENS, LatentReplay, Replay

# isort: split
from vllm import plugins
from vllm.model_executor.layers import attention as layers
from vllm.v1.attention.backends import registry


def calls_of(function):
    """The result, and each op's arguments: every option, and where each tensor's elements lie."""

    def layout(_, x):
        strides = [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]
        values = None if x.itemsize < 4 else x.tolist()
        return x.dtype, tuple(x.shape), tuple(strides), x.storage_offset(), values

    calls = []
    with dispatch.watching(
        lambda op, call: calls.append(records.replace(call, torch.Tensor, layout))
    ):
        return function(), calls


def attention_layer(config, case, kind=layers.Attention, **options):
    given = steps.settings(case)
    layer = kind(
        HEADS, case.sizes[0], SCALE, num_kv_heads=case.heads, alibi_slopes=given.alibi_slopes,
        cache_config=config.cache_config, prefix=NAME, **options,
    )  # fmt: skip
    layer.process_weights_after_loading()
    layer._k_scale, layer._v_scale = given._k_scale, given._v_scale
    return layer, bind_cache(config, layer, case.layout)


def mla_layer(config, weight, **options):
    class Projection(torch.nn.Module):
        quant_method = None

        def forward(self, x):
            return x @ self.weight.T, None

    projection = Projection()
    projection.weight = torch.nn.Parameter(weight, requires_grad=False)
    layer = layers.MLAAttention(
        HEADS, SCALE, steps.NOPE, steps.ROPE, steps.VALUE, None, steps.LATENT, projection,
        cache_config=config.cache_config, prefix=NAME, **options,
    )  # fmt: skip
    layer.process_weights_after_loading()
    return layer, bind_cache(config, layer, steps.MLA.layout)


@pytest.mark.parametrize("name", CASES)
def test_a_decoder_is_right_and_makes_the_calls_that_are_replayed(name):
    case, replay = CASES[name], Replay(CASES[name])
    with engine(case.cache_dtype) as config:
        layer, builder = attention_layer(
            config, case, logits_soft_cap=case.softcap, per_layer_sliding_window=case.window,
            head_size_v=case.sizes[1], sinks=replay.layer.sinks,
        )  # fmt: skip
        operands = replay.buffers.operands()
        assert not forward(config, layer, None, *operands).any()  # This is vLLM's profiling run.
        step = builder.build_for_cudagraph_capture(common(replay.buffers, causal=case.causal))
        for counts in STEPS:  # As in a graph, the step is built once and only the buffers change.
            replay.buffers.advance(counts)
            out, calls = calls_of(lambda: forward(config, layer, step, *operands))
            replay.verify(out)
            assert len(calls) == 2 and calls == calls_of(replay.run)[1]


def test_mla_makes_the_calls_that_are_replayed():
    replay = LatentReplay()
    with engine(mla=True) as config:
        layer, builder = mla_layer(config, replay.weight)
        for counts in STEPS:
            replay.buffers.advance(counts)
            step = builder.build_for_cudagraph_capture(common(replay.buffers))
            arguments = config, layer, step, *replay.operands(), (TOKENS, HEADS * steps.VALUE)
            _, calls = calls_of(lambda given=arguments: forward(*given))
            assert len(calls) == 2 and calls == calls_of(replay.run)[1]


def test_mla_equals_the_unabsorbed_model_and_runs_new_prompts_unabsorbed():
    replay, absorbed = LatentReplay(), []
    buffers, weight = replay.buffers, replay.weight
    with engine(mla=True) as config:
        layer, builder = mla_layer(config, weight)
        for counts in [(0, 70, 0), (21, 1, 0), (1, 9, 70), (1, 1, 1), (66, 0, 0)]:
            buffers.advance(counts)
            step, (q, *new) = builder.build(0, common(buffers)), replay.operands()
            absorbed.append(step.num_decode_tokens)
            out = forward(config, layer, step, q, *new, (TOKENS, HEADS * steps.VALUE))

            def unabsorbed(dtype, q=q):
                _, latent, k_rope = (x.to(dtype) for x in buffers.all_tokens())
                k, v = (latent @ weight.to(dtype).T).unflatten(1, (HEADS, -1)).chunk(2, -1)
                k = torch.cat([k, k_rope[:, None].expand(-1, HEADS, -1)], -1)
                return buffers.batch(q, k, v).oracle(dtype, scale=SCALE, causal=True)[0].flatten(1)

            out, exact, plain = (
                x[: sum(counts)] for x in (out, unabsorbed(torch.float64), unabsorbed(steps.DTYPE))
            )
            assert largest_error(out, exact) <= 2 * largest_error(plain, exact)
    assert absorbed == [0, TOKENS, 10, TOKENS, TOKENS]


@pytest.mark.parametrize("window", [None, 5])
def test_an_encoder_sees_both_ways_and_has_no_cache(window):
    replay = Replay(steps.Case(window=window, causal=False, alibi=True))
    with engine() as config:
        layer, builder = attention_layer(
            config, replay.case, layers.EncoderOnlyAttention, per_layer_sliding_window=window
        )
        replay.buffers.advance(STEPS[0])
        step = builder.build(0, common(replay.buffers))
        replay.verify(forward(config, layer, step, *replay.buffers.operands()))


def test_cross_attention_caches_the_encoder_once():
    replay, lengths = Replay(steps.Case()), [19, 33, 0, 0, 0]
    buffers, (k, v) = replay.buffers, steps.normal(3, 2, sum(lengths), 2, 128)
    encoder = dict(encoder_seq_lens=ints(lengths), encoder_seq_lens_cpu=np.array(lengths))
    with engine() as config:
        layer, builder = attention_layer(config, replay.case, layers.CrossAttention)
        for counts, new in (((3, 2, 0), (k, v)), ((1, 1, 0), (None, None))):
            buffers.advance(counts)
            step, q = builder.build(0, common(buffers, **encoder)), buffers.operands()[0]
            out = forward(config, layer, step, q, *new)
            spans = back_to_back(buffers.queries), back_to_back(lengths[:2])
            steps.assert_accurate(
                out, Batch(q.unflatten(1, (HEADS, -1)), k, v, *spans), scale=SCALE
            )


def test_chunked_attention_with_padded_tokens_and_another_block_table(monkeypatch):
    monkeypatch.setattr("vllm.utils.torch_utils.PIN_MEMORY", False)
    monkeypatch.setattr("vllm.v1.attention.backends.utils.PIN_MEMORY", False)
    replay = Replay(steps.Case())
    buffers = replay.buffers
    with engine() as config:
        layer, builder = attention_layer(
            config, replay.case, layers.ChunkedLocalAttention, attention_chunk_size=32
        )
        for counts in STEPS:
            buffers.advance(counts)
            batch = common(buffers).unpadded(sum(counts), len(buffers.queries))
            other = builder.build(0, batch.replace(block_table_tensor=0 * batch.block_table_tensor))
            step = builder.update_block_table(other, batch.block_table_tensor, batch.slot_mapping)
            out = forward(config, layer, step, *buffers.operands())
            ends = zip(buffers.queries, map(len, buffers.contexts), strict=True)
            ranges = ints([[i // 32 * 32, end] for n, end in ends for i in range(end - n, end)])
            q, (_, k, v) = replay.heads(buffers.operands())[0], replay.heads(buffers.all_tokens())
            options = dict(scale=SCALE, causal=True, key_ranges=ranges)
            steps.assert_accurate(out, buffers.batch(q, k, v), **options)


def test_a_layer_that_shares_a_cache_reads_it_and_writes_nothing():
    replay = Replay(steps.Case())
    with engine() as config:
        first, builder = attention_layer(config, replay.case)
        replay.buffers.advance(STEPS[0])
        step, (q, k, v) = builder.build(0, common(replay.buffers)), replay.buffers.operands()
        expected = forward(config, first, step, q, k, v)[: sum(STEPS[0])]
        known = config.compilation_config.static_forward_context
        known["model.layers.0.attn"] = known.pop(NAME)
        second, _ = attention_layer(
            config, replay.case, kv_sharing_target_layer_name="model.layers.0.attn"
        )
        second.bind_kv_cache(first.kv_cache)
        assert_same(forward(config, second, step, q, -k, -v)[: len(expected)], expected)


def test_batch_invariance_asks_for_deterministic_calls(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    replay = Replay(steps.Case())
    with engine() as config:
        layer, builder = attention_layer(config, replay.case)
        replay.buffers.advance(STEPS[0])
        step = builder.build(0, common(replay.buffers))
        _, calls = calls_of(lambda: forward(config, layer, step, *replay.buffers.operands()))
    assert calls[1].deterministic
    with engine(mla=True) as config, pytest.raises(ValueError, match="batch invariance not"):
        mla_layer(config, LatentReplay().weight)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({"cache_dtype": "fp8_per_token_head"}, {}, "kv_cache_dtype not supported"),
        ({"is_mm_prefix_lm": True}, {}, "multimodal token full attention not supported"),
        ({"rswa_window": 8}, {}, "R-SWA not supported"),
        ({}, {"use_alibi_sqrt": True}, "use_alibi_sqrt is not supported"),
        ({}, {"layer_idx": 3}, "does not implement layer_idx"),
        ({"mla": True, "cache_dtype": "fp8"}, {}, "kv_cache_dtype not supported"),
        ({"mla": True}, {"use_sparse": True}, "sparse not supported"),
        ({"mla": True}, {"sliding_window": 8}, "sliding window not supported"),
    ],
)
def test_what_it_lacks_is_refused_when_the_layer_is_built(model, options, message):
    weight = LatentReplay().weight
    with engine(**model) as config, pytest.raises((ValueError, RuntimeError), match=message):
        if "mla" in model:
            mla_layer(config, weight, **options)
        else:
            attention_layer(config, steps.Case(), **options)


def test_what_it_lacks_in_a_step_is_refused():
    replay = Replay(steps.Case())
    replay.buffers.advance(STEPS[0])
    with engine() as config:
        layer, builder = attention_layer(config, replay.case)
        with pytest.raises(dualpath.UnsupportedError, match="a causal flag for each request"):
            builder.build(0, common(replay.buffers, causal=ints([1, 0, 1, 1, 1])))
        with pytest.raises(dualpath.UnsupportedError, match="does not implement output_scale"):
            layer.impl.forward(layer, *[None] * 6, output_scale=torch.ones(()))
    with engine(mla=True) as config:
        step = mla_layer(config, LatentReplay().weight)[1].build(0, common(replay.buffers))
        with pytest.raises(dualpath.UnsupportedError, match="a model's own MLA prefill"):
            _ = step.prefill


def test_vllm_loads_the_entry_point(monkeypatch, tmp_path):
    declared = r'\[project.entry-points."(vllm.general_plugins)"\]\n(\w+) = "(.*)"'
    group, name, target = re.search(declared, (ROOT / "pyproject.toml").read_text()).groups()
    (found := tmp_path / "plugin-0.dist-info").mkdir()
    (found / "METADATA").write_text("Name: plugin\nVersion: 0\n")
    (found / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("VLLM_PLUGINS", name)
    monkeypatch.setattr(plugins, "plugins_loaded", False)
    monkeypatch.setattr(registry, "_ATTN_OVERRIDES", {})
    plugins.load_general_plugins()
    backend = registry.AttentionBackendEnum.CUSTOM.get_class()
    assert backend.__module__.startswith("dualpath.") and not backend.is_mla()
    assert pickle.loads(pickle.dumps(backend)) is backend


def test_another_plugins_backend_is_left_alone(monkeypatch):
    custom = registry.AttentionBackendEnum.CUSTOM
    monkeypatch.setattr(registry, "_ATTN_OVERRIDES", {custom: "other.Backend"})
    with pytest.warns(UserWarning, match=r"already other\.Backend"):
        register()
    assert custom.get_path() == "other.Backend"
