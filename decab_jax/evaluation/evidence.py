"""What a model made of the held-out images and the pool: all that a report needs beyond the log."""

import io
import typing
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from decab_jax.data.dataset import OOD
from decab_jax.data.stored import Images
from decab_jax.errors import InputError
from decab_jax.evaluation.outliers import auroc, spread

_GALLERY, _THUMBNAIL, _FOR_VIEWS, _FOR_MAP = 16, 96, 6, 1000


class Judged(NamedTuple):
    """Some images of a set."""

    rows: np.ndarray  # Their places in it.
    truth: np.ndarray  # A class, UNKNOWN or OOD.
    predicted: np.ndarray
    confidence: np.ndarray
    ood_score: np.ndarray


class Gallery(NamedTuple):
    """Thumbnails, each with its place in a `Judged` and its file's name, if it has one."""

    places: np.ndarray
    names: np.ndarray
    images: np.ndarray


class Shown(NamedTuple):
    judged: Judged
    images: Images
    names: Sequence[str]  # Of `images`, or none.


class Evidence(NamedTuple):
    """Its layout is that of `evidence.npz`."""

    step: np.ndarray
    split: np.ndarray  # Which set `held_out` is: "test" or "validation".
    held_out: Judged
    pool: Judged
    feature_places: np.ndarray  # In `held_out`.
    features: np.ndarray  # Of unit length.
    errors: Gallery  # Of `held_out`: the most confident.
    outliers: Gallery  # Of `pool`: the likeliest.
    doubts: Gallery  # Of `pool`: worth labelling next.
    samples: np.ndarray  # Training images as they are, from which to show the views.

    def ood_auroc(self) -> float | None:
        """How well the OOD score tells the pool's known outliers from the held-out images."""
        known = self.pool.ood_score[self.pool.truth == OOD]
        return auroc(self.held_out.ood_score, known) if len(known) and len(self.held_out.rows) else None

    def to_bytes(self) -> bytes:
        arrays: dict[str, Any] = {}
        for name, part in self._asdict().items():
            is_nested = isinstance(part, Judged | Gallery)
            arrays |= (
                {f"{name}.{x}": array for x, array in part._asdict().items()} if is_nested else {name: part}
            )
        np.savez_compressed(file := io.BytesIO(), allow_pickle=False, **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, contents: bytes) -> "Evidence":
        try:
            with np.lib.npyio.NpzFile(io.BytesIO(contents), allow_pickle=False) as arrays:
                parts: dict[str, Any] = {
                    name: kind(*(arrays[f"{name}.{x}"] for x in kind._fields))
                    if kind in (Judged, Gallery)
                    else arrays[name]
                    for name, kind in typing.get_type_hints(cls).items()
                }
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"evidence.npz is damaged: {error}") from error
        return cls(**parts)


def gather(
    step: int, split: str, held_out: Shown, features: np.ndarray, pool: Shown, class_counts: Sequence[int]
) -> Evidence:
    tested, pooled = held_out.judged, pool.judged
    wrong, mapped = (
        np.flatnonzero(tested.predicted != tested.truth),
        spread(np.argsort(tested.truth), _FOR_MAP),
    )
    lengths = np.maximum(np.linalg.norm(features[mapped], axis=-1, keepdims=True), 1e-12)
    return Evidence(
        step=np.array(step),
        split=np.array(split),
        held_out=tested,
        pool=pooled,
        feature_places=mapped,
        features=(features[mapped] / lengths).astype(np.float16),
        errors=_gallery(held_out, wrong[np.argsort(-tested.confidence[wrong], kind="stable")]),
        outliers=_gallery(pool, np.argsort(-pooled.ood_score, kind="stable")),
        doubts=_gallery(pool, worth_labelling(pooled, class_counts)),
        samples=pool.images[spread(np.arange(sum(class_counts)), _FOR_VIEWS)],
    )


def worth_labelling(pool: Judged, class_counts: Sequence[int]) -> np.ndarray:
    """Each class's least certain images in turn, from the smallest class, without the likelier outliers."""
    queues = []
    for k in np.argsort(class_counts, kind="stable"):
        if len(own := np.flatnonzero((pool.predicted == k) & (pool.truth != OOD))):
            # Within its class, since a small class's images all lie further from its prototype.
            near = own[pool.ood_score[own] <= np.median(pool.ood_score[own])]
            queues.append(near[np.argsort(pool.confidence[near], kind="stable")])
    return np.array([queue[turn] for turn in range(_GALLERY) for queue in queues if turn < len(queue)], int)


def _gallery(shown: Shown, places: np.ndarray) -> Gallery:
    places = places[:_GALLERY]
    rows, side = shown.judged.rows[places], min(_THUMBNAIL, *shown.images.shape[1:3])
    small = [ImageOps.fit(Image.fromarray(image), (side, side)) for image in shown.images[rows]]
    names = np.array([shown.names[row] if len(shown.names) else "" for row in rows], str)
    return Gallery(places, names, np.array(small, np.uint8).reshape(-1, side, side, 3))
