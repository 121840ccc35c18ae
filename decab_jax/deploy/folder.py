"""A model's folder: `model.json`, `weights.safetensors` and, in an export, `program.jaxexport`."""

import functools
import hashlib
import json
import os
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from decab_jax.deploy.model import Model
from decab_jax.deploy.recipe import Named, Recipe, rebuild_recipe
from decab_jax.errors import InputError
from decab_jax.paths import AnyPath, bucket_errors_as_os_errors, to_path
from decab_jax.training.files import write_atomically, write_json

FORMAT_VERSION = 1
CARD, WEIGHTS, PROGRAM = "model.json", "weights.safetensors", "program.jaxexport"


def export_model(model: Model, output: str | os.PathLike[str]) -> None:
    """Refuses to overwrite anything but an unfinished export, or one of the same weights."""
    folder = to_path(output)
    try:
        with bucket_errors_as_os_errors():
            if not _is_free(folder, model):
                raise InputError(f"{folder} holds other files or another model: choose a new folder")
            write_model(model, folder, with_program=True)
    except OSError as error:
        raise InputError(f"cannot export to {folder}: {error}") from error


def _is_free(folder: AnyPath, model: Model) -> bool:
    names = {path.name.removesuffix(".partial") for path in folder.iterdir()} if folder.exists() else set()
    if WEIGHTS in names and (folder / WEIGHTS).exists():
        return (folder / WEIGHTS).read_bytes() == safetensors.numpy.save(model.weights)
    return all(name == WEIGHTS or name.startswith(".") for name in names)


def write_model(model: Model, folder: AnyPath, with_program: bool) -> None:
    """A model that only its user's code could rebuild always gets the program."""
    files = {WEIGHTS: safetensors.numpy.save(model.weights)}
    card = {"format_version": FORMAT_VERSION, **model.card}
    if with_program or card["recipe"] is None:
        files[PROGRAM] = _program(model)
        if isinstance(model.function, Recipe):
            card["logit_correction"] = model.function.constant_correction(model.weights)
    folder.mkdir(parents=True, exist_ok=True)
    for name, contents in files.items():
        write_atomically(folder / name, contents)
    # Last, so that a folder with a card is whole.
    write_json(folder / CARD, card | {"sha256": {name: _sha256(data) for name, data in files.items()}})


def read_model(folder: AnyPath) -> Model:
    try:
        card = json.loads((folder / CARD).read_bytes())
        if (version := card["format_version"]) != FORMAT_VERSION:
            raise InputError(f"{folder} has format version {version}: it needs a newer decab_jax")
        if missing := [key for key in ("class_names", "integer_labels", "preprocessing") if key not in card]:
            raise KeyError(missing[0])
        weights = safetensors.numpy.load(_checked(folder, WEIGHTS, card))
        # JAX promises to read a program for only six months, so the recipe comes first.
        if card["recipe"]:
            return Model(card, weights, rebuild_recipe(card["recipe"]))
        return Model(card, weights, jax.export.deserialize(bytearray(_checked(folder, PROGRAM, card))).call)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{folder / CARD} is damaged, or is not decab_jax's: {error!r}") from error


def _program(model: Model) -> bytes:
    weights = {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in model.weights.items()}
    images = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch"), *model.image_shape), np.uint8)
    function = model.function
    if isinstance(function, Recipe) and model.card["recipe"] is None:
        # A user's own code may need to know its batch size.
        function = jax.vmap(functools.partial(_of_one_image, function), (None, 0))
    export = jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))
    # Otherwise the program would list the paths of this machine's source files.
    limit = jax.config.values["jax_traceback_in_locations_limit"]
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        return bytes(export(weights, images).serialize())
    finally:
        jax.config.update("jax_traceback_in_locations_limit", limit)


def _of_one_image(recipe: Recipe, weights: Named, image: jax.Array) -> dict[str, jax.Array]:
    return {name: rows[0] for name, rows in recipe(weights, image[None]).items()}


def _checked(folder: AnyPath, name: str, card: dict[str, Any]) -> bytes:
    contents = (folder / name).read_bytes()
    if _sha256(contents) != card["sha256"][name]:
        raise InputError(f"{folder / name} is damaged: it does not match its checksum in {CARD}")
    return contents


def _sha256(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()
