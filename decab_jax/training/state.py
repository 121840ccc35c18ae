"""What training changes (`TrainState`) and what it holds fixed (`Learner`)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from decab_jax.data.sampling import Table
from decab_jax.evaluation.predictor import Predictor, Snapshot, Weights
from decab_jax.training.sharding import replicate


@dataclass(frozen=True, kw_only=True, eq=False)
class Learner:
    predictor: Predictor
    views: Callable[..., tuple[jax.Array, ...]]  # (images, kind, count, key), as `make_views`.
    optimizer: optax.GradientTransformation
    ema_decay: float  # 0 scores the live weights.
    pretrained: dict[str, Any] | None = None  # The variables that the encoder starts from, on the host.

    @property
    def average_decay(self) -> float:
        """0 where neither prediction nor a method needs a moving average."""
        return self.ema_decay or max(part.teacher_decay() for part in self.predictor.method.parts)

    def snapshot(self, state: "TrainState") -> Snapshot:
        return Snapshot(state.average if state.average and self.ema_decay else state.weights, state.memory)

    def optimizers(self) -> dict[str, optax.GradientTransformation]:
        return {
            "network": self.optimizer,
            **{part.name: part.optimizer() for part in self.predictor.method.parts},
        }


class TrainState(NamedTuple):
    """Its layout is the checkpoint format."""

    step: jax.Array  # Steps taken so far.
    seed: jax.Array  # Here rather than in the program, so that all seeds share one compilation.
    weights: Weights
    average: Weights | None
    optimizer: dict[str, Any]  # For "network" and for each part that has parameters.
    memory: dict[str, Any]
    tables: dict[str, Table]  # By stream.


class Keys(NamedTuple):
    init: jax.Array
    order: jax.Array
    views: jax.Array
    method: jax.Array

    @classmethod
    def from_seed(cls, seed: jax.Array) -> "Keys":
        return cls(*jax.random.split(jax.random.key(seed), len(cls._fields)))


def layer_keys(state: TrainState) -> dict[str, jax.Array]:
    """For an encoder that draws random numbers. No `restart` comes at step 0, so that key is free."""
    return {"dropout": jax.random.fold_in(jax.random.fold_in(Keys.from_seed(state.seed).init, 0), state.step)}


def trainable(weights: Weights) -> dict[str, Any]:
    return {"network": weights.network, **weights.parts}


def init_state(learner: Learner, seed: jax.Array, labels: jax.Array) -> TrainState:
    tables = learner.predictor.method.tables(labels)
    return _untrained(learner, Keys.from_seed(seed).init, jnp.zeros((), jnp.int32), seed, tables)


def restart(learner: Learner, state: TrainState) -> TrainState:
    """New weights, optimisers and memory, at the same step and with the same tables."""
    key = jax.random.fold_in(Keys.from_seed(state.seed).init, state.step)
    return _untrained(learner, key, state.step, state.seed, state.tables)


def with_pretrained(learner: Learner, state: TrainState, mesh: Mesh) -> TrainState:
    """Follows `init_state` and `restart`, whose programs would otherwise hold the weights as constants."""
    if not (variables := learner.pretrained):
        return state

    def loaded(weights: Weights) -> Weights:
        # Copies, since the step overwrites its state, and a CPU's devices may share the host's memory.
        own = jax.tree.map(jnp.copy, replicate(variables, mesh))
        network, batch_stats = (
            {name: own[collection] if name == "encoder" else tree for name, tree in made.items()}
            for collection, made in (("params", weights.network), ("batch_stats", weights.batch_stats))
        )
        return weights._replace(network=network, batch_stats=batch_stats)

    return state._replace(weights=loaded(state.weights), average=state.average and loaded(state.average))


def _untrained(
    learner: Learner, key: jax.Array, step: jax.Array, seed: jax.Array, tables: dict[str, Table]
) -> TrainState:
    method, optimizers = learner.predictor.method, learner.optimizers()
    network_key, method_key = jax.random.split(key)
    variables = learner.predictor.network.init(network_key, jnp.zeros((1, *method.task.input_shape)))
    weights = Weights(variables["params"], variables.get("batch_stats", {}), method.init_params(method_key))
    return TrainState(
        step=step,
        seed=seed,
        weights=weights,
        average=weights if learner.average_decay else None,
        optimizer={name: optimizers[name].init(params) for name, params in trainable(weights).items()},
        memory=method.init_memory(),
        tables=tables,
    )
