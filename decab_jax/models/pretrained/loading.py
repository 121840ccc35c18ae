"""Turns a published model into this library's own description and variables."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from decab_jax.errors import InputError, require
from decab_jax.models.pretrained import files, from_timm, from_transformers

# ImageNet's, which both families assume unless a model says otherwise.
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Pretrained(NamedTuple):
    architecture: dict[str, Any]  # For `build_encoder`. It survives JSON.
    variables: dict[str, Any]  # "params" and "batch_stats", as nested dicts of float32 NumPy arrays.
    mean: tuple[float, ...]  # Of each channel, for pixels from 0 to 1.
    std: tuple[float, ...]


def load_pretrained(name: str) -> Pretrained:
    """`name` is a folder with config.json and model.safetensors, or else a model on the Hugging Face hub."""
    try:
        return _load(name)
    except InputError as error:
        raise InputError(f"Cannot load the pretrained model {name}: {error}") from error


def _load(name: str) -> Pretrained:
    config = files.read_json(name, "config.json")
    kind = str(config.get("model_type") or config.get("architecture") or "not named in config.json")
    if kind == "dinov2":
        architecture = from_transformers.architecture(config)
        preprocessing = files.read_json(name, "preprocessor_config.json", required=False)
        mean, std = preprocessing.get("image_mean", _MEAN), preprocessing.get("image_std", _STD)
        variables = from_transformers.variables(architecture, files.read_tensors(name))
    elif kind in from_timm.RESNETS:
        named = files.read_tensors(name)
        architecture = from_timm.architecture(kind, config, named)
        preprocessing = config.get("pretrained_cfg") or config  # Older releases of timm did not nest it.
        require(isinstance(preprocessing, dict), "pretrained_cfg", preprocessing, "a JSON object")
        mean, std = preprocessing.get("mean", _MEAN), preprocessing.get("std", _STD)
        variables = from_timm.variables(architecture, named)
    else:
        supported = f"dinov2 from transformers, and {', '.join(from_timm.RESNETS)} from timm"
        raise InputError(f"its architecture is {kind}; those supported are {supported}")
    mean, std = _per_channel("mean", mean), _per_channel("std", std)
    require(min(std) > 0, "std", std, "positive")
    return Pretrained(architecture, jax.tree.map(np.ascontiguousarray, variables), mean, std)


def _per_channel(field: str, values: Any) -> tuple[float, ...]:
    numbers = isinstance(values, list | tuple) and all(isinstance(value, int | float) for value in values)
    require(numbers and len(values) == 3 and all(map(math.isfinite, values)), field, values, "three numbers")
    return tuple(map(float, values))
