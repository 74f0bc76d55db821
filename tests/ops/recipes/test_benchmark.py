"""The benchmark of the recipes runs at small sizes, with its timers replaced."""

import pytest

from benchmarks import recipes, timing
from tests.support import DEVICE

_SMALL = {
    "DEVICE": DEVICE,
    "DENSE": [(32, 64, 128)],
    "MODELS": {"tiny": (2, 2, 64, 64)},
    "LAYERS": 2,
    "TOKENS": 32,
    "WEIGHTS": [(64, 128)],
}


@pytest.mark.parametrize("part", recipes.PARTS)
def test_each_part_checks_and_shows_its_cases(monkeypatch, capsys, part):
    def call_once(functions, **_):
        return {name: float(len(function())) for name, function in functions.items()}

    monkeypatch.setattr(timing, "device_times", call_once)
    monkeypatch.setattr(timing, "captured", lambda function: function)
    monkeypatch.setattr(timing, "_MOST_LAYERS", 4)
    for name, value in _SMALL.items():
        monkeypatch.setattr(recipes, name, value)
    results = list(recipes.PARTS[part](["blockfp8"], {"flops_per_us": 1, "bytes_per_us": 1}))
    assert all(
        x["kept"]["blockfp8"] < x["kept"]["bf16"] for x in results if part in ("linear", "moe")
    )
    recipes.show(part, results, "no card")
    assert "(1.00)" in capsys.readouterr().out
