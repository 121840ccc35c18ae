"""Our own recipe for a long tail and a pool of unknown shape. It is from neither paper."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from decab_jax.methods.context import Encoded, Forward, Outcome, PyTree, Step, Stream
from decab_jax.methods.fields import NonNegative, Probability
from decab_jax.methods.fixmatch import fixmatch_losses
from decab_jax.methods.hooks import AddOns
from decab_jax.methods.interface import PREDICTIONS, PSEUDO_LABELS, Base
from decab_jax.methods.statistics import histogram, move_towards, normalize, uniform
from decab_jax.methods.task import Task

_FLOOR = 0.01  # Of an equal share, for a class that has no pseudo-labels.


@dataclass(frozen=True, kw_only=True)
class Balance(Base):
    """L = mean CE(y, f(weak x) + κ log π) + λ_u mean 1[max q ≥ η] CE(argmax q, f(strong u) + κ_u log ρ).

    π is the labelled prior, and ρ the classes' shares of the pseudo-labels accepted lately, which the memory
    counts. Each loss is adjusted for the classes that it really sees, outliers and all, so f itself stays
    balanced. q = softmax f̄(weak u) comes from the moving average in evaluation mode, with no backward pass.
    """

    name = "balance"
    corrects = (PSEUDO_LABELS, PREDICTIONS)

    threshold: Probability = 0.8  # η
    unlabeled_weight: NonNegative = 1.0  # λ_u
    strength: NonNegative = 1.2  # κ. Above 1, since a network fits its few tail images better than the class.
    pool_strength: NonNegative = 1.0  # κ_u
    momentum: Probability = 0.99  # Of the counts.

    @classmethod
    def defaults(cls, task: Task) -> dict[str, Any]:
        # A strongly regularised head is seldom confident. The optimiser is in `config.tables.recipe_cell`.
        return {"balance.threshold": 0.7} if task.embed else {}

    def streams(self, task: Task) -> dict[str, Stream]:
        pool = Stream(
            "unlabeled" if task.pool_size else "all", task.unlabeled_batch, {"weak": 1, "strong": 1}
        )
        return {"labeled": Stream("labeled", task.labeled_batch, {"weak": 1}), "unlabeled": pool}

    def loss_weights(self) -> dict[str, float]:
        return {"labeled": 1.0, "unlabeled": self.unlabeled_weight}

    def init_memory(self, task: Task) -> jax.Array:
        return uniform(task.num_classes)

    def loss(self, step: Step, add_ons: AddOns) -> tuple[Outcome, Forward]:
        task, x, u = step.task, step.batches["labeled"], step.batches["unlabeled"]
        teacher = step.copies.scored()
        (features,) = teacher.encode(*u.views["weak"], train=False)
        weak = jax.lax.stop_gradient(Encoded(features, teacher.classify(features)))
        guess = add_ons.select(weak, add_ons.probabilities(weak), self.threshold)

        accepted = histogram(guess.classes, task.num_classes, guess.accepted) / len(features)
        counts = move_towards(step.memory, accepted, task.momentum(self.momentum))
        labeled, strong = step.network.encode(*x.views["weak"], *u.views["strong"])
        losses, forward = fixmatch_losses(
            *(step, add_ons, [labeled], weak, [strong], guess),
            offsets=self.strength * jnp.log(task.labeled_prior)[None],
            pool_offsets=self.pool_strength * jnp.log(normalize(counts) + _FLOOR / task.num_classes)[None],
        )
        return Outcome(losses, counts), forward

    def report(self, params: PyTree, memory: jax.Array) -> dict[str, jax.Array]:
        return {"accepted_prior": normalize(memory)}
