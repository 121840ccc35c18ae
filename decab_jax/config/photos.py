"""Settings for a few photos of one's own, which depend on the encoder, the device and the data."""

import math
from typing import Any

from decab_jax.methods.task import Task

_LABELS_TO_FINE_TUNE = 1000


def photo_settings(
    is_pretrained: bool, frozen: bool | None, on_cpu: bool, task: Task | None
) -> dict[str, Any]:
    """Values for fields that nothing has set."""
    classes, labels, images = (task.num_classes, task.labeled_size, task.size) if task else (1, 0, 0)
    if frozen is None:
        frozen = is_pretrained and (on_cpu or labels < _LABELS_TO_FINE_TUNE)
    values = _frozen(classes, images) if frozen else _trained(is_pretrained, images)
    return values | {"model.frozen": frozen}


def _frozen(classes: int, images: int) -> dict[str, Any]:
    return {
        **{"steps": max(500, 4 * images // 128), "labeled_batch": 64, "unlabeled_batch": 128},
        **{"optimizer.name": "sgd", "optimizer.learning_rate": 0.03, "optimizer.encoder_rate": 1.0},
        # Strong, which keeps each class's weights near its mean. More classes each get less of the gradient.
        "optimizer.l2": round(0.1 * math.sqrt(5 / max(classes, 5)), 4),
        "optimizer.weight_decay": 0.0,
    }


def _trained(is_pretrained: bool, images: int) -> dict[str, Any]:
    least, rate, encoder_rate = (500, 1e-3, 0.005) if is_pretrained else (2000, 3e-3, 1.0)
    return {
        **{"steps": max(least, 4 * images // 32), "labeled_batch": 32, "unlabeled_batch": 32},
        **{"optimizer.name": "adam", "optimizer.learning_rate": rate, "optimizer.encoder_rate": encoder_rate},
        **{"optimizer.l2": 0.0, "optimizer.weight_decay": 0.02},
    }
