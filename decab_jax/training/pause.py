"""A method's work between two steps, as a program of its own."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from decab_jax.methods.context import Pause, PyTree
from decab_jax.methods.timeline import Event
from decab_jax.training import platforms
from decab_jax.training.copies import NetworkCopies
from decab_jax.training.sharding import by_batch
from decab_jax.training.state import Keys, Learner, TrainState, restart

# Tells a pause's random numbers from those of the steps, whose numbers stay below it.
_PAUSES = 2**31

Reader = Callable[[jax.Array], jax.Array]  # From rows to their images.


def take_pause(learner: Learner, mesh: Mesh, event: Event, state: TrainState, read: Reader) -> TrainState:
    method, copies = learner.predictor.method, NetworkCopies(learner, state, state.weights.network)
    key = jax.random.fold_in(
        Keys.from_seed(state.seed).method, state.step.astype(jnp.uint32) + jnp.uint32(_PAUSES)
    )
    method_key, views_key = jax.random.split(key)
    pause = Pause(
        task=event.stage.task,
        network=copies.live(),
        params=state.weights.parts,
        memory=state.memory,
        number=method.timeline.number(state.step - 1, event.stage) + 1,
        generation=method.timeline.generation(state.step - 1),
        key=method_key,
        copies=copies,
        solo=event.stage.solo is not None and event.part in event.stage.parts,
        tables=state.tables,
        survey=functools.partial(_survey, learner, mesh, read, views_key),
    )
    part: Any = event.part
    changes = (part.end_generation if event.ends_generation else part.end_epoch)(method.own_view(part, pause))
    kept = {} if changes.memory is None else {part.name: changes.memory}
    if event.restarts:
        # What a generation has inherited outlasts a trial within it.
        repeater = method.timeline.repeater
        if repeater and repeater.name in state.memory:
            kept.setdefault(repeater.name, state.memory[repeater.name])
        state = restart(learner, state)
    return state._replace(memory=state.memory | kept, tables={**state.tables, **changes.tables})


def _survey(
    learner: Learner,
    mesh: Mesh,
    read: Reader,
    key: jax.Array,
    rows: jax.Array,
    kind: str,
    function: Callable[[jax.Array], PyTree],
) -> PyTree:
    def in_batch(some: jax.Array) -> PyTree:
        some = jax.lax.with_sharding_constraint(some, by_batch(mesh))

        # A key for each image, since the size of a batch depends on the devices.
        def view(row: jax.Array, image: jax.Array) -> jax.Array:
            return learner.views(image[None], kind, 1, jax.random.fold_in(key, row))[0][0]

        return function(jax.vmap(view)(some, read(some)))

    pixels = math.prod(learner.predictor.method.task.input_shape[:2])
    count = -(-len(rows) // platforms.evaluation_batch(mesh, pixels))
    padded = jnp.pad(rows, (0, -len(rows) % (count * mesh.size)))
    outputs = jax.lax.map(in_batch, padded.reshape(count, -1))
    return jax.tree.map(lambda output: output.reshape(-1, *output.shape[2:])[: len(rows)], outputs)
