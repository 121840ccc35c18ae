"""The loop around the step: logs, evaluations and checkpoints."""

import contextlib
import functools
import math
import sys
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

from decab_jax.data.dataset import Dataset
from decab_jax.errors import DivergedError, Stopped
from decab_jax.evaluation.metrics import describe
from decab_jax.training.checkpoints import Best, Progress
from decab_jax.training.cluster import is_lead
from decab_jax.training.diagnostics import Totals, summarize, zero_totals
from decab_jax.training.recorder import Recorder
from decab_jax.training.scoring import Scorer
from decab_jax.training.sharding import replicate, replicated
from decab_jax.training.signals import catch_signals
from decab_jax.training.state import Learner, TrainState, init_state, with_pretrained
from decab_jax.training.stepper import Stepper


@dataclass(frozen=True)
class Schedule:
    steps: int
    log_every: int
    eval_every: int
    checkpoint_every: int

    def next_pause(self, step: int) -> int:
        periods = (self.log_every, self.eval_every, self.checkpoint_every)
        return min(self.steps, *(step + period - step % period for period in periods))

    def due(self, step: int, period: int) -> bool:
        return step % period == 0 or step == self.steps


def first_state(
    learner: Learner, dataset: Dataset, seed: int, mesh: Mesh, abstract: bool = False
) -> TrainState:
    """Step 0 on the devices; if `abstract`, only its shapes and placement."""
    init = jax.jit(functools.partial(init_state, learner), out_shardings=replicated(mesh))
    arguments = np.uint32(seed), dataset.labels.astype(np.int32)
    return init.eval_shape(*arguments) if abstract else with_pretrained(learner, init(*arguments), mesh)


def blank_progress(learner: Learner, dataset: Dataset, mesh: Mesh) -> Progress:
    """Zeros on the host, laid out as a checkpoint is."""
    shapes = first_state(learner, dataset, 0, mesh, abstract=True)
    state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    best = Best(0, -1.0, learner.snapshot(state)) if len(dataset.validation_labels) else None
    return Progress(state, best, 0.0, zero_totals(learner.predictor.method))


def start(learner: Learner, dataset: Dataset, seed: int, progress: Progress, mesh: Mesh) -> Progress:
    """With its state on the devices: a checkpoint's, or else step 0."""
    if progress.state.step:
        return progress._replace(state=replicate(progress.state, mesh))
    return progress._replace(state=first_state(learner, dataset, seed, mesh))


def fit(
    learner: Learner,
    stepper: Stepper,
    progress: Progress,
    schedule: Schedule,
    scorer: Scorer | None,
    recorder: Recorder,
) -> Progress:
    """Trains to the end. `scorer` holds the validation set if there is one, and else any test set."""
    step, method = int(progress.state.step), learner.predictor.method
    if step == schedule.steps:
        return progress
    stepper.compile(progress.state)

    with catch_signals() as stop, _progress_bar(step, schedule.steps) as bar:
        while step < schedule.steps and not stop.is_due:
            # A line of the log never mixes two stages.
            pause = min(schedule.next_pause(step), method.timeline.stage_end(step))
            last_logged = step - int(progress.totals.steps)
            state, totals, seconds = stepper.advance(
                progress.state, pause - step, bar.update, progress.totals, stop.poll
            )
            step, totals = int(state.step), jax.device_get(totals)
            progress = Progress(state, progress.best, progress.training_seconds + seconds, totals)
            _check_losses(totals, last_logged)

            # A stop between two pauses adds no line: its checkpoint holds the totals.
            if step == pause:
                line = _training_line(learner, state, totals, step)
                recorder.log(step, "train", line)
                progress = progress._replace(totals=zero_totals(method))
                accepted = f", {line['acceptance']:.0f}% accepted" if "acceptance" in line else ""
                bar.set_postfix_str(f"loss {line['loss']:.3f}{accepted}", refresh=False)
            if scorer and schedule.due(step, schedule.eval_every):
                progress = _evaluate(learner, progress, step, scorer, recorder)
            if stop.is_due or schedule.due(step, schedule.checkpoint_every):
                recorder.save(to_save(progress))
        recorder.wait()  # While a further signal is still harmless.
    if step < schedule.steps:
        raise Stopped(step, stop.signal)
    return progress


def _check_losses(totals: Totals, last_logged: int) -> None:
    if broken := [name for name, total in totals.losses.items() if not math.isfinite(total)]:
        raise _diverged(last_logged + totals.steps, [name for name in broken if name != "loss"] or broken)


def to_save(progress: Progress) -> Progress:
    """A checked copy on the host, since an update may overflow though its loss did not."""
    state = _on_host(progress.state)
    # A method's memory may hold infinities.
    sound = jax.tree.map(np.isfinite, state._replace(memory={}))
    sound = sound._replace(memory=jax.tree.map(lambda leaf: ~np.isnan(leaf), state.memory))
    if broken := [path for path, leaf in jax.tree.leaves_with_path(sound) if not leaf.all()]:
        raise _diverged(state.step, [jax.tree_util.keystr(broken[0], simple=True, separator=".")])
    return progress._replace(state=state)


def _diverged(step: Any, names: list[str]) -> DivergedError:
    return DivergedError(
        f"not finite at step {step}: {', '.join(names)}. Earlier checkpoints are untouched; "
        "try a lower optimizer.learning_rate"
    )


def _training_line(learner: Learner, state: TrainState, totals: Totals, step: int) -> dict[str, Any]:
    method = learner.predictor.method
    losses = {name: totals.losses[name] for name in method.loss_names(method.timeline.stage(step - 1))}
    reports = jax.device_get(method.report(state.weights.parts, state.memory))
    return summarize(totals._replace(losses=losses)) | {
        name: value.tolist() for name, value in reports.items()
    }


def _evaluate(
    learner: Learner, progress: Progress, step: int, scorer: Scorer, recorder: Recorder
) -> Progress:
    snapshot = learner.snapshot(progress.state)
    scores, split = scorer(step, snapshot), "test" if progress.best is None else "validation"
    recorder.log(step, split, scores)
    recorder.say(f"step {step}, {split}: {describe(scores)}")
    if progress.best is None or scores["balanced_accuracy"] <= progress.best.balanced_accuracy:
        return progress
    return progress._replace(best=Best(step, scores["balanced_accuracy"], _on_host(snapshot)))


def _on_host(tree: Any) -> Any:
    """A copy even on a CPU, since the next step will reuse the state's buffers."""
    return jax.tree.map(np.array, jax.device_get(tree))


class _Bar(tqdm):
    def display(self, *arguments: Any, **options: Any) -> None:
        # Ctrl-C also ends a program that the output is piped to, and that must not prevent the save.
        with contextlib.suppress(OSError):
            super().display(*arguments, **options)


def _progress_bar(step: int, steps: int) -> tqdm:
    return _Bar(
        initial=step,
        total=steps,
        disable=not is_lead(),
        unit=" steps",
        smoothing=0,  # The estimate should include the pauses.
        mininterval=0.2 if sys.stderr.isatty() else 10,
        bar_format="{l_bar}{bar}| {n}/{total} [{rate_noinv_fmt}, {remaining} left{postfix}]",
    )
