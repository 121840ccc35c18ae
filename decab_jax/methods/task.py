"""What a method may know of the data and the run, and how the papers' schedules shrink to a short run."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from decab_jax.augment.views import Normalization

SHORT_RUN = 20_000  # Steps.


@dataclass(frozen=True, kw_only=True)
class Task:
    """It holds nothing about the pool's classes."""

    class_counts: tuple[int, ...]  # Labelled images in each class, in no particular order of size.
    pool_size: int
    steps: int  # In a step or a pause, those that its `number` counts: see `Timeline`.
    labeled_batch: int
    unlabeled_batch: int
    image_shape: tuple[int, ...]
    feature_size: int
    normalize: Normalization
    generations: int = 1
    # With a frozen encoder, what turns normalised images into the network's inputs.
    embed: Callable[[jax.Array], jax.Array] | None = None

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (1, 1, self.feature_size) if self.embed else self.image_shape

    @property
    def num_classes(self) -> int:
        return len(self.class_counts)

    @property
    def labeled_size(self) -> int:
        return sum(self.class_counts)

    @property
    def size(self) -> int:
        """All training images. A row is a place among the labelled ones followed by the pool."""
        return self.labeled_size + self.pool_size

    @property
    def labeled_prior(self) -> jax.Array:
        return jnp.array(self.class_counts, jnp.float32) / self.labeled_size

    @property
    def is_short(self) -> bool:
        """Whether the run ends before the network memorises its labels.

        Until then a logit adjustment of strength 1 is exact, and the stronger ones of papers over-correct.
        """
        return self.steps < SHORT_RUN

    def epoch(self, epochs: int, at_least: int = 20) -> int:
        """Steps in each of `epochs`. A short run has fewer, so that each sees enough, but never under 8."""
        return max(1, self.steps // epochs, min(at_least, self.steps // 8))

    def survey_epoch(self, epochs: int) -> int:
        """Likewise, for epochs that end in a pass over the pool, which should cost little beside them."""
        return self.epoch(epochs, at_least=min(500, self.pool_size // self.unlabeled_batch))

    def momentum(self, wanted: float) -> float:
        """Of a running mean, lowered if it would remember more than a twentieth of the run."""
        return max(0.0, min(wanted, 1 - 20 / self.steps))

    def head_rate(self, wanted: float) -> float:
        """A new head's learning rate, raised in runs too short for it to converge otherwise."""
        return round(wanted * math.sqrt(max(1, 100_000 / self.steps)), 6)
