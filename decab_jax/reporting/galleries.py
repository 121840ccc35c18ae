"""Grids of images: the views, the confident errors, the likely outliers, and what to label next."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from decab_jax.augment.views import AugmentSpec, Normalization, make_views
from decab_jax.data.dataset import OOD, UNKNOWN
from decab_jax.evaluation.evidence import Evidence, Gallery, Judged
from decab_jax.reporting.runs import Run

_VIEWS = {"weak": 2, "strong": 5}


class Grid(NamedTuple):
    title: str
    tiles: list[tuple[np.ndarray, str]]  # Images and their captions.


def views(run: Run, evidence: Evidence) -> Grid:
    """A row of eight for each image."""
    normalize = Normalization(*(tuple(run.record["data"][name]) for name in ("mean", "std")))
    columns = [(evidence.samples, "as it is")]
    for kind, count in _VIEWS.items():
        made = _views(evidence.samples, kind, count, AugmentSpec(**run.record["augment"]), normalize)
        pixels = (
            np.round(255 * (np.asarray(made) * normalize.std + normalize.mean)).clip(0, 255).astype(np.uint8)
        )
        columns += [(column, kind) for column in pixels]
    tiles = [(images[row], kind) for row in range(min(3, len(evidence.samples))) for images, kind in columns]
    return Grid("Augmented views", tiles)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _views(images: jax.Array, kind: str, count: int, spec: AugmentSpec, normalize: Normalization) -> tuple:
    return make_views(images, kind, count, jax.random.key(0), spec, normalize)


def galleries(evidence: Evidence, names: Sequence[str]) -> Iterator[Grid]:
    for title, gallery, judged in (
        ("The most confident errors", evidence.errors, evidence.held_out),
        ("The likeliest outliers in the pool", evidence.outliers, evidence.pool),
        (
            "Worth labelling next: uncertain, but near a class, smallest class first",
            evidence.doubts,
            evidence.pool,
        ),
    ):
        if len(gallery.places):
            yield Grid(title, list(zip(gallery.images, _captions(gallery, judged, names), strict=True)))


def _captions(gallery: Gallery, judged: Judged, names: Sequence[str]) -> Iterator[str]:
    for place, file in zip(gallery.places, gallery.names, strict=True):
        truth = judged.truth[place]
        lines = (
            f"{names[judged.predicted[place]]}, {judged.confidence[place]:.0%}",
            "" if truth == UNKNOWN else f"is: {'an outlier' if truth == OOD else names[truth]}",
            f"OOD {judged.ood_score[place]:.2f}",
            str(file),
        )
        yield "\n".join(filter(None, lines))
