"""The training step: sampling, views, network, method, optimisers and moving average, in one program."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from decab_jax.data.sampling import balanced_entries, batch_entries
from decab_jax.evaluation.predictor import Weights
from decab_jax.methods.composition import Method, StepResult
from decab_jax.methods.context import Batch, Step
from decab_jax.methods.timeline import Stage
from decab_jax.training.copies import NetworkCopies
from decab_jax.training.diagnostics import Totals, accumulate, count_pseudo_labels
from decab_jax.training.sharding import by_batch
from decab_jax.training.state import Keys, Learner, TrainState, layer_keys, trainable


class DeviceData(NamedTuple):
    # The labelled images followed by the pool, as uint8 or as stored views; or by stream, the batches of the
    # next few steps, with that of step t at t modulo their number.
    images: jax.Array | Mapping[str, jax.Array]
    truth: jax.Array  # Read by the diagnostics alone, which leave labelled images unchecked.


def train_step(
    learner: Learner, mesh: Mesh, stage: Stage, state: TrainState, totals: Totals, data: DeviceData
) -> tuple[TrainState, Totals]:
    with jax.named_scope("batches"):
        batches = draw_batches(learner, mesh, state, data.images)
    gradients, (result, batch_stats) = loss_and_gradients(learner, stage, state, batches)
    with jax.named_scope("update"):
        state = _update(learner, stage, state, gradients, batch_stats, result.memory)

    counts = jnp.zeros_like(totals.counts)
    if result.pseudo_labels is not None:
        counts = count_pseudo_labels(result.pseudo_labels, data.truth[batches["unlabeled"].rows])
    losses = dict.fromkeys(totals.losses, 0.0) | result.losses
    return state, accumulate(totals, Totals(1, losses, counts))


def draw_entries(method: Method, state: TrainState) -> dict[str, jax.Array]:
    """For each stream, the entries of its table that make up the state's next batch."""
    key, entries = Keys.from_seed(state.seed).order, {}
    for number, (name, stream) in enumerate(method.streams().items()):
        own_key = jax.random.fold_in(key, number)
        if stream.source == "balanced":
            entries[name] = balanced_entries(own_key, state.step, stream.size, method.task.class_counts)
        else:
            entries[name] = batch_entries(own_key, state.step, stream.size, state.tables[name].size)
    return entries


def draw_batches(
    learner: Learner, mesh: Mesh, state: TrainState, images: jax.Array | Mapping[str, jax.Array]
) -> dict[str, Batch]:
    method, keys, batches = learner.predictor.method, Keys.from_seed(state.seed), {}
    # Each device gathers and augments its own share; the compiler carries the split from here.
    drawn = jax.lax.with_sharding_constraint(draw_entries(method, state), by_batch(mesh))
    for number, (name, stream) in enumerate(method.streams().items()):
        table, entries = state.tables[name], drawn[name]
        rows = table.rows[entries]
        pixels = images[name][state.step % len(images[name])] if isinstance(images, Mapping) else images[rows]
        stream_key = jax.random.fold_in(jax.random.fold_in(keys.views, number), state.step)
        views = {
            kind: learner.views(pixels, kind, count, key)
            for (kind, count), key in zip(
                stream.views.items(), jax.random.split(stream_key, len(stream.views)), strict=True
            )
        }
        batches[name] = Batch(views, table.labels[entries], rows)
    return batches


def loss_and_gradients(
    learner: Learner, stage: Stage, state: TrainState, batches: Mapping[str, Batch]
) -> tuple[dict[str, Any], tuple[StepResult, Any]]:
    """The gradient of all that the stage trains, then the method's result and BatchNorm's statistics."""
    names = ["network"] * stage.trains_network + [part.name for part in stage.parts]
    trained = {name: params for name, params in trainable(state.weights).items() if name in names}
    return jax.grad(functools.partial(_loss, learner, stage, state, batches), has_aux=True)(trained)


def _loss(
    learner: Learner, stage: Stage, state: TrainState, batches: Mapping[str, Batch], trained: dict[str, Any]
) -> tuple[jax.Array, tuple[StepResult, Any]]:
    method, params = learner.predictor.method, trainable(state.weights) | trained
    step = functools.partial(
        Step,
        task=stage.task,
        params=params,
        memory=state.memory,
        number=method.timeline.number(state.step, stage),
        generation=method.timeline.generation(state.step),
        key=jax.random.fold_in(Keys.from_seed(state.seed).method, state.step),
        copies=NetworkCopies(learner, state, params["network"]),
        batches=batches,
    )
    result, changed = learner.predictor.network.apply(
        {"params": params["network"], "batch_stats": state.weights.batch_stats},
        method=lambda network: method.loss(stage, step(network=network)),
        mutable=["batch_stats"],
        rngs=layer_keys(state),
    )
    batch_stats = changed["batch_stats"] if stage.trains_network else state.weights.batch_stats
    return result.losses["loss"], (result, batch_stats)


def _update(
    learner: Learner,
    stage: Stage,
    state: TrainState,
    gradients: dict[str, Any],
    batch_stats: Any,
    memory: dict[str, Any],
) -> TrainState:
    params, optimizers, optimizer_state = (
        trainable(state.weights),
        learner.optimizers(),
        dict(state.optimizer),
    )
    for name, gradient in gradients.items():
        updates, optimizer_state[name] = optimizers[name].update(
            gradient, state.optimizer[name], params[name]
        )
        params[name] = optax.apply_updates(params[name], updates)
    weights = Weights(params.pop("network"), batch_stats, params)
    number = learner.predictor.method.timeline.number(state.step, stage)
    return state._replace(
        step=state.step + 1,
        weights=weights,
        average=state.average and _average(learner, stage, state.average, weights, number),
        optimizer=optimizer_state,
        memory=memory,
    )


def _average(
    learner: Learner, stage: Stage, average: Weights, weights: Weights, number: jax.Array
) -> Weights:
    # The decay warms up, or a short run would be scored mostly on its initial weights.
    decay = jnp.minimum(learner.average_decay, (1 + number) / (10 + number))
    moved: Any = optax.incremental_update(weights, average, 1 - decay)
    parts = {
        part.name: (moved if part.averages_params() else weights).parts[part.name]
        for part in stage.parts
        if part.name in weights.parts
    }
    return (moved if stage.trains_network else average)._replace(parts=average.parts | parts)
