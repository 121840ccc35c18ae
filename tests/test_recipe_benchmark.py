"""The comparison of our recipe with the published methods."""

import json

import pytest
from scripted import make_task

from benchmarks import recipe
from decab_jax.config import load_config
from decab_jax.config.settings import resolve


def settings(trial):
    config = load_config(trial.config, [f"--config.{x}" for x in ("data.train=x", *trial.fields)])
    return resolve(config, make_task((9, 1), steps=resolve(config).run.steps))


@pytest.mark.parametrize("suite", ["ablation", "full", "full-ablation"])
def test_every_trial_has_settings_of_its_own(suite):
    trials = [trial for trial in recipe.SUITES[suite]() if trial.seed == 7]
    assert len({json.dumps(settings(trial).to_dict()) for trial in trials}) == len(trials)


def test_no_rival_gets_less_arithmetic():
    passes = {}
    for trial in [trial for trial in recipe.laptop() if trial[:3:2] == ("matched", 7)]:
        found = settings(trial)
        run = found.run
        task = make_task((9, 1), labeled_batch=run.labeled_batch, unlabeled_batch=run.unlabeled_batch)
        views = sum(x.size * sum(x.views.values()) for x in found.base.streams(task).values())
        passes[trial.name] = run.steps * (views - 2 / 3 * run.unlabeled_batch * (trial.name == recipe.OURS))
    assert passes.pop(recipe.RETUNED) == pytest.approx(passes[recipe.OURS], rel=0.001)
    assert passes.pop(recipe.OURS) == pytest.approx(0.93 * 256_000, rel=0.01)
    assert list(passes.values()) == pytest.approx([256_000] * 5, rel=0.001)


def test_it_skips_what_is_recorded_and_stops_when_time_is_up(tmp_path, capsys):
    done = {"setting": "matched", "name": "balance", "seed": 7, "balanced_accuracy": 12.3}
    (tmp_path / "record.json").write_text(json.dumps({"overrides": [], "results": [done]}))
    places = ["--output", tmp_path / "record.json", "--runs", tmp_path, "--data", tmp_path]
    recipe.main(["full", "--minutes", "0", *map(str, places)])
    said = capsys.readouterr().out
    assert "Out of time" in said
    assert "| balance | 12.3 |" in said
