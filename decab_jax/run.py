"""Trains a config in a run folder, from start or checkpoint to `results.json`."""

import contextlib
import functools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from ml_collections import ConfigDict

from decab_jax.config.settings import resolve_at_length
from decab_jax.data.images import ImageSet
from decab_jax.deploy.folder import write_model
from decab_jax.deploy.model import Model
from decab_jax.deploy.trained import Trained
from decab_jax.evaluation.metrics import no_scores
from decab_jax.experiment import Experiment, prepare
from decab_jax.paths import to_path
from decab_jax.training import cluster, loop, platforms, run_folder
from decab_jax.training.checkpoints import Progress
from decab_jax.training.recorder import Recorder
from decab_jax.training.resuming import open_run
from decab_jax.training.scoring import Scorer
from decab_jax.training.sharding import replicate


def train(
    config: ConfigDict, workdir: str | os.PathLike[str], devices: Sequence[jax.Device] | None = None
) -> dict[str, Any]:
    """Trains in `workdir`, from its latest checkpoint if it has one, and returns the results."""
    return train_model(config, workdir, devices)[0]


def train_model(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    devices: Sequence[jax.Device] | None = None,
    given: Mapping[str, ImageSet] = {},
) -> tuple[dict[str, Any], Model]:
    with cluster.failing_together():
        folder, experiment = to_path(workdir), prepare(config, devices, given)
        run, dataset = experiment.settings.run, experiment.dataset
        learner, mesh = experiment.learner, experiment.mesh
        hardware = {"devices": mesh.size, "kind": mesh.devices[0].device_kind, "dtype": experiment.dtype}
        record = run_folder.make_record(
            experiment.settings.to_dict(), dataset, experiment.encoder_fingerprint, hardware
        )
        record["derived"] = [f"data.{name}" for name in ("mean", "std") if not config.data[name]]
    cluster.require_agreement({**run_folder.essentials(record), "devices": [hardware, experiment.streams]})
    recorder, progress = Recorder(), loop.blank_progress(learner, dataset, mesh)

    with contextlib.ExitStack() as stack:
        with cluster.failing_together():
            if cluster.is_lead():
                print(_describe(experiment), flush=True)
                may_lengthen = learner.predictor.method.timeline.is_plain
                at_length = functools.partial(_at_length, config, experiment) if may_lengthen else None
                opening = open_run(folder, record, dataset.split, progress, at_length)
                recorder, progress = stack.enter_context(opening)
        with cluster.failing_together():
            stepper, (periodic, test) = experiment.stepper(), _scorers(experiment)
        progress = loop.start(learner, dataset, run.seed, cluster.from_lead(progress), mesh)
        if run.profile_steps:
            stepper.profile(progress.state, run.profile_steps, recorder.profile_folder)
            recorder.say(f"Profile of {run.profile_steps} steps: {folder / 'profile'}")
        schedule = loop.Schedule(run.steps, run.log_every, run.eval_every, run.checkpoint_every)
        progress = loop.fit(learner, stepper, progress, schedule, periodic, recorder)
        trained = Trained(experiment, run.steps, jax.device_get(learner.snapshot(progress.state)))
        model, evidence = trained.model(), trained.evidence()
        results = _results(experiment, progress, test, evidence.ood_auroc() if test else None)
        recorder.finish(
            results, evidence.to_bytes(), functools.partial(write_model, model, with_program=False)
        )
    return results, model


def _at_length(config: ConfigDict, experiment: Experiment, steps: int) -> dict[str, Any]:
    """The settings, as recorded, of the same run planned for that many steps."""
    task, on_cpu = experiment.learner.predictor.method.task, platforms.is_cpu(experiment.mesh)
    settings = replace(resolve_at_length(config, task, on_cpu, steps), data=experiment.settings.data)
    return json.loads(json.dumps(settings.to_dict()))


def _describe(experiment: Experiment) -> str:
    mesh, model = experiment.mesh, experiment.settings.model
    return (
        f"{experiment.dataset.summary()}\n{experiment.settings.run.method} "
        f"on {mesh.size} × {mesh.devices[0].device_kind} in {experiment.dtype}"
        + (f", with {model.pretrained}" if model.pretrained else "")
        + (" (frozen)" if model.frozen else " (fine-tuned)" if model.pretrained else "")
        + (f", in {jax.process_count()} processes" if cluster.in_cluster() else "")
        + (", streaming the images" if experiment.streams else "")
    )


def _scorers(experiment: Experiment) -> tuple[Scorer | None, Scorer | None]:
    """One for the periodic evaluations, and one for the test set, where there are images for them."""
    dataset, shared = experiment.inputs, (experiment.learner.predictor, experiment.groups, experiment.mesh)
    test = Scorer(dataset.test_images, dataset.test_labels, *shared) if len(dataset.test_labels) else None
    if not len(dataset.validation_labels):
        return test, test
    return Scorer(dataset.validation_images, dataset.validation_labels, *shared), test


def _results(
    experiment: Experiment, progress: Progress, test: Scorer | None, ood_auroc: float | None
) -> dict[str, Any]:
    run, best = experiment.settings.run, progress.best
    unscored = no_scores(len(experiment.dataset.class_names))
    results = {
        "method": run.method,
        "step": run.steps,
        **(test(run.steps, experiment.learner.snapshot(progress.state)) if test else unscored),
        "ood_auroc": ood_auroc,
        **experiment.dataset.counts(),
        "class_names": list(experiment.dataset.class_names),
        "steps_per_second": run.steps / progress.training_seconds,
    }
    if best is not None and best.step > 0:
        results["best_on_validation"] = {
            "step": best.step,
            "validation_balanced_accuracy": best.balanced_accuracy,
            **(test(best.step, replicate(best.snapshot, experiment.mesh)) if test else unscored),
        }
    return results
