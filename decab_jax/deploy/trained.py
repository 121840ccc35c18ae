"""From an experiment's weights to a model that stands alone, and to the evidence on it."""

import dataclasses
import functools

import jax
import numpy as np

import decab_jax
from decab_jax.augment.stored import StoredViews
from decab_jax.data.dataset import OOD
from decab_jax.data.stored import Images
from decab_jax.deploy.model import Model
from decab_jax.deploy.recipe import Recipe, describe_recipe, name_weights
from decab_jax.evaluation import outliers
from decab_jax.evaluation.batches import Batched
from decab_jax.evaluation.evidence import Evidence, Judged, Shown, gather
from decab_jax.evaluation.predictor import Predictor, Snapshot
from decab_jax.experiment import Experiment
from decab_jax.methods.composition import Method


class Trained:
    """`snapshot` is on the host."""

    def __init__(self, experiment: Experiment, step: int, snapshot: Snapshot) -> None:
        self._experiment, self._step, self._snapshot = experiment, step, snapshot
        learner, data = experiment.learner, experiment.inputs
        self._read = jax.jit(functools.partial(_read, learner.predictor))
        self._batched = Batched(snapshot, experiment.mesh, learner.predictor.method.task.input_shape)
        # Of stored views, the first is the image as it is.
        is_stored = isinstance(data.images, np.ndarray) and isinstance(learner.views, StoredViews)
        self._images = np.asarray(data.images)[:, 0] if is_stored else data.images
        rows = outliers.prototype_rows(data.labels)
        features = self._batched(self._read, self._images, rows=rows)[0]
        self._prototypes = outliers.class_prototypes(features, data.labels[rows])

    def model(self) -> Model:
        made, predictor = self._experiment, self._experiment.learner.predictor
        task, frozen = predictor.method.task, made.encoder if made.settings.model.frozen else None
        base, *add_ons = (part.portable() for part in predictor.method.parts)
        predictor = dataclasses.replace(predictor, method=Method(task, base, tuple(add_ons)))
        recipe = Recipe(predictor, frozen.module if frozen else None)
        card = {
            "decab_jax": decab_jax.__version__,
            "method": made.settings.run.method,
            "step": self._step,
            "class_names": list(made.dataset.class_names),
            "integer_labels": made.dataset.integer_labels,
            "preprocessing": {
                **dict(zip(("height", "width"), task.image_shape, strict=False)),
                "fit": "crop the centre to that shape, then resize bilinearly",
                **task.normalize._asdict(),
            },
            "recipe": describe_recipe(recipe, made.encoder.blueprint, made.dtype),
        }
        weights = name_weights(predictor, self._snapshot, self._prototypes, frozen and frozen.variables)
        return Model(card, weights, recipe)

    def evidence(self, most: int = 10_000, on_test: bool = True) -> Evidence:
        """On up to `most` each of the held-out images, the pool's known outliers and its other images.

        The held-out ones are the test set or the validation set, whichever there is if not both.
        """
        data, inputs = self._experiment.dataset, self._experiment.inputs
        is_test = len(data.test_labels) > 0 and (on_test or not len(data.validation_labels))
        split = "test" if is_test else "validation"
        labels, images, paths = (getattr(data, f"{split}_{name}") for name in ("labels", "images", "paths"))
        # By class, so that each keeps its share.
        rows = np.sort(outliers.spread(np.argsort(labels, kind="stable"), most))
        held_out, features = self._judge(getattr(inputs, f"{split}_images"), rows, labels[rows])

        kinds = (np.flatnonzero(kind) for kind in (data.pool_truth != OOD, data.pool_truth == OOD))
        places = np.concatenate([outliers.spread(kind, most) for kind in kinds])
        pool, _ = self._judge(self._images, len(data.labels) + places, data.pool_truth[places])
        shown = Shown(held_out, images, paths), Shown(pool, data.images, data.paths)
        return gather(self._step, split, shown[0], features, shown[1], data.class_counts(data.labels))

    def _judge(self, images: Images, rows: np.ndarray, truth: np.ndarray) -> tuple[Judged, np.ndarray]:
        if not len(rows):
            return Judged(rows, truth, rows, np.empty(0), np.empty(0)), np.empty(
                (0, self._prototypes.shape[1])
            )
        features, predicted, confidence = self._batched(self._read, images, rows=rows)
        scores = np.asarray(jax.jit(outliers.ood_scores)(features, self._prototypes))
        return Judged(rows, truth, predicted, confidence, scores), features


def _read(predictor: Predictor, snapshot: Snapshot, images: jax.Array) -> tuple[jax.Array, ...]:
    features = predictor.features(snapshot, images)
    logits = predictor.logits(snapshot, features)
    return features, logits.argmax(axis=-1), jax.nn.softmax(logits).max(axis=-1)
