"""Estimates a sweep's time from a few steps of one job for each network, timed in a process of its own."""

import json
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import NamedTuple

from decab_jax.commands import reporting_errors, use_compilation_cache
from decab_jax.config import load_config
from decab_jax.config.settings import resolve
from decab_jax.experiment import prepare
from decab_jax.methods.composition import Method
from decab_jax.methods.task import Task
from decab_jax.sweeps.plan import Job
from decab_jax.training.loop import first_state

_PROBE_SECONDS, _MOST_FAILURES = 2.0, 3


class Pace(NamedTuple):
    start_seconds: float  # Loading and compiling.
    view_seconds: float  # For each view of an image that a step makes.
    task: dict  # The sizes that methods' defaults depend on.


def estimate(steps_done: Mapping[Job, int]) -> dict[Job, float]:
    """Seconds, for the jobs whose network could be timed."""
    paces: dict[tuple, Pace | None] = {}
    failures, networks = 0, {job: _network(job) for job in steps_done}
    for job, network in networks.items():
        if not paces.get(network) and failures < _MOST_FAILURES:
            paces[network] = _probe(job)
            failures += paces[network] is None
    return {
        job: _seconds(job, steps_done[job], pace) for job in steps_done if (pace := paces.get(networks[job]))
    }


def duration(seconds: float) -> str:
    unit, size = next(
        x
        for x in (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
        if seconds >= 2 * x[1] or x[1] == 1
    )
    return f"{seconds / size:.1f} {unit}" if size > 60 else f"{seconds / size:.0f} {unit}"


def _network(job: Job) -> tuple:
    settings = resolve(job.load())
    return settings.model, settings.data.train, settings.data.image_size, settings.run.precision


def _seconds(job: Job, done: int, pace: Pace) -> float:
    config = job.load()
    run = resolve(config).run
    task = Task(
        **pace.task, steps=run.steps, labeled_batch=run.labeled_batch, unlabeled_batch=run.unlabeled_batch
    )
    settings = resolve(config, task)
    views = _views(Method(task, settings.base, settings.add_ons))
    return pace.start_seconds + max(0, settings.run.steps - done) * views * pace.view_seconds


def _views(method: Method) -> int:
    """In a step of the base. Add-ons' own streams mostly serve short stages."""
    return sum(
        stream.size * sum(stream.views.values()) for stream in method.base.streams(method.task).values()
    )


def _probe(job: Job) -> Pace | None:
    command = [sys.executable, "-m", "decab_jax.sweeps.cost", job.config, *job.flags]
    child = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    return None if child.returncode else Pace(*json.loads(child.stdout.splitlines()[-1]))


def _measure(config: str, *flags: str) -> Pace:
    began, made = time.perf_counter(), prepare(load_config(config, flags))
    method, stepper = made.learner.predictor.method, made.stepper()
    stretch = stepper.advance(first_state(made.learner, made.dataset, 0, made.mesh), 1)
    start_seconds, count, left = time.perf_counter() - began, 1, made.settings.run.steps - 1
    while stretch.seconds < _PROBE_SECONDS and left >= 3 * count:
        count, left = 3 * count, left - 3 * count
        stretch = stepper.advance(stretch.state, count)
    sizes = ("class_counts", "pool_size", "image_shape", "feature_size", "normalize")
    return Pace(
        start_seconds, stretch.seconds / count / _views(method), {x: getattr(method.task, x) for x in sizes}
    )


if __name__ == "__main__":
    use_compilation_cache()
    with reporting_errors():
        print(json.dumps(_measure(*sys.argv[1:])))
