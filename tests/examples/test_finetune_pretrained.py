"""The fine-tuning example learns its facts, just as it does on sdpa."""

import pytest

from tests.support import DEVICE, hub
from tests.support.models import attention_calls

# isort: split
from examples import finetune_pretrained


@pytest.mark.parametrize("steps", [2, pytest.param(8, marks=pytest.mark.exhaustive)])
def test_losses_and_tokens_agree_with_sdpa(steps):
    hub.fetch(finetune_pretrained.MODEL)
    with attention_calls() as calls:
        theirs = finetune_pretrained.run("sdpa", steps=steps, device=DEVICE.type)
        assert not calls
        ours = finetune_pretrained.run("dualpath", steps=steps, device=DEVICE.type)
        assert len(calls) == 30 * (steps + 4)
    assert ours.losses == pytest.approx(theirs.losses, abs=0.05)
    assert ours.losses[-1] < ours.losses[0] / 2
    assert ours.tokens == theirs.tokens
    if steps == 8:
        assert all(map(str.startswith, finetune_pretrained.FACTS.values(), ours.texts))
