"""Whole runs: what the folder holds, resuming, and what it refuses."""

import gzip
import json
import shutil

import jax
import numpy as np
import pytest
from orbax.checkpoint import v1 as ocp
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from decab_jax.errors import DivergedError, InputError
from decab_jax.experiment import prepare
from decab_jax.run import train
from decab_jax.training import run_folder
from decab_jax.training.metrics_log import MetricsLog
from decab_jax.training.state import init_state


def run(config, folder):
    return train(config, folder, jax.devices()[:1])


def log_lines(folder, split):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["split"] == split]


def checkpoint(folder, step):
    return ocp.load(folder / "checkpoints" / str(step))


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture(scope="module")
def unbroken(tiny_config, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, run(tiny_config(), folder)


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken[0], tmp_path / "run")


def test_results_describe_the_last_and_the_best_step(unbroken):
    folder, results = unbroken
    assert json.loads((folder / "results.json").read_text()) == results
    assert (results["method"], results["step"], results["ood_count"]) == ("decab+lla", 6, 20)
    assert (results["labeled_counts"], results["unlabeled_counts"]) == ([6, 20, 4, 11], [10, 30, 6, 17])
    assert results["balanced_accuracy"] == pytest.approx(np.mean(results["per_class"]))
    assert results["accuracy"] == pytest.approx(np.average(results["per_class"], weights=[5, 6, 7, 8]))
    assert (results["head"], results["medium"]) == (results["per_class"][1], results["per_class"][3])
    best = max(log_lines(folder, "validation"), key=lambda line: line["balanced_accuracy"])
    assert results["best_on_validation"]["step"] == best["step"]
    assert not log_lines(folder, "test")


def test_the_log_has_losses_and_diagnostics_and_tensorboard_agrees(unbroken):
    lines = log_lines(unbroken[0], "train")
    assert [line["step"] for line in lines] == [2, 3, 4, 6]
    last = lines[-1]
    terms = last["loss_labeled"] + last["loss_unlabeled"] + 0.2 * last["loss_contrastive"] + last["loss_lla"]
    assert last["loss"] == pytest.approx(terms, rel=1e-5)
    assert sum(last["accepted_per_class"]) == pytest.approx(2 * 16 * last["acceptance"] / 100)
    assert sum(last["lla_prior"]) == pytest.approx(1)
    assert last["lla_prior"] != lines[0]["lla_prior"]

    board = EventAccumulator(str(unbroken[0] / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx([x["loss"] for x in lines])
    assert board.Scalars("train_lla_prior/2")[-1].value == pytest.approx(last["lla_prior"][2])


def test_the_folder_records_the_resolved_config_and_the_split(unbroken, sources):
    record = json.loads((unbroken[0] / "config.json").read_text())
    assert (record["lla"]["delta"], record["optimizer"]["weight_decay"]) == (0.1, 0.04)
    assert record["versions"]["jax"] == jax.__version__
    labels = np.load(sources["train"])["label"][np.load(unbroken[0] / "split.npz")["labeled"]]
    assert np.bincount(labels).tolist() == unbroken[1]["labeled_counts"]


def test_profiling_writes_a_trace_of_the_step_and_leaves_the_run_alone(tiny_config, unbroken, tmp_path):
    run(tiny_config(fields={"profile_steps": 2}), tmp_path)
    (trace,) = (tmp_path / "profile").rglob("perfetto_trace.json.gz")
    assert b"jit_train_steps" in gzip.decompress(trace.read_bytes())
    assert (tmp_path / "metrics.jsonl").read_text() == (unbroken[0] / "metrics.jsonl").read_text()


@pytest.mark.parametrize("stop", [2, 4], ids=["before any checkpoint", "after a checkpoint"])
def test_a_resumed_run_equals_an_unbroken_one(tiny_config, unbroken, tmp_path, monkeypatch, capsys, stop):
    write = MetricsLog.write

    def write_then_stop(log, step, *line):
        write(log, step, *line)
        if step == stop:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(MetricsLog, "write", write_then_stop)
        run(tiny_config(), tmp_path)
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "spl')
    results = run(tiny_config(), tmp_path)

    folder, expected = unbroken
    assert ("Resuming from step 3" in capsys.readouterr().out) == (stop > 3)
    assert results | {"steps_per_second": 0} == expected | {"steps_per_second": 0}
    assert (tmp_path / "metrics.jsonl").read_text() == (folder / "metrics.jsonl").read_text()
    for part in ("state", "best"):
        jax.tree.map(
            np.testing.assert_array_equal, checkpoint(tmp_path, 6)[part], checkpoint(folder, 6)[part]
        )


def test_the_best_snapshot_is_the_average_at_its_own_step(unbroken):
    folder, results = unbroken
    best = checkpoint(folder, 6)["best"]
    then = checkpoint(folder, results["best_on_validation"]["step"])["state"]
    jax.tree.map(np.testing.assert_array_equal, best["snapshot"]["weights"], then["average"])


def test_a_finished_run_gives_its_results_again(tiny_config, unbroken, finished):
    assert run(tiny_config(fields={"log_every": 5}), finished) == unbroken[1]
    for name in ("metrics.jsonl", "config.json"):
        assert (finished / name).read_text() == (unbroken[0] / name).read_text()


def test_a_run_can_be_extended_on_other_devices_from_moved_data(
    tiny_config, sources, finished, tmp_path, capsys
):
    moved = shutil.copy(sources["train"], tmp_path / "moved.npz")
    config = tiny_config(fields={"steps": 8, "log_every": 1, "data.train": str(moved)})
    assert train(config, finished, jax.devices("cpu"))["step"] == 8
    assert [line["step"] for line in log_lines(finished, "train")] == [2, 3, 4, 6, 7, 8]
    assert "now to 8 steps rather than 6" in capsys.readouterr().out
    kept, new = (json.loads((finished / name).read_text()) for name in ("results-6.json", "results.json"))
    assert (kept["step"], new["step"]) == (6, 8)


def test_defaults_follow_a_new_length_and_other_changes_are_still_refused(tiny_config, tmp_path, monkeypatch):
    monkeypatch.setattr("decab_jax.config.tables._RECIPE_STEPS", 2)
    unset = {"optimizer.name": None, "optimizer.learning_rate": None, "batch_scale": 2}

    def rate_after(fields):
        train(tiny_config("balance", unset | fields), tmp_path, jax.devices("cpu"))
        optimizer = json.loads((tmp_path / "config.json").read_text())["optimizer"]
        assert optimizer["name"] == "muon"
        return optimizer["learning_rate"]

    assert rate_after({"steps": 8}) == pytest.approx(0.01 * 2**0.5)
    with pytest.raises(
        InputError, match=r"another run \(optimizer.weight_decay was [\d.]+ and is now [\d.]+\)"
    ):
        rate_after({"steps": 32, "optimizer.weight_decay": 0.5})
    assert rate_after({"steps": 32}) == pytest.approx(0.005 * 2**0.5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"optimizer.learning_rate": 0.1}, "optimizer.learning_rate was 0.002 and is now 0.1"),
        ({"method": "decab"}, "method was 'decab.lla' and is now 'decab'"),
        ({"data.ood": ""}, "the images or labels differ"),
        ({"steps": 4}, "already at step 6"),
    ],
)
def test_another_run_is_refused_and_the_folder_is_untouched(tiny_config, finished, fields, message):
    before = files(finished)
    with pytest.raises(InputError, match=message):
        run(tiny_config(fields=fields), finished)
    assert files(finished) == before


def test_results_outlive_their_checkpoints(tiny_config, finished):
    shutil.rmtree(finished / "checkpoints")
    with pytest.raises(InputError, match="finished run"):
        run(tiny_config(), finished)


@pytest.mark.parametrize("name", ["config.json", "results.json", "checkpoints/model.pt"])
def test_a_folder_with_someone_elses_files_is_refused(tiny_config, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="not a run folder"):
        run(tiny_config(), tmp_path)
    assert files(tmp_path) == {tmp_path / name: b"{}"}


def test_two_runs_cannot_share_a_folder(tiny_config, tmp_path):
    with run_folder.claim(tmp_path), pytest.raises(InputError, match="another process"):
        run(tiny_config(), tmp_path)


def test_divergence_stops_the_run_before_it_is_saved(tiny_config, tmp_path):
    config = tiny_config("supervised", {"optimizer.learning_rate": 1e30})
    with pytest.raises(DivergedError, match="not finite at step"):
        run(config, tmp_path)
    assert not list((tmp_path / "checkpoints").glob("[0-9]*"))


def test_without_validation_or_average_it_learns_and_scores_the_live_weights(tiny_config, tmp_path):
    fields = {"data.validation_per_class": 0, "ema_decay": 0.0, "optimizer.learning_rate": 0.02}
    config = tiny_config(
        "supervised+la", fields | {"log_every": 50, "eval_every": 50, "checkpoint_every": 50}
    )
    config.steps = 100
    results = train(config, tmp_path, jax.devices("cpu"))  # Four devices do not divide its 26 test images.
    assert results["balanced_accuracy"] == 100
    assert "best_on_validation" not in results
    assert [line["step"] for line in log_lines(tmp_path, "test")] == [50, 100]
    assert train(config, tmp_path, jax.devices("cpu")) == results


def test_a_prediction_does_not_depend_on_the_rest_of_its_batch(tiny_config):
    experiment = prepare(tiny_config(), jax.devices()[:1])
    learner, dataset = experiment.learner, experiment.dataset
    state = jax.jit(lambda seed, labels: init_state(learner, seed, labels))(np.uint32(0), dataset.labels)
    predict = jax.jit(learner.predictor)
    alone, together = (predict(learner.snapshot(state), dataset.test_images[:count]) for count in (1, 26))
    np.testing.assert_allclose(alone[0], together[0], atol=1e-5)
