"""The one route from uint8 images to class logits."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from decab_jax.augment.views import Normalization
from decab_jax.methods.composition import Method
from decab_jax.models.network import Network


class Weights(NamedTuple):
    network: Any
    batch_stats: Any
    parts: dict[str, Any]  # The method's own parameters, by part.


class Snapshot(NamedTuple):
    """All of a training state that prediction needs."""

    weights: Weights
    memory: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Predictor:
    network: Network
    method: Method
    normalize: Normalization | None  # None for a frozen encoder, whose features take the images' place.

    def __call__(self, snapshot: Snapshot, images: jax.Array) -> jax.Array:
        return self.logits(snapshot, self.features(snapshot, images))

    def features(self, snapshot: Snapshot, images: jax.Array) -> jax.Array:
        inputs = self.normalize(images) if self.normalize else images
        return self._bind(snapshot).encode(inputs, train=False)[0]

    def logits(self, snapshot: Snapshot, features: jax.Array) -> jax.Array:
        """(N, K) float32, with the method's test-time correction."""
        return self.method.predict(self._bind(snapshot), snapshot.weights.parts, snapshot.memory, features)

    def correction(self, snapshot: Snapshot, features: jax.Array) -> jax.Array:
        """What the method adds to the classifier's logits."""
        return self.logits(snapshot, features) - self._bind(snapshot).classify(features)

    def _bind(self, snapshot: Snapshot) -> Network:
        weights = snapshot.weights
        return self.network.bind({"params": weights.network, "batch_stats": weights.batch_stats})
