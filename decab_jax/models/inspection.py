"""What an encoder makes of images of some size, found without running it."""

import hashlib
import json
from typing import Any, NamedTuple

import jax
import numpy as np

from decab_jax.errors import InputError
from decab_jax.models.encoders import COLLECTIONS, Encoder


class Findings(NamedTuple):
    feature_size: int
    fingerprint: str  # Of what the config does not say of the encoder, wherever it came from.


def inspect_encoder(encoder: Encoder, image_shape: tuple[int, ...]) -> Findings:
    """Refuses one that does not fit its variables."""
    key, images = jax.random.key(0), jax.ShapeDtypeStruct((1, *image_shape), np.float32)
    features, made = jax.eval_shape(lambda x: encoder.module.init_with_output(key, x, False), images)
    if others := [name for name in made if name not in COLLECTIONS]:
        raise InputError(f"the encoder may keep only {' and '.join(COLLECTIONS)}, not {others[0]}")
    need, have = _shapes(made), _shapes(made if encoder.variables is None else encoder.variables)
    if wrong := sorted(name for name in have.keys() | need.keys() if have.get(name) != need.get(name)):
        raise InputError(
            f"the encoder's variables do not fit it at this image size: {wrong[0]} is "
            f"{have.get(wrong[0], 'missing')} and should be {need.get(wrong[0], 'absent')}"
        )
    return Findings(features.shape[-1], _fingerprint(encoder, need))


def _fingerprint(encoder: Encoder, shapes: dict[str, tuple[int, ...]]) -> str:
    if encoder.blueprint and encoder.variables is None:
        return ""
    digest = hashlib.sha256(
        json.dumps([encoder.blueprint, encoder.description, shapes], sort_keys=True).encode()
    )
    for leaf in jax.tree.leaves(encoder.variables):
        digest.update(np.ravel(leaf).view(np.uint8).data)
    return digest.hexdigest()


def _shapes(tree: Any) -> dict[str, tuple[int, ...]]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf.shape for path, leaf in leaves}
