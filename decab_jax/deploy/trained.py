"""From an experiment's weights to a model that stands alone."""

import dataclasses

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
from decab_jax.evaluation.predictor import Snapshot
from decab_jax.experiment import Experiment
from decab_jax.methods.composition import Method

_MOST_FOR_AUROC = 10_000


class Trained:
    """`snapshot` is on the host."""

    def __init__(self, experiment: Experiment, step: int, snapshot: Snapshot) -> None:
        self._experiment, self._step, self._snapshot = experiment, step, snapshot
        learner, data = experiment.learner, experiment.inputs
        self._encode = jax.jit(learner.predictor.features)
        self._batched = Batched(snapshot, experiment.mesh, learner.predictor.method.task.input_shape)
        # Of stored views, the first is the image as it is.
        is_stored = isinstance(data.images, np.ndarray) and isinstance(learner.views, StoredViews)
        self._images = np.asarray(data.images)[:, 0] if is_stored else data.images
        rows = outliers.prototype_rows(data.labels)
        self._prototypes = outliers.class_prototypes(self._features(self._images, rows), data.labels[rows])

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

    def ood_auroc(self) -> float | None:
        """How well the OOD score tells the pool's known outliers from the test images."""
        data = self._experiment.inputs
        known = len(data.labels) + np.flatnonzero(data.pool_truth == OOD)
        if not (len(known) and len(data.test_labels)):
            return None
        test = self._ood_scores(data.test_images, np.arange(len(data.test_labels)))
        return outliers.auroc(test, self._ood_scores(self._images, known))

    def _ood_scores(self, images: Images, rows: np.ndarray) -> np.ndarray:
        features = self._features(images, outliers.spread(rows, _MOST_FOR_AUROC))
        return np.asarray(jax.jit(outliers.ood_scores)(features, self._prototypes))

    def _features(self, images: Images, rows: np.ndarray) -> np.ndarray:
        return self._batched(self._encode, images, rows=rows)
