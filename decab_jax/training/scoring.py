"""Scores a snapshot on held-out images."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from decab_jax.data.stored import Images
from decab_jax.evaluation.metrics import score
from decab_jax.evaluation.predictor import Predictor, Snapshot
from decab_jax.training import platforms
from decab_jax.training.sharding import read_batches, replicated


class Scorer:
    """Images that are in memory stay on the devices. Others are read again, a batch at a time."""

    def __init__(
        self,
        images: Images,
        labels: np.ndarray,
        predictor: Predictor,
        groups: Mapping[str, np.ndarray],
        mesh: Mesh,
    ) -> None:
        self._images, self._labels, self._groups = images, labels, groups
        self._predictor, self._mesh = predictor, mesh
        # Equal batches, so that one loop serves; the padding's predictions are dropped.
        count = -(-len(images) // platforms.evaluation_batch(mesh, math.prod(images.shape[1:3])))
        self._rows = np.pad(np.arange(len(images)), (0, -len(images) % (count * mesh.size))).reshape(
            count, -1
        )
        self._resident = [read_batches(images, self._rows, mesh)] if isinstance(images, np.ndarray) else []
        self._scores: dict[int, dict[str, Any]] = {}

    def __call__(self, step: int, snapshot: Snapshot) -> dict[str, Any]:
        """A step is scored once, though it may be the last, the best and a periodic one at the same time."""
        if step not in self._scores:
            parts = (_classify(self._predictor, self._mesh, snapshot, some) for some in self._batches())
            classes = np.concatenate([jax.device_get(part) for part in parts], axis=None)
            self._scores[step] = score(self._labels, classes[: len(self._labels)], self._groups)
        return self._scores[step]

    def _batches(self) -> Iterable[jax.Array]:
        return self._resident or (read_batches(self._images, rows[None], self._mesh) for rows in self._rows)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _classify(predictor: Predictor, mesh: Mesh, snapshot: Snapshot, batches: jax.Array) -> jax.Array:
    classes = jax.lax.map(lambda images: predictor(snapshot, images).argmax(axis=-1), batches)
    return jax.lax.with_sharding_constraint(classes, replicated(mesh))
