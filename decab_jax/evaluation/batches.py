"""Runs functions of images on this machine's devices, in batches of one size, so that each compiles once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from decab_jax.data.stored import Images
from decab_jax.training import platforms
from decab_jax.training.sharding import by_batch


class Batched:
    def __init__(self, weights: Any, mesh: Mesh, image_shape: Sequence[int]) -> None:
        self._mesh = mesh.local_mesh
        self._weights = jax.tree.map(lambda array: platforms.share(np.asarray(array), self._mesh), weights)
        self.size = platforms.evaluation_batch(self._mesh, math.prod(image_shape[:2]))

    def __call__(self, function: Callable[..., Any], *arrays: Images, rows: np.ndarray | None = None) -> Any:
        """`function(weights, *arrays)` for those rows or all, on the host. It must treat each row alone."""
        rows = np.arange(len(arrays[0])) if rows is None else rows
        outputs: list[Any] = []
        for start in range(0, len(rows), self.size):
            some = np.resize(rows[start : start + self.size], self.size)
            batch = jax.device_put([array[some] for array in arrays], by_batch(self._mesh))
            outputs.append(function(self._weights, *batch))
            # One behind, so that the devices work while the next batch is read.
            outputs[-2:-1] = jax.device_get(outputs[-2:-1])
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(rows)], *outputs)
