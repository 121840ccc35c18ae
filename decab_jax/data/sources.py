"""Reads a source named in the config: a folder, a CSV, an .npz file, TFDS data or one that is built in."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from decab_jax.data import table
from decab_jax.data.archives import manual_folder
from decab_jax.data.imagenet127 import read_imagenet127
from decab_jax.data.images import ImageSet, to_rgb
from decab_jax.data.listing import Listing, list_classes, list_folder
from decab_jax.data.notices import printable, warn
from decab_jax.data.npz import read_npz
from decab_jax.data.photos import read_photos
from decab_jax.data.places import could_be_tfds, is_tfds, local_path
from decab_jax.data.spec import DataSpec
from decab_jax.errors import InputError
from decab_jax.paths import bucket_errors_as_os_errors, expand_home, to_path

Role = Literal["train", "test", "unlabeled", "ood"]
ROLES: tuple[Role, ...] = get_args(Role)

DIGITS = "sklearn_digits"
IMAGENET127 = "small_imagenet127"

_WITH_LABELS = ("train", "test")


def check_source(spec: DataSpec, role: Role) -> None:
    """Finds a mistyped folder, CSV or name without reading anything."""
    with _named(spec, role):
        _own_files(getattr(spec, role), spec)


def read_source(spec: DataSpec, role: Role) -> ImageSet:
    source = getattr(spec, role)
    with _named(spec, role):
        path = _own_files(source, spec)
        found = _read_own(path, role, spec) if path else _read_prepared(source, role, spec)
        if found.labels is None and role in _WITH_LABELS:
            raise InputError("it has no 'label' for its images")
    return found


@contextlib.contextmanager
def _named(spec: DataSpec, role: Role) -> Iterator[None]:
    try:
        with bucket_errors_as_os_errors():
            yield
    except (InputError, OSError) as error:
        raise InputError(f"data.{role} ({printable(getattr(spec, role))}): {error}") from error


def _own_files(source: str, spec: DataSpec) -> Path | None:
    """The folder or CSV, if that is what `source` names. A data set's name wins over a folder's."""
    if source.lower().endswith(table.SUFFIXES):
        return local_path(source)
    if source.lower().endswith(".npz") or source in (DIGITS, IMAGENET127) or is_tfds(source, spec.tfds_dir):
        return None
    try:
        path = local_path(source)
    except InputError as error:
        if could_be_tfds(source) and not Path(source).exists():
            raise InputError(f"it is neither a folder nor a TFDS data set: {error}") from error
        raise
    if not path.is_dir():
        raise InputError("it must be a folder of images, a .csv file or an .npz file")
    return path


def _read_own(path: Path, role: Role, spec: DataSpec) -> ImageSet:
    listing = _list(path, role, spec)
    for remark in listing.remarks:
        warn(f"data.{role}: {remark}")
    labels = None if listing.labels is None else np.array(listing.labels)
    return read_photos(listing.paths, labels, spec.image_size, key=str(path.resolve()), title=f"data.{role}")


def _list(path: Path, role: Role, spec: DataSpec) -> Listing:
    if not path.is_dir():
        listing = table.list_table(path)
        if listing.labels is None and role in _WITH_LABELS:
            raise InputError("it has no column named 'label'")
        return listing
    # A pile or a test set that is kept inside the labelled folder is not one of its classes.
    others = [expand_home(getattr(spec, other)).resolve() for other in ROLES if getattr(spec, other)]
    inside = [other for other in others if path.resolve() in other.parents and other.is_dir()]
    return (list_classes if role in _WITH_LABELS else list_folder)(path, inside)


def _read_prepared(source: str, role: Role, spec: DataSpec) -> ImageSet:
    if source.lower().endswith(".npz"):
        return read_npz(to_path(source), spec.image_size)
    if Path(source).is_dir():
        warn(f"data.{role}: reading the data set {source}, not the folder; for that, write ./{source}")
    if source == DIGITS:
        return _read_digits(role, spec.image_size)
    if source == IMAGENET127:
        return read_imagenet127(manual_folder(spec.tfds_dir), spec.image_size, train=role != "test")
    # TFDS is slow to import, and a machine that trains on other sources need not have it.
    from decab_jax.data.tfds_source import read_tfds

    return read_tfds(source, role, spec)


def _read_digits(role: Role, size: int) -> ImageSet:
    """The 8×8 digits 0 to 6, with every third image kept for testing; 7 to 9 are the outliers."""
    from sklearn.datasets import load_digits

    if role == "unlabeled":
        raise InputError("the digits have no separate unlabelled images; use data.unlabeled_head")
    digits = load_digits()
    known, held_out = digits.target < 7, np.arange(len(digits.target)) % 3 == 0
    chosen = {"train": known & ~held_out, "test": known & held_out, "ood": ~known}[role]
    images = np.round(digits.images[chosen] * 255 / 16).astype(np.uint8)
    return ImageSet(to_rgb(images, size), digits.target[chosen])
