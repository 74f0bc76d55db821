"""The example of the recipes learns with each of them, and follows BF16's losses."""

import json
import math

import pytest

from examples import train_recipes
from examples.train_recipes import MODELS, RUNS, final_loss


@pytest.mark.parametrize("model", MODELS)
def test_every_run_learns(tmp_path, monkeypatch, capsys, model):
    monkeypatch.setattr(train_recipes, "Config", lambda: train_recipes.TINY)
    train_recipes.main(["--model", model, "--steps", "8", "--json", str(tmp_path / "losses.json")])
    curves = json.loads((tmp_path / "losses.json").read_text())["losses"][model]
    assert list(curves) == list(RUNS) and len({tuple(x) for x in curves.values()}) == len(RUNS)
    for name, run in RUNS.items():
        loss = final_loss(curves[name])
        assert loss < 0.9 * math.log(train_recipes.BYTES)
        if run.recipe:
            assert loss == pytest.approx(final_loss(curves[run.baseline]), rel=0.03)
    assert capsys.readouterr().out.count("loss") == len(RUNS)


def test_it_plots(tmp_path):
    pytest.importorskip("matplotlib", reason="the plot needs matplotlib")
    curves = {run: [3.0 - 0.01 * step for step in range(90)] for run in RUNS}
    train_recipes.plot(dict.fromkeys(MODELS, curves), "title", tmp_path / "losses.svg")
    assert all(run in (tmp_path / "losses.svg").read_text() for run in RUNS)


def test_a_bad_width_is_named(capsys):
    with pytest.raises(SystemExit):
        train_recipes.main(["--width", "100"])
    assert "multiple of 64" in capsys.readouterr().err


def test_a_destination_is_checked_before_training(tmp_path, capsys):
    with pytest.raises(SystemExit):
        train_recipes.main(["--json", str(tmp_path / "absent" / "losses.json")])
    assert "not a folder" in capsys.readouterr().err
