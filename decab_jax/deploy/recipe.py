"""How a trained model turns images and named weights into predictions."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util

from decab_jax.augment.views import Normalization
from decab_jax.config.records import with_tuples
from decab_jax.evaluation.outliers import ood_scores
from decab_jax.evaluation.predictor import Predictor, Snapshot, Weights
from decab_jax.methods import PARTS
from decab_jax.methods.composition import Method
from decab_jax.methods.task import Task
from decab_jax.models.encoders import rebuild_encoder
from decab_jax.models.frozen import Embedded, embed
from decab_jax.models.network import Network

# By paths such as "params/heads_classifier/kernel". The first word is "params" or "batch_stats" for the
# network, "frozen" for a frozen encoder, "parts" or "memory" for the method, or "prototypes".
Named = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Recipe:
    predictor: Predictor
    frozen: nn.Module | None

    def __call__(self, weights: Named, images: jax.Array) -> dict[str, jax.Array]:
        """For (N, H, W, 3) uint8 images."""
        snapshot = self._snapshot(weights)
        if self.frozen:
            normalize = self.predictor.method.task.normalize
            images = embed(self.frozen, _nested(weights, "frozen"), normalize(images))
        features = self.predictor.features(snapshot, images)
        logits = self.predictor.logits(snapshot, features)
        return {
            "logits": logits,
            "probabilities": jax.nn.softmax(logits),
            "ood_score": ood_scores(features, weights["prototypes"]),
        }

    def constant_correction(self, weights: Named) -> list[float] | None:
        """What the method adds to the classifier's logits, unless that depends on the image."""
        correction = jax.jit(
            lambda named: self.predictor.correction(self._snapshot(named), named["prototypes"])
        )
        rows = np.asarray(correction(weights))
        return rows[0].tolist() if np.allclose(rows, rows[0], atol=1e-4) else None

    def _snapshot(self, weights: Named) -> Snapshot:
        method = self.predictor.method
        layout = jax.eval_shape(
            lambda: {"parts": method.init_params(jax.random.key(0)), "memory": method.init_memory()}
        )
        own = jax.tree.map_with_path(lambda path, _: weights.get(_name(path)), layout)
        network = Weights(_nested(weights, "params"), _nested(weights, "batch_stats"), own["parts"])
        return Snapshot(network, own["memory"])


def name_weights(
    predictor: Predictor, snapshot: Snapshot, prototypes: Any, frozen: Any
) -> dict[str, np.ndarray]:
    """Without the memory that prediction does not read, such as tables of the training images."""
    traced = jax.make_jaxpr(lambda memory: predictor.logits(snapshot._replace(memory=memory), prototypes))
    program, (leaves, layout) = traced(snapshot.memory).jaxpr, jax.tree.flatten(snapshot.memory)
    read = {id(value) for equation in program.eqns for value in equation.invars}
    kept = [leaf if id(value) in read else None for leaf, value in zip(leaves, program.invars, strict=True)]
    tree = {
        "params": snapshot.weights.network,
        "batch_stats": snapshot.weights.batch_stats,
        "parts": snapshot.weights.parts,
        "memory": jax.tree.unflatten(layout, kept),
        "frozen": frozen,
        "prototypes": prototypes,
    }
    return {_name(path): np.asarray(leaf, order="C") for path, leaf in jax.tree.leaves_with_path(tree)}


def describe_recipe(recipe: Recipe, blueprint: dict[str, Any] | None, dtype: str) -> dict[str, Any] | None:
    """For `rebuild_recipe`; None where it would need a user's own code."""
    method = recipe.predictor.method
    if blueprint is None or any(PARTS.get(part.name) is not type(part) for part in method.parts):
        return None
    return {
        "encoder": blueprint,
        "frozen": recipe.frozen is not None,
        "dtype": dtype,
        "method": [[part.name, dataclasses.asdict(part)] for part in method.parts],
        "task": {name: value for name, value in vars(method.task).items() if name != "embed"},
    }


def rebuild_recipe(description: Mapping[str, Any]) -> Recipe:
    fields = with_tuples(description["task"])
    task = Task(**fields | {"normalize": Normalization(*fields["normalize"])})
    parts: list[Any] = [PARTS[name](**with_tuples(values)) for name, values in description["method"]]
    method = Method(task, parts[0], tuple(parts[1:]))
    encoder = rebuild_encoder(description["encoder"], np.dtype(description["dtype"]))
    if description["frozen"]:
        return Recipe(Predictor(Network(Embedded(), method.heads()), method, None), encoder)
    return Recipe(Predictor(Network(encoder, method.heads()), method, task.normalize), None)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _nested(weights: Named, first: str) -> dict[str, Any]:
    return traverse_util.unflatten_dict(dict(weights), sep="/").get(first, {})
