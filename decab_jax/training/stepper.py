"""Compiles the step and the pauses, and calls them without reading anything back."""

import contextlib
import functools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from decab_jax.methods.timeline import Event, Stage
from decab_jax.training import platforms
from decab_jax.training.diagnostics import Totals, zero_totals
from decab_jax.training.feeds import Feed
from decab_jax.training.pause import take_pause
from decab_jax.training.sharding import replicate, replicated
from decab_jax.training.state import Learner, TrainState, with_pretrained
from decab_jax.training.step import DeviceData, train_step

# A CPU maps a call's working memory afresh, which can cost a third of a step, so it takes several steps
# in a call. These limits keep the progress bar and Ctrl-C prompt.
_CPU_CALL_STEPS, _CPU_CALL_SECONDS = 10, 5.0

OnSteps = Callable[[int], Any]


class Stretch(NamedTuple):
    state: TrainState
    totals: Totals
    seconds: float  # Without compilation.


def jit_step(learner: Learner, mesh: Mesh, stage: Stage, count: int | None = 1) -> Any:
    """(state, totals, data) -> (state, totals) after `count` steps. The state is donated.

    With None the count is a fourth argument, which a GPU would have to send to the host at every step.
    """

    def train_steps(state: TrainState, totals: Totals, data: DeviceData, steps: Any = count) -> Any:
        if count == 1:
            return train_step(learner, mesh, stage, state, totals, data)
        return jax.lax.fori_loop(
            0,
            steps,
            lambda _, pair: train_step(learner, mesh, stage, pair[0], pair[1], data),
            (state, totals),
        )

    return _jit(train_steps, mesh)


def _jit(function: Callable[..., Any], mesh: Mesh) -> Any:
    return jax.jit(
        function,
        out_shardings=replicated(mesh),
        donate_argnums=0,
        compiler_options=platforms.compiler_options(mesh),
    )


class Stepper:
    """`steps_per_call` is the config's field: 0 for what suits the platform."""

    def __init__(self, learner: Learner, mesh: Mesh, feed: Feed, steps_per_call: int = 0) -> None:
        self._learner, self._mesh, self._feed = learner, mesh, feed
        self._timeline = learner.predictor.method.timeline
        self._zeros = replicate(zero_totals(learner.predictor.method), mesh)
        # Several processes have to make the same calls, which their clocks would not let them do.
        self._adaptive = not steps_per_call and platforms.is_cpu(mesh) and not mesh.is_multi_process
        self._per_call = steps_per_call or 1
        self._longest_call = _CPU_CALL_STEPS if self._adaptive else self._per_call
        self._programs: dict[tuple[Stage, int | None] | Event, Any] = {}

    def compile(self, state: TrainState) -> Any:
        """The main program of the stage that `state` is in. `advance` compiles it if nothing has."""
        step = int(jax.device_get(state.step))
        self._feed.follow(state)
        data, _ = self._feed.serve(state, step, self._longest_call)
        return self._steps_program(self._timeline.stage(step), self._per_call, state, data)

    def profile(self, state: TrainState, count: int, folder: Path | None) -> None:
        """Traces `count` warm steps, taken on a copy so that the run does not change."""
        warm = self.advance(replicate(jax.device_get(state), self._mesh), count).state
        with jax.profiler.trace(folder, create_perfetto_trace=True) if folder else contextlib.nullcontext():
            self.advance(warm, count)

    def advance(
        self,
        state: TrainState,
        count: int,
        on_steps: OnSteps = lambda _: None,
        totals: Totals | None = None,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> Stretch:
        """Takes `count` steps, consuming `state`, and tells `on_steps` of them as they finish.

        It adds to the host's `totals`, and ends after any call at which `should_stop`.
        """
        step = int(jax.device_get(state.step))
        stretch = Stretch(state, replicate(totals, self._mesh) if totals else self._zeros, 0.0)
        end, stopped = step + count, False
        while step < end and not stopped:
            for event in self._timeline.events(step):
                stretch = self._pause(event, stretch)
            steps = range(step, min(end, self._timeline.next_pause(step)))
            stretch, stopped = self._take_steps(steps, stretch, on_steps, should_stop)
            step = steps.stop
        return stretch

    def _take_steps(
        self, steps: range, so_far: Stretch, on_steps: OnSteps, should_stop: Callable[[], bool]
    ) -> tuple[Stretch, bool]:
        (state, totals, seconds), stage = so_far, self._timeline.stage(steps.start)
        step, running, stopped, began = steps.start, 0, False, time.perf_counter()
        self._feed.follow(state)
        while step < steps.stop and not stopped:
            data, served = self._feed.serve(state, step, self._longest_call)
            size = min(self._per_call, served, steps.stop - step)
            # Grouping changes the rounding, so it depends on the step alone, and not on the feed.
            if not self._adaptive and (size < self._per_call or step % self._per_call):
                size = 1
            compiling = time.perf_counter()
            program = self._steps_program(stage, size, state, data)
            began += time.perf_counter() - compiling
            if self._adaptive:
                state, totals = self._call_and_adapt(program, size, state, totals, data)
                on_steps(size)
            else:
                previous, (state, totals) = totals, program(state, totals, data)
                # Waiting one call behind keeps the device busy and the report truthful.
                previous.steps.block_until_ready()
                on_steps(running)
                running = size
            step, stopped = step + size, should_stop()
        jax.block_until_ready((state, totals))
        on_steps(running)
        return Stretch(state, totals, seconds + time.perf_counter() - began), stopped

    def _call_and_adapt(self, program: Any, size: int, *arguments: Any) -> tuple[TrainState, Totals]:
        began = time.perf_counter()
        outputs = jax.block_until_ready(program(*arguments, np.int32(size)))
        took = time.perf_counter() - began
        self._per_call = min(_CPU_CALL_STEPS, math.ceil(_CPU_CALL_SECONDS * size / took))
        return outputs

    def _pause(self, event: Event, so_far: Stretch) -> Stretch:
        arguments = so_far.state, self._feed.read
        if event not in self._programs:
            pause = functools.partial(take_pause, self._learner, self._mesh, event)
            self._programs[event] = _jit(pause, self._mesh).lower(*arguments).compile()
        began = time.perf_counter()
        state = jax.block_until_ready(self._programs[event](*arguments))
        if event.restarts:
            state = with_pretrained(self._learner, state, self._mesh)
        return Stretch(state, so_far.totals, so_far.seconds + time.perf_counter() - began)

    def _steps_program(self, stage: Stage, size: int, state: TrainState, data: DeviceData) -> Any:
        # Where the size adapts, one program serves them all, so that timing cannot change the result.
        count = None if self._adaptive else size
        if (program := self._programs.get((stage, count))) is None:
            arguments = state, self._zeros, data, *([] if count else [np.int32(1)])
            program = jit_step(self._learner, self._mesh, stage, count).lower(*arguments).compile()
            self._programs[stage, count] = program
        return program
