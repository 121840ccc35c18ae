"""From the config's sources to the arrays that a run trains and scores on."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType

import numpy as np

from decab_jax.data import leaks
from decab_jax.data.duplicates import digests_of
from decab_jax.data.holdout import describe_hold_out, describe_untested
from decab_jax.data.images import ImageSet
from decab_jax.data.labels import (
    find_classes,
    is_labeled,
    lookalikes,
    name_other_classes,
    names_of,
    numbers_by_name,
    numbers_by_value,
)
from decab_jax.data.notices import counted, some, warn
from decab_jax.data.sources import ROLES, check_source, read_source
from decab_jax.data.spec import DataSpec
from decab_jax.data.splits import Split, make_split
from decab_jax.data.stored import Images, in_chunks, select
from decab_jax.errors import InputError, require_one_of

UNKNOWN, OOD = -1, -2


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """Every label here is a class number: a position in `class_names`."""

    class_names: tuple[str, ...]
    split: Split
    images: Images  # The labelled images, followed by the pool.
    labels: np.ndarray  # Of the labelled images.
    pool_truth: np.ndarray  # A class, UNKNOWN or OOD for each pool image. For diagnostics only.
    validation_images: Images
    validation_labels: np.ndarray
    test_images: Images
    test_labels: np.ndarray  # Empty if there is no test set.
    remarks: tuple[str, ...] = ()  # Sentences on what was held out or left out.
    paths: Sequence[str] = ()  # Of `images`, with "" for one that has no file.
    validation_paths: Sequence[str] = ()
    test_paths: Sequence[str] = ()
    integer_labels: bool = False  # Whether `class_names` spell out the integers that the source gave.

    def class_counts(self, labels: np.ndarray) -> list[int]:
        return np.bincount(labels[labels >= 0], minlength=len(self.class_names)).tolist()

    def counts(self) -> dict[str, list[int] | int]:
        return {
            "labeled_counts": self.class_counts(self.labels),
            "unlabeled_counts": self.class_counts(self.pool_truth),
            "unknown_count": int(np.sum(self.pool_truth == UNKNOWN)),
            "ood_count": int(np.sum(self.pool_truth == OOD)),
        }

    def fingerprint(self) -> str:
        """Equal for the same images and labels, wherever they came from."""
        digest = hashlib.sha256()
        for images in (self.images, self.validation_images, self.test_images):
            for chunk in in_chunks(images):
                digest.update(np.ascontiguousarray(chunk).data)
        for labels in (self.labels, self.pool_truth, self.validation_labels, self.test_labels):
            digest.update(labels.astype("<i4").data)
        return digest.hexdigest()

    def summary(self) -> str:
        """The split as a table, and the remarks on it."""
        columns = (self.labels, self.pool_truth, self.validation_labels, self.test_labels)
        counts = np.array([self.class_counts(labels) for labels in columns]).T
        rows = [
            ("class", "labelled", "unlabelled", "validation", "test"),
            *((name, *row) for name, row in zip(self.class_names, counts, strict=True)),
            ("total", *counts.sum(axis=0)),
        ]
        width = max(len(row[0]) for row in rows)
        table = [name.ljust(width) + "".join(f"{cell:>12}" for cell in cells) for name, *cells in rows]
        pool = "The pool also holds {ood_count} OOD images and {unknown_count} of unknown class."
        return "\n".join([*table, pool.format(**self.counts()), *self.remarks])


def load_dataset(spec: DataSpec, given: Mapping[str, ImageSet] = MappingProxyType({})) -> Dataset:
    """`given` maps a role, such as "train", to images that take the place of that field's source."""
    sources = _read_sources(spec, given)
    if "test" in sources:
        spec = replace(spec, test=spec.test or "given")
    train = sources["train"]
    nothing = ImageSet(np.empty((0, *train.images.shape[1:]), np.uint8))
    test, extra, outliers = (sources.get(role, nothing) for role in ("test", "unlabeled", "ood"))
    classes = find_classes(train)
    names, train_labels = tuple(names_of(classes, train)), numbers_by_value(train, classes)
    if alike := lookalikes(names):
        warn(f"data.train: these look alike, but are separate classes: {some(alike)}")

    # Published splits of prepared data stay as they are, whatever copies they hold.
    minds_copies = not spec.test or any(source.is_own for source in sources.values())
    digests = digests_of(train) if minds_copies else None
    split = make_split(train_labels, names, len(outliers.images), spec, digests)
    if spec.test:
        test = _labeled_part(test)
        test_images, test_labels, remarks = test.images, _test_labels(test, train, classes), []
    else:
        test_images, test_labels = select((train.images, split.test)), train_labels[split.test]
        remarks = [describe_hold_out(len(split.test), spec.test_share)]
    remarks += describe_untested(test_labels, names)

    extra_rows = np.arange(len(extra.images))
    if digests is not None:
        found = leaks.Digests(digests, *map(digests_of, (test, extra, outliers)))
        remarks += leaks.describe(split, train_labels, found)
        split, extra_rows = leaks.clean_pool(split, found)
    extra_truth = _pool_truth(extra, train, classes)[extra_rows]
    own_rows = np.concatenate([split.labeled, split.unlabeled])
    return Dataset(
        class_names=names,
        split=split,
        images=select(
            (train.images, own_rows),
            (extra.images, extra_rows),
            (outliers.images, split.ood),
        ),
        labels=train_labels[split.labeled],
        pool_truth=np.concatenate([train_labels[split.unlabeled], extra_truth, np.full(len(split.ood), OOD)]),
        validation_images=select((train.images, split.validation)),
        validation_labels=train_labels[split.validation],
        test_images=test_images,
        test_labels=test_labels,
        remarks=tuple(remarks),
        paths=[*_paths(train, own_rows), *_paths(extra, extra_rows), *_paths(outliers, split.ood)],
        validation_paths=_paths(train, split.validation),
        test_paths=_paths(test, np.arange(len(test_labels))) if spec.test else _paths(train, split.test),
        integer_labels=classes.dtype.kind == "i" and not train.label_names,
    )


def _paths(source: ImageSet, rows: np.ndarray) -> list[str]:
    return [""] * len(rows) if source.paths is None else source.paths[rows].tolist()


def _read_sources(spec: DataSpec, given: Mapping[str, ImageSet]) -> dict[str, ImageSet]:
    """Those in use, by role."""
    for name in given:
        require_one_of("the role of given images", name, ROLES)
    roles = [x for x in ROLES if (x in given or getattr(spec, x)) and (x != "ood" or spec.ood_share)]
    for role in roles:
        if role not in given:
            check_source(spec, role)
    sources: dict[str, ImageSet] = {}
    for role in roles:
        found = sources[role] = given[role] if role in given else read_source(spec, role)
        if role in given:
            sources[role] = found._replace(digests=digests_of(found))
        if found.labels is None and role in ("train", "test"):
            raise InputError(f"data.{role} needs labels")
        size, train_size = (f"{x.images.shape[1]}×{x.images.shape[2]}" for x in (found, sources["train"]))
        if size != train_size:
            raise InputError(
                f"data.{role} has {size} images and data.train {train_size}: set data.image_size"
            )
    return sources


def _labeled_part(test: ImageSet) -> ImageSet:
    assert test.labels is not None
    rows = np.flatnonzero(is_labeled(test.labels))
    if test.digests is None or len(rows) == len(test.labels):
        return test
    if not len(rows):
        raise InputError("data.test has no labelled images")
    warn(f"data.test: leaving out {counted(len(test.labels) - len(rows), 'unlabelled image')}")
    images, paths = select((test.images, rows)), None if test.paths is None else test.paths[rows]
    return ImageSet(images, test.labels[rows], test.label_names, test.digests[rows], paths)


def _test_labels(test: ImageSet, train: ImageSet, classes: np.ndarray) -> np.ndarray:
    assert test.labels is not None
    if name_other_classes(test, train):
        raise InputError("data.test and data.train name different classes")
    numbers = numbers_by_name(test, train, classes)
    if strangers := np.unique(test.labels[numbers == UNKNOWN]).tolist():
        raise InputError(f"data.test has labels that data.train lacks: {strangers[:10]}")
    return numbers


def _pool_truth(extra: ImageSet, train: ImageSet, classes: np.ndarray) -> np.ndarray:
    if name_other_classes(extra, train):
        return np.full(len(extra.images), UNKNOWN)
    # Between prepared sources only equal values match, as in the fingerprints of saved runs.
    return (
        numbers_by_name(extra, train, classes)
        if extra.is_own or train.is_own
        else numbers_by_value(extra, classes)
    )
