"""A catalogue of faults that kernels can have. Debug mode and `dualpath compare` must see each.

Each kernel feature has one here.
"""

import math

import pytest
import torch

import dualpath
from dualpath.cli import sweep
from dualpath.reference import attention as reference
from dualpath.runtime import registry
from dualpath.specs import attention_metadata
from tests.support import DEVICE, HAS_GPU, Batch, ints
from tests.support.faults import (
    as_bytes,
    lost_output_tile,
    plant_fault,
    rolled,
    scaled,
    stale_tail,
    swapped,
    swapped_output,
    with_call,
    with_forward,
    with_outputs,
)


def without_values(call, lost):
    """`lost(sequence)` are the keys whose values are left out. The LSE stays right."""
    v = call.v.clone()
    for sequence in reference.sequences(call):
        rows = reference._key_rows(call, sequence)
        values = as_bytes(v)[rows]
        values[lost(sequence)] = 0
        as_bytes(v)[rows] = values
    return call._replace(v=v)


def second_tile(sequence):
    return slice(64, 128)


def last_split(sequence):
    is_split = sequence.queries <= 4 and sequence.keys >= 2 * attention_metadata.SHORTEST_SPLIT
    return slice(sequence.keys - is_split * (sequence.keys // 32), sequence.keys)


def one_more_key(call):
    return call._replace(causal=False, window=(call.window[0], 1)) if call.causal else call


def one_key_fewer(call):
    left, right = call.window
    return call._replace(window=(left - 1, right)) if left else call


def one_key_fewer_in_range(call):
    ranges = call.key_ranges
    return call if ranges is None else call._replace(key_ranges=ranges + ints([1, 0]))


def slopes_a_tenth_steeper(call):
    slopes = call.alibi_slopes
    return call if slopes is None else call._replace(alibi_slopes=1.1 * slopes)


def wrong_page(call):
    if call.page_table is None:
        return call
    table = call.page_table.clone()
    table[0, 1] = table[0, 0]
    return call._replace(page_table=table)


def without_last_keys(call):
    lengths = call.seqlens_k
    return call if lengths is None else call._replace(seqlens_k=lengths - lengths // 32)


def offsets_off_by_one(call):
    return call._replace(offsets=(call.offsets - 1).clamp(min=0))


def lost_step(name):
    def change(call):
        x = getattr(call, name).clone()
        as_bytes(x)[:32, :32] = 0
        return call._replace(**{name: x})

    return with_call(change)


def moved_border(call):
    sizes = call.group_sizes
    return call if sizes is None else call._replace(group_sizes=sizes.roll(1))


def lost_part(call):
    return call._replace(lses=(*call.lses[:-1], torch.full_like(call.lses[-1], -math.inf)))


def in_projection(name, field, axis=0):
    """Each entry of one of a projection's tensors gets its neighbour's value."""

    def change(call):
        projection = getattr(call, name)
        wrong = rolled(getattr(projection, field), axis)
        return call._replace(**{name: projection._replace(**{field: wrong})})

    return change


def with_activation(**fields):
    return lambda call: call._replace(activation=call.activation._replace(**fields))


def without_a_choice(call):
    """The busiest expert's last row has a weight of 0."""
    weights = call.expert_weights.clone()
    weights[tuple((call.expert_ids == 0).nonzero()[-1:].T)] = 0
    return call._replace(expert_weights=weights)


def without_a_step(call):
    weights = call.down.weights.clone()
    as_bytes(weights)[0, :32, :16] = 0
    return call._replace(down=call.down._replace(weights=weights))


def with_foreign_ids_clamped(call):
    ids, weights = call.expert_ids.clamp(0, call.experts - 1), call.expert_weights.nan_to_num(0.5)
    return call._replace(expert_ids=ids, expert_weights=weights)


OPTIONS = {
    "causal mask off by one": one_more_key,
    "window off by one": one_key_fewer,
    "key range off by one": one_key_fewer_in_range,
    "slopes a tenth steeper": slopes_a_tenth_steeper,
    "wrong seed": lambda call: call._replace(rng_state=rolled(call.rng_state, 0)),
    "1% more dropout": lambda call: call._replace(dropout=call.dropout and call.dropout + 0.01),
    "lost tile": lambda call: without_values(call, second_tile),
}
ATTENTION = {name: with_call(change) for name, change in OPTIONS.items()} | {
    "lost split": with_call(lambda call: without_values(call, last_split)),
    "swapped block scale": swapped("k_descale", -1),
    "stale tail": stale_tail("out"),
    "stale LSE": stale_tail("lse"),
    "output 5% too large": scaled("out"),
    "amax 5% too large": scaled("amax"),
}
ATTENTION_BACKWARD = {name: with_forward(change) for name, change in OPTIONS.items()} | {
    **{f"{name} 5% too large": scaled(name) for name in ("dq", "dk", "dv", "dsinks")},
    "stale tail of dq": stale_tail("dq"),
    "stale tail of dv": stale_tail("dv"),
}
QUANTIZED = {
    "lost tile": lost_output_tile("rowwise_data"),
    "swapped scale": swapped_output("rowwise_scales"),
    "swapped columnwise scale": swapped_output("columnwise_scales", -1),
    "stale tail": stale_tail("rowwise_scales"),
}
PLAIN = {"lost tile of values": lost_output_tile("values"), "stale row": stale_tail("values")}
PLAIN |= {"values 5% too large": scaled("values")}
GEMM = {
    "offset off by one": with_call(offsets_off_by_one),
    "lost tile": lost_output_tile("out"),
    "stale tail": stale_tail("out"),
    "5% too large": scaled("out"),
}
LAYER = {
    "lost choice": without_a_choice,
    "lost step": without_a_step,
    "foreign ids clamped": with_foreign_ids_clamped,
    "routing weights 2% too large": lambda x: x._replace(expert_weights=x.expert_weights * 1.02),
    "wrong up expert": in_projection("up", "weights"),
    "wrong down expert": in_projection("down", "weights"),
    "another expert's down bias": in_projection("down", "bias"),
    "gate layout ignored": with_activation(interleave=0),
    "clamp dropped": with_activation(limit=1e4),
    "wrong alpha": with_activation(alpha=1.6),
}
LAYER_GRADIENTS = ("dx", "dup", "ddown", "dexpert_weights", "dup_bias", "ddown_bias")
ROTATION = {
    "wrong position": swapped("positions", -1),
    "wrong pairs": with_call(lambda call: call._replace(interleaved=False)),
}
CATALOGUE = {
    "varlen_attention": ATTENTION
    | {
        "wrong page": with_call(wrong_page),
        "swapped sinks": swapped("sinks"),
        "softcap dropped": with_call(lambda call: call._replace(softcap=None)),
        "swapped descale": swapped("v_descale", 1),
    },
    "attention": ATTENTION,
    "varlen_attention_backward": ATTENTION_BACKWARD
    | {"dlse dropped": with_call(lambda call: call._replace(dlse=None))},
    "attention_backward": ATTENTION_BACKWARD,
    "merge_attention": {
        "lost part": with_call(lost_part),
        "stale tail": stale_tail("out"),
        "5% too large": scaled("out"),
    },
    "merge_attention_backward": {
        "lost part": with_forward(lost_part),
        "stale tail": stale_tail("douts"),
        **{f"{name} 5% too large": scaled(name) for name in ("douts", "dlses")},
    },
    "grouped_gemm": GEMM
    | {
        "lost step": lost_step("a"),
        "wrong expert": swapped("weights"),
        "swapped scale": swapped("weight_scales"),
        "swapped activation scale": swapped("a_scales"),
        "another expert's bias": swapped("bias"),
        "gate's amax for up": swapped("amax", -1),
        "another group's amax of a": swapped("a_amax"),
    },
    "grouped_gemm_weight_gradient": GEMM | {"lost step": lost_step("left")},
    "quantized_weight_gradient": {
        **{name: GEMM[name] for name in ("lost tile", "stale tail", "5% too large")},
        **{f"swapped {x}": swapped(x, -1) for x in ("left_scales", "right_scales", "left_amax")},
        "wrong group": with_call(moved_border),
    },
    "moe": {name: with_call(change) for name, change in LAYER.items()}
    | {
        "another expert's up bias": with_call(in_projection("up", "bias")),
        "swapped scale": with_call(in_projection("down", "weight_scales")),
        "rows out of order": swapped_output("preactivation"),
        "stale left-over row": stale_tail("preactivation"),
        "stale tail": stale_tail("out"),
        "2% too large": scaled("out", 1.02),
    },
    "moe_backward": {
        **{name: with_forward(change) for name, change in LAYER.items() if "foreign" not in name},
        **{f"{name} 2% too large": scaled(name, 1.02) for name in LAYER_GRADIENTS},
        **{f"stale tail of {name}": stale_tail(name) for name in LAYER_GRADIENTS},
        "rows out of order": swapped("preactivation"),
    },
    "moe_route": {
        **{f"swapped {x}": swapped(x) for x in ("expert_ids", "expert_weights")},
        **{f"{x} out of order": swapped_output(x) for x in ("offsets", "rows", "tokens")},
    },
    "moe_combine": {
        **{f"swapped {x}": swapped(x) for x in ("rows", "offsets", "row_weights")},
        "2% too large": scaled("out", 1.02),
    },
    "quantize_routed": QUANTIZED
    | PLAIN
    | {f"swapped {x}": swapped(x) for x in ("tokens", "row_weights", "x_scales", "dhidden")}
    | {"wrong group": with_call(moved_border), "dots 1% too large": scaled("dots", 1.01)},
    "quantize": QUANTIZED
    | {"wrong group": with_call(moved_border), "wrong seed": swapped("rng_state")},
    "amax": {"5% too large": scaled("amax"), "wrong group": with_call(moved_border)},
    "fake_quantize": PLAIN,
    "dequantize": PLAIN | {"swapped scale": swapped("scales"), "wrong group": swapped("amax")},
    "activation": QUANTIZED | PLAIN,
    "activation_backward": QUANTIZED | PLAIN | {"dbias 5% too large": scaled("dbias")},
    "gated_activation": QUANTIZED | PLAIN,
    "gated_activation_backward": QUANTIZED | PLAIN,
    "quantize_sequences": {
        "lost tile": lost_output_tile("data"),
        "swapped scale": swapped_output("scales", -1),
        "stale tail": stale_tail("scales"),
    },
    "latent_attention": {
        "wrong page": with_call(wrong_page),
        "swapped rotary features": swapped("k_rope", -1),
        "causal mask dropped": with_call(lambda call: call._replace(causal=False)),
        "lost split": with_call(without_last_keys),
        "stale tail": stale_tail("out"),
        "stale LSE": stale_tail("lse"),
        "output 5% too large": scaled("out"),
    },
    "rotary": ROTATION
    | {
        "wrong direction": with_call(lambda call: call._replace(conjugate=False)),
        "stale tail": stale_tail("out"),
    },
    "append_kv": ROTATION
    | {
        **{f"wrong {x}": swapped(x) for x in ("slots", "seqlens", "page_table", "k_descale")},
        "queries always advance": with_call(lambda call: call._replace(advance_q=True)),
        "stray write": with_outputs(lambda outputs: as_bytes(outputs.v_cache)[-1, -1].zero_()),
        "stale tail of q": stale_tail("q"),
        "stale length": stale_tail("seqlens"),
    },
}


def test_every_op_is_in_the_catalogue():
    assert set(CATALOGUE) == set(registry.OPS)


# The tolerance doesn't depend on the path, so this needs no GPU time by default.
@pytest.mark.offline
@pytest.mark.parametrize(("name", "fault"), [(x, y) for x in CATALOGUE for y in CATALOGUE[x]])
def test_the_fault_is_caught(monkeypatch, name, fault):
    op, path = registry.find(name), "cute" if HAS_GPU else "triton"
    plant_fault(monkeypatch, op, path, CATALOGUE[name][fault])
    cases = (sweep.Case(name, 0, i) for i in range(sweep.CASES_IN_A_ROUND))
    caught = next((x for x in cases if sweep.compare_cases([x], DEVICE)[0].mismatch), None)
    assert caught, "dualpath compare saw no mismatch"
    with dualpath.force(path), dualpath.cross_check(), pytest.raises(dualpath.CrossCheckError):
        op.function(**caught.arguments(DEVICE))


@pytest.mark.offline
@pytest.mark.parametrize("name", CATALOGUE)
def test_the_stand_in_passes_without_a_fault(monkeypatch, name):
    plant_fault(monkeypatch, registry.find(name), "triton", with_call(lambda call: call))
    cases = [sweep.Case(name, 0, i) for i in range(sweep.CASES_IN_A_ROUND)]
    assert not any(result.mismatch for result in sweep.compare_cases(cases, DEVICE))


@pytest.mark.parametrize("keys", [32_768, 131_072])
@pytest.mark.parametrize(
    "fault",
    [
        with_call(lambda call: call._replace(seqlens_k=call.seqlens_k // 32 * 31)),
        with_call(lambda call: call._replace(seqlens_k=call.seqlens_k - 128)),
        scaled("out", 1.1),
    ],
    ids=["a 32nd of the keys", "the last 128 keys", "10% too large"],
)
def test_a_fault_in_a_long_decode_is_caught(monkeypatch, kernel_path, fault, keys):
    batch = Batch.of([1], [keys], heads=(4, 1), dims=(128, 128))
    plant_fault(monkeypatch, registry.find("varlen_attention"), kernel_path, fault)
    with dualpath.cross_check(), pytest.raises(dualpath.CrossCheckError, match="\nout: "):
        dualpath.varlen_attention(*batch.qkv, seqlens_q=ints([1]), seqlens_k=ints([keys]))


def test_a_small_fault_in_a_weight_gradient_over_many_rows_is_caught(monkeypatch, kernel_path):
    op, rows = registry.find("grouped_gemm_weight_gradient"), 131_072
    left, right = torch.randn(2, rows, 32, device=DEVICE).bfloat16()
    plant_fault(monkeypatch, op, kernel_path, scaled("out", 1.02))
    with dualpath.cross_check(), pytest.raises(dualpath.CrossCheckError):
        op.function(left, right, ints([rows]))
