"""The OOD score: how far an image's features point from those of the nearest class's labelled images."""

import jax
import jax.numpy as jnp
import numpy as np

from decab_jax.models.heads import unit_length

_MOST_PER_CLASS = 100


def prototype_rows(labels: np.ndarray) -> np.ndarray:
    """The labelled images that make the prototypes."""
    return np.concatenate([spread(np.flatnonzero(labels == k), _MOST_PER_CLASS) for k in np.unique(labels)])


def spread(rows: np.ndarray, most: int) -> np.ndarray:
    """Up to `most` of them, evenly spaced."""
    return rows[np.linspace(0, len(rows), min(len(rows), most), endpoint=False).astype(int)]


def class_prototypes(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(K, D): the mean direction of each class."""
    directions = features / np.maximum(np.linalg.norm(features, axis=-1, keepdims=True), 1e-12)
    return np.stack([directions[labels == k].mean(axis=0) for k in range(labels.max() + 1)])


def ood_scores(features: jax.Array, prototypes: jax.Array) -> jax.Array:
    """The cosine distance to the nearest prototype, from 0 to 2."""
    cosines = jnp.matmul(unit_length(features), unit_length(prototypes).T, precision="highest")
    return jnp.maximum(1 - cosines.max(axis=-1), 0)


def auroc(inliers: np.ndarray, outliers: np.ndarray) -> float:
    """The chance, in percent, that an outlier scores higher than an inlier. A tie counts as half."""
    ranked = np.sort(inliers)
    below = ranked.searchsorted(outliers, "left") + ranked.searchsorted(outliers, "right")
    return float(50 * below.mean() / len(inliers))
