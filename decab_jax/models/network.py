"""An encoder with named heads: all that a method sees of the model."""

from collections.abc import Mapping

import flax.linen as nn
import jax

from decab_jax.models import slices


class Network(nn.Module):
    encoder: nn.Module  # (images, train) -> (N, D) features
    heads: Mapping[str, nn.Module]

    def __call__(self, images: jax.Array) -> dict[str, jax.Array]:
        """Every head's output in evaluation mode, so that `init` makes every parameter."""
        (features,) = self.encode(images, train=False)
        return {name: self.head(name, features) for name in self.heads}

    def encode(self, *batches: jax.Array, train: bool = True) -> tuple[jax.Array, ...]:
        """Each batch's features, from one pass that shares its BatchNorm statistics among them."""
        if len(batches) == 1:  # Its size may then be symbolic, as in an export.
            return (self.encoder(batches[0], train),)
        return slices.part(self.encoder(slices.join(batches), train), [len(batch) for batch in batches])

    def head(self, name: str, features: jax.Array) -> jax.Array:
        return self.heads[name](features)

    def classify(self, features: jax.Array) -> jax.Array:
        return self.head("classifier", features)
