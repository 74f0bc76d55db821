"""One model of each kind from the sweep, and that the sweep can see a fault."""

import pytest

from tests.support.models import transformers

# isort: split
from dualpath.integrations._transformers import attention
from tests.integrations.sweep.check import check

pytestmark = pytest.mark.offline

KINDS = {
    "mistral": "runs on dualpath",  # A decoder with a window.
    "roberta": "runs on dualpath",  # An encoder with dropout.
    "bart": "runs on dualpath",
    "vit": "runs on dualpath",
    "whisper": "runs on dualpath",
    "paligemma": "runs on dualpath",  # Prefix-LM.
    "qwen2_vl": "runs on dualpath",  # A tower with a packed branch.
    "cosmos3_edge": "runs on dualpath",  # Positions that repeat within an image.
    "bloom": "stays on its own attention",
    "mamba": "never calls dualpath",
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_matches_eager(kind):
    record = check(kind)
    assert record["verdict"] == KINDS[kind], record
    assert {"padded", "training"} <= record["tests"].keys()
    assert all(x.startswith("matches") for x in record["tests"].values()), record


def test_a_position_bias_falls_back():
    record = check("t5")
    calls_the_interface = hasattr(transformers.models.t5.modeling_t5, "ALL_ATTENTION_FUNCTIONS")
    expected = "falls back" if calls_the_interface else "stays on its own attention"
    assert record["verdict"] == expected, record


def test_ignored_padding_is_caught(monkeypatch):
    right = attention._attend_dense
    monkeypatch.setattr(attention, "_attend_dense", lambda x: right(x._replace(key_ranges=None)))
    assert check("roberta")["tests"]["padded"].startswith("differs")
