"""CDMAD: class-distribution-mismatch-aware debiasing (Lee and Kim, CVPR 2024)."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from decab_jax.data.picture import read_picture
from decab_jax.methods.context import Context, Step
from decab_jax.methods.fields import Share
from decab_jax.methods.interface import PREDICTIONS, PSEUDO_LABELS, AddOn
from decab_jax.methods.task import Task


@dataclass(frozen=True, kw_only=True)
class CDMAD(AddOn):
    """Subtracts b, the logits of an image with nothing in it, for pseudo-labels and at test.

    The memory is that image. Follows `LeeHyuck/CDMAD`, whose "white" image is all ones after normalisation.
    It passes through the network alone, in training mode for pseudo-labels and in evaluation mode at test.
    Departures: the first of those passes leaves BatchNorm's running statistics alone, the warm-up is 100 of
    500 epochs rather than 101, and ReMixMatch keeps its recent predictions from one epoch to the next.
    """

    name = "cdmad"
    needs = (PSEUDO_LABELS,)
    corrects = (PSEUDO_LABELS, PREDICTIONS)

    reference: str = ""  # A colour or an image file, in place of the authors' image.
    warmup: Share = 0.2  # In which pseudo-labels are left alone.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reference:
            read_picture("cdmad.reference", self.reference, 1, 1)

    @classmethod
    def defaults(cls, task: Task) -> dict[str, Any]:
        return soft_label_defaults(task) | {"remixmatch.weak_labeled_weight": 1.0}

    def init_memory(self, task: Task) -> jax.Array:
        # At once, or a frozen encoder's weights would be compiled into the caller's program.
        with jax.ensure_compile_time_eval():
            image = jnp.ones((1, *task.image_shape))
            if self.reference:
                picture = read_picture("cdmad.reference", self.reference, *task.image_shape[:2])
                image = task.normalize(jnp.asarray(picture)[None])
            return task.embed(image) if task.embed else image

    def portable(self) -> "CDMAD":
        return replace(self, reference="")

    def refine(self, step: Step, features: jax.Array, logits: jax.Array) -> jax.Array:
        network = step.copies.live()
        return logits - step.past(self.warmup) * network.classify(*network.encode(step.memory))

    def adjust_prediction(self, context: Context, features: jax.Array, logits: jax.Array) -> jax.Array:
        return logits - context.network.classify(*context.network.encode(context.memory, train=False))


def is_large(task: Task) -> bool:
    """Where CDMAD and LLA change their settings."""
    return task.size >= 30_000


def soft_label_defaults(task: Task) -> dict[str, Any]:
    """How CDMAD, and LLA after it, change their bases."""
    # Their 0.08 is for CIFAR-100, their only small data set with many classes.
    decay = 0.01 if is_large(task) else 0.08 if task.num_classes >= 100 else 0.04
    return {
        "optimizer.weight_decay": decay,
        "fixmatch.threshold": 0.0,
        "fixmatch.soft_targets": True,
        "fixmatch.passes": "separate",
        "remixmatch.temperature": 1.0,
        "remixmatch.unlabeled_weight": 2.0,
        "remixmatch.rotation_weight": 0.5 if is_large(task) else 1.0,
    }
