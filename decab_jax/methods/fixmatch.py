"""FixMatch (Sohn et al., NeurIPS 2020), and its two losses for the bases that build on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

from decab_jax.losses import PseudoLabels
from decab_jax.methods.context import Encoded, Forward, Guess, Outcome, Step, Stream
from decab_jax.methods.fields import Count, NonNegative, Probability
from decab_jax.methods.hooks import AddOns
from decab_jax.methods.interface import PSEUDO_LABELS, STRONG_VIEWS, THRESHOLD_TESTS, Base
from decab_jax.methods.task import Task
from decab_jax.models.network import Network


@dataclass(frozen=True, kw_only=True)
class FixMatch(Base):
    """L = mean CE(y, f(weak x)) + λ_u mean 1[max q ≥ η] CE(t, f(strong u)), with q = softmax f(weak u).

    The defaults are those of the baseline in LLA's tables, which comes from DARP's code.
    """

    name = "fixmatch"
    makes = (PSEUDO_LABELS, STRONG_VIEWS, THRESHOLD_TESTS)

    threshold: Probability = 0.95  # η
    soft_targets: bool = False  # t = q rather than argmax q.
    strong_views: Count = 2
    unlabeled_weight: NonNegative = 1.0  # λ_u
    # Which views share BatchNorm statistics: all ("joint", DeCAB's code), all but the weak
    # unlabelled one ("weak_apart", DARP's) or none ("separate", CDMAD's).
    passes: Literal["joint", "weak_apart", "separate"] = "weak_apart"
    labeled_in_pool: bool = False  # Also draw labelled images, without labels, as DARP and CDMAD do.

    def streams(self, task: Task) -> dict[str, Stream]:
        views = {"weak": 1, "strong": self.strong_views}
        return {
            "labeled": Stream("labeled", task.labeled_batch, {"weak": 1}),
            "unlabeled": Stream("all" if self.labeled_in_pool else "unlabeled", task.unlabeled_batch, views),
        }

    def loss_weights(self) -> dict[str, float]:
        return {"labeled": 1.0, "unlabeled": self.unlabeled_weight}

    def loss(self, step: Step, add_ons: AddOns) -> tuple[Outcome, Forward]:
        network, x, u = step.network, step.batches["labeled"], step.batches["unlabeled"]
        features, labeled, *strong = self._encode(
            network, *u.views["weak"], *x.views["weak"], *u.views["strong"]
        )
        weak = Encoded(features, network.classify(features))
        guess = add_ons.select(weak, add_ons.probabilities(weak), self.threshold)
        losses, forward = fixmatch_losses(
            step, add_ons, [labeled], weak, strong, guess, soft=self.soft_targets
        )
        return Outcome(losses), forward

    def _encode(self, network: Network, weak: jax.Array, *others: jax.Array) -> list[jax.Array]:
        groups: dict[str, list[tuple[jax.Array, ...]]] = {
            "joint": [(weak, *others)],
            "weak_apart": [(weak,), others],
            "separate": [(view,) for view in (weak, *others)],
        }
        return [features for group in groups[self.passes] for features in network.encode(*group)]


def fixmatch_losses(
    step: Step,
    add_ons: AddOns,
    labeled: Sequence[jax.Array],
    weak: Encoded,
    strong: Sequence[jax.Array],
    guess: PseudoLabels,
    *,
    soft: bool = False,
    offsets: jax.Array | float = 0.0,
    pool_offsets: jax.Array | None = None,
) -> tuple[dict[str, jax.Array], Forward]:
    """The "labeled" and "unlabeled" losses, each a mean over views, with `offsets` added to the logits.

    `pool_offsets` take their place in the second.
    """
    shift = offsets if pool_offsets is None else pool_offsets
    labels, targets = step.batches["labeled"].labels, guess.probabilities if soft else guess.classes
    labeled_scale, strong_scale = add_ons.labeled_scale(labels), add_ons.unlabeled_scale(guess.probabilities)
    labeled_logits = [step.network.classify(features * labeled_scale) for features in labeled]
    strong_logits = tuple(step.network.classify(features * strong_scale) for features in strong)
    terms = {
        "labeled": [add_ons.labeled_term(z + offsets, labels) for z in labeled_logits],
        "unlabeled": [add_ons.unlabeled_term(z + shift, targets, guess.accepted) for z in strong_logits],
    }
    losses = {
        name: jnp.array([term.cross_entropy() for term in views]).mean() for name, views in terms.items()
    }
    unlabeled = Guess(weak, guess, tuple(strong), strong_logits)
    return losses, Forward(Encoded(labeled[0], labeled_logits[0]), unlabeled)
