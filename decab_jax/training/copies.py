"""The copies of the network that methods may run beside the one being trained."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from decab_jax.evaluation.predictor import Weights
from decab_jax.methods.context import Classifier
from decab_jax.models.network import Network
from decab_jax.training.state import Learner, TrainState, layer_keys

_CLASSIFIER = "heads_classifier"  # Flax's name for it.


@dataclass(frozen=True)
class NetworkCopies:
    """See `Copies`. Each is bound when it is asked for, since Flax ties a bound module to one trace."""

    learner: Learner
    state: TrainState
    params: Any  # The network's, as they are being differentiated.

    def live(self) -> Network:
        return self._bind(self.state.weights._replace(network=self.params))

    def scored(self) -> Network:
        return self._bind(self.learner.snapshot(self.state).weights)

    def teacher(self) -> Network:
        return self._bind(self.state.average or self.state.weights)

    def look_ahead(self, objective: Callable[[Classifier], jax.Array]) -> Classifier:
        params = self.state.weights.network

        def classifier(head: Any) -> Any:
            return functools.partial(
                self.learner.predictor.network.heads["classifier"].apply, {"params": head}
            )

        gradient = jax.grad(lambda head: objective(classifier(head)))(params[_CLASSIFIER])
        # Adam takes the root of the squared gradient, whose derivative at zero is not finite.
        gradient = jax.tree.map(lambda g: jnp.where(abs(g) > 1e-12, g, jax.lax.stop_gradient(g)), gradient)
        # The compiler drops the update of everything but the classifier.
        gradients = optax.tree.zeros_like(params) | {_CLASSIFIER: gradient}
        updates: Any = self.learner.optimizer.update(gradients, self.state.optimizer["network"], params)[0]
        return classifier(optax.apply_updates(params[_CLASSIFIER], updates[_CLASSIFIER]))

    def _bind(self, weights: Weights) -> Network:
        variables = {"params": weights.network, "batch_stats": weights.batch_stats}
        network = self.learner.predictor.network
        return network.bind(variables, mutable=["batch_stats"], rngs=layer_keys(self.state))
