"""Run folders and exports saved by earlier releases."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from decab_jax import Classifier
from decab_jax.config import load_config
from decab_jax.data.sources import read_source
from decab_jax.data.spec import DataSpec
from decab_jax.errors import InputError
from decab_jax.run import train

SAVED = Path(__file__).parent / "format_1"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAVED / "run", tmp_path / "run")


def reopen(folder):
    return train(load_config(str(SAVED / "config.py")), folder, jax.devices("cpu")[:1])


def test_format_1_opens_and_gives_its_results(folder):
    expected = json.loads((folder / "results.json").read_text())
    (folder / "results.json").unlink()
    results = reopen(folder)
    for name in ("step", "per_class", "labeled_counts", "steps_per_second"):
        assert results[name] == pytest.approx(expected[name])
    assert (folder / "metrics.jsonl").read_text() == (SAVED / "run/metrics.jsonl").read_text()


def test_a_stopped_run_resumes_with_its_unfinished_line_of_the_log(tmp_path):
    folder = shutil.copytree(SAVED / "stopped", tmp_path / "run")
    assert reopen(folder)["step"] == 40
    lines, expected = (
        [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        for run in (folder, SAVED / "run")
    )
    assert [line["step"] for line in lines] == [20, 40, 40]
    assert lines[1]["loss"] == pytest.approx(expected[1]["loss"], rel=0.02)


def test_format_1_can_be_trained_further(folder):
    config = load_config(str(SAVED / "config.py"), ["--config.steps=41"])
    assert train(config, folder, jax.devices("cpu")[:1])["step"] == 41
    assert (folder / "results-40.json").read_text() == (SAVED / "run/results.json").read_text()


def test_a_newer_format_is_refused(folder):
    (folder / "config.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="needs a newer decab_jax"):
        reopen(folder)


@pytest.mark.parametrize("name", ["frozen_dinov2", "tuned_resnet", "wide_resnet"])
def test_an_export_of_format_1_gives_its_predictions(name):
    classifier, saved = Classifier.load(SAVED / "exports" / name), np.load(SAVED / "exports/expected.npz")
    found = np.c_[classifier.predict_proba(saved["images"]), classifier.ood_score(saved["images"])]
    np.testing.assert_allclose(found, saved[name], atol=1e-4)


def test_a_run_without_a_model_predicts_what_it_scored(folder):
    test = read_source(DataSpec(train="sklearn_digits", test="sklearn_digits"), "test")
    accuracy = 100 * Classifier.load(folder).score(test.images, test.labels)
    assert accuracy == pytest.approx(json.loads((folder / "results.json").read_text())["accuracy"])
