"""A trained classifier, and its predictions for any number of images."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from tqdm import tqdm

from decab_jax.data.inputs import Inputs, open_images
from decab_jax.deploy.recipe import Named
from decab_jax.evaluation.batches import Batched
from decab_jax.training import platforms
from decab_jax.training.sharding import make_mesh

Function = Callable[[Named, jax.Array], dict[str, jax.Array]]


class Predictions(NamedTuple):
    """For consecutive images."""

    names: Sequence[str]
    probabilities: np.ndarray  # (N, K)
    ood_scores: np.ndarray  # (N,)
    errors: Mapping[int, str]  # Why the image at a position is unreadable. Its numbers mean nothing.


@dataclass(frozen=True, eq=False)
class Model:
    card: dict[str, Any]  # The contents of `model.json`.
    weights: dict[str, np.ndarray]
    function: Function

    def __reduce__(self) -> NoReturn:
        raise TypeError("a trained model is not pickled: use Classifier's save and load")

    @property
    def class_names(self) -> list[str]:
        return self.card["class_names"]

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return self.card["preprocessing"]["height"], self.card["preprocessing"]["width"], 3

    def open(self, source: Any) -> Inputs:
        return open_images(source, *self.image_shape[:2])

    def predict(self, inputs: Inputs) -> Iterator[Predictions]:
        every, done = 0.2 if sys.stderr.isatty() else 10, 0
        with tqdm(
            desc="Predicting", total=len(inputs.names), unit=" images", delay=2, mininterval=every
        ) as bar:
            for chunk in inputs:
                outputs, count = self._batched(self._compiled, chunk.images), len(chunk.images)
                names, done = inputs.names[done : done + count], done + count
                yield Predictions(names, outputs["probabilities"], outputs["ood_score"], chunk.errors)
                bar.update(count)

    @functools.cached_property
    def _compiled(self) -> Function:
        return jax.jit(self.function)

    @functools.cached_property
    def _batched(self) -> Batched:
        return Batched(self.weights, make_mesh(platforms.local_devices()), self.image_shape)
