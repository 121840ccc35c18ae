"""A frozen encoder's features of a few views of each image, computed once for each machine."""

import contextlib
import dataclasses
import functools
import hashlib
import sqlite3
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

import decab_jax
from decab_jax.augment.stored import StoredViews
from decab_jax.augment.views import AugmentSpec, Normalization, make_views
from decab_jax.data.dataset import Dataset
from decab_jax.data.stored import Images
from decab_jax.errors import InputError
from decab_jax.evaluation.batches import Batched
from decab_jax.methods.task import Task
from decab_jax.models.encoders import Encoder
from decab_jax.models.frozen import embed
from decab_jax.paths import cache_folder
from decab_jax.training.cluster import is_lead
from decab_jax.training.sharding import by_batch

_BATCHES_PER_WRITE = 4


class Featurizer:
    """An image's views follow from its pixels alone, so other seeds, methods and splits share them."""

    def __init__(
        self, encoder: Encoder, identity: str | None, task: Task, augment: AugmentSpec, mesh: Mesh
    ) -> None:
        """`identity` changes whenever the encoder does. Without one nothing is kept on disk."""
        self._feature_size, self._augment = task.feature_size, augment
        name = _digest(
            f"{identity} {task.normalize} {task.image_shape} {decab_jax.__version__}".encode()
        ).hex()
        self._file = cache_folder("features") / f"{name}.sqlite" if identity else None
        self._batched = Batched(encoder.variables, mesh, task.image_shape)
        # Two programs, so that the encoder compiles once for all kinds of view.
        self._embed = jax.jit(functools.partial(embed, encoder.module))
        self._view = jax.jit(
            functools.partial(_view, augment, task.normalize),
            static_argnums=0,
            out_shardings=by_batch(mesh.local_mesh),
        )

    def dataset(self, dataset: Dataset, views: StoredViews, trains_on_pool: bool) -> Dataset:
        """With features for images: a row of views for a training image, and the plain one for others."""
        augmented = len(dataset.images) if trains_on_pool else len(dataset.labels)
        held_out = dataset.validation_images, dataset.test_images
        bar = tqdm(
            desc="Encoding",
            total=augmented * (len(views.kinds) - 1) + sum(map(len, (dataset.images, *held_out))),
            unit=" views",
            disable=not is_lead(),
            delay=1,
            mininterval=0.2 if sys.stderr.isatty() else 10,
        )
        with bar, _store(self._file) as store:
            training = self._features(dataset.images, augmented, views.kinds, store, bar)
            validation, test = (self._features(x, len(x), ["plain"], store, bar)[:, 0] for x in held_out)
        return dataclasses.replace(dataset, images=training, validation_images=validation, test_images=test)

    def _features(
        self, images: Images, augmented: int, kinds: Sequence[str], store: sqlite3.Connection, bar: tqdm
    ) -> np.ndarray:
        """Only the first `augmented` images need more than their plain view."""
        features = np.zeros((len(images), len(kinds), 1, 1, self._feature_size), np.float32)
        count = _BATCHES_PER_WRITE * self._batched.size
        for start in range(0, len(images), count):
            rows = np.arange(start, min(start + count, len(images)))
            pixels = np.ascontiguousarray(images[rows])
            digests = [_digest(image.data) for image in pixels]
            for column, kind in enumerate(kinds if start < augmented else kinds[:1]):
                view = "" if kind == "plain" else f"{kind} {kinds[:column].count(kind)} {self._augment}"
                keys = [_digest(digest + view.encode()) for digest in digests]
                features[rows, column, 0, 0] = self._look_up(pixels, kind, keys, store)
                bar.update(min(len(rows), augmented - start) if column else len(rows))
        return features

    def _look_up(self, pixels: np.ndarray, kind: str, keys: list[bytes], store: sqlite3.Connection) -> list:
        found = [store.execute("SELECT value FROM features WHERE key = ?", [key]).fetchone() for key in keys]
        features = [row and np.frombuffer(row[0], "<f4") for row in found]
        if missing := [place for place, row in enumerate(found) if row is None]:
            seeds = np.array([int.from_bytes(key[:4]) for key in keys], np.uint32)
            made = self._batched(
                lambda weights, *batch: self._embed(weights, self._view(kind, *batch)),
                *(pixels, seeds),
                rows=np.array(missing),
            )
            with store:
                for place, feature in zip(missing, made[:, 0, 0], strict=True):
                    features[place], entry = feature, (keys[place], feature.astype("<f4").tobytes())
                    store.execute("INSERT OR IGNORE INTO features VALUES (?, ?)", entry)
        return features


def _view(
    spec: AugmentSpec, normalize: Normalization, kind: str, images: jax.Array, seeds: jax.Array
) -> jax.Array:
    def view(image: jax.Array, seed: jax.Array) -> jax.Array:
        return make_views(image[None], kind, 1, jax.random.key(seed), spec, normalize)[0][0]

    return jax.vmap(view)(images, seeds)


@contextlib.contextmanager
def _store(file: Path | None) -> Iterator[sqlite3.Connection]:
    try:
        if file:
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(file or ":memory:", timeout=60)) as store:
            store.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB)")
            yield store
    except (sqlite3.Error, OSError) as error:
        raise InputError(
            f"features cannot be kept in {file} ({error}): delete that file, or set XDG_CACHE_HOME"
        ) from error


def _digest(data: bytes | memoryview) -> bytes:
    return hashlib.sha256(data).digest()[:16]
