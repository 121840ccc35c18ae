"""A frozen encoder. Its features reach the network as images of one pixel, so no method need know."""

from typing import Any

import flax.linen as nn
import jax

from decab_jax.models.heads import unit_length

# One length for every encoder, so that one learning rate suits them all.
_FEATURE_LENGTH = 20.0


def embed(encoder: nn.Module, variables: Any, images: jax.Array) -> jax.Array:
    """(N, 1, 1, D) float32, from normalised images."""
    features: Any = encoder.apply(variables, images, False)
    return _FEATURE_LENGTH * unit_length(features)[:, None, None]


class Embedded(nn.Module):
    """Takes the frozen encoder's place in the network."""

    def __call__(self, embedded: jax.Array, train: bool) -> jax.Array:
        return embedded[:, 0, 0]
