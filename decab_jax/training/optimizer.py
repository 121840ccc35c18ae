"""The network's optimiser."""

import math
from dataclasses import dataclass, replace

import optax

from decab_jax.errors import require, require_one_of
from decab_jax.training.muon import scale_by_muon


@dataclass(frozen=True, kw_only=True)
class OptimizerSpec:
    """Both kinds of decay cover every parameter of the network, as in the papers' code."""

    name: str = "adam"  # Or "sgd", or "muon".
    learning_rate: float = 2e-3
    schedule: str = "constant"  # Or "cosine", down to zero.
    warmup: float = 0.0  # Share of the steps over which the rate rises from zero.
    momentum: float = 0.9  # SGD's, or Adam's β_1.
    nesterov: bool = True  # For SGD.
    l2: float = 0.0  # Added to the gradient.
    weight_decay: float = 0.02  # Decoupled: each step multiplies the weights by 1 − rate · weight_decay.
    encoder_rate: float = (
        1.0  # The encoder's share of the rate. A pretrained one needs far less than the heads.
    )

    def __post_init__(self) -> None:
        require_one_of("optimizer.name", self.name, ("adam", "sgd", "muon"))
        require_one_of("optimizer.schedule", self.schedule, ("constant", "cosine"))
        for name in ("learning_rate", "l2", "weight_decay", "encoder_rate"):
            require(getattr(self, name) >= 0, f"optimizer.{name}", getattr(self, name), "at least 0")
        for name in ("warmup", "momentum"):
            require(
                0 <= getattr(self, name) < 1, f"optimizer.{name}", getattr(self, name), "from 0 to below 1"
            )

    def scale_batch(self, factor: int) -> "OptimizerSpec":
        """For batches that many times larger: SGD's rate grows in proportion, and Adam's with the root.

        A high rate needs a warm-up. The decay that an image brings stays the same.
        """
        if factor == 1:
            return self
        gain = factor if self.name == "sgd" else math.sqrt(factor)
        return replace(
            self,
            learning_rate=self.learning_rate * gain,
            weight_decay=self.weight_decay * factor / gain,
            warmup=max(self.warmup, 0.05),
        )


def make_optimizer(spec: OptimizerSpec, steps: int) -> optax.GradientTransformation:
    directions = {
        "adam": optax.scale_by_adam(spec.momentum),
        "sgd": optax.trace(spec.momentum, spec.nesterov),
        "muon": scale_by_muon(spec.momentum),
    }
    return optax.chain(
        optax.add_decayed_weights(spec.l2),
        directions[spec.name],
        optax.add_decayed_weights(spec.weight_decay),
        optax.scale_by_learning_rate(make_schedule(spec, steps)),
        # Only where it is needed, since even an empty link is part of the checkpoint's layout.
        *([_scale_encoder(spec.encoder_rate)] if spec.encoder_rate != 1 else []),
    )


def _scale_encoder(factor: float) -> optax.GradientTransformation:
    return optax.masked(optax.scale(factor), lambda params: {name: name == "encoder" for name in params})


def make_schedule(spec: OptimizerSpec, steps: int) -> optax.Schedule:
    peak = spec.learning_rate
    end = 0.0 if spec.schedule == "cosine" else peak
    return optax.warmup_cosine_decay_schedule(0.0, peak, int(spec.warmup * steps), steps, end)
