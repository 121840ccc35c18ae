"""Labels as people give them, and the classes that they name."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from decab_jax.data.images import ImageSet
from decab_jax.errors import InputError

UNLABELED = "-1"


def class_name(text: str) -> str:
    """macOS spells accents in file names otherwise than a keyboard does."""
    name = unicodedata.normalize("NFC", text.strip())
    return UNLABELED if name in ("", "\N{MINUS SIGN}1") else name


def lookalikes(names: Sequence[str]) -> list[str]:
    """Those that differ from another only as slips of typing do."""
    plain = [unicodedata.normalize("NFKC", name).casefold().rstrip(".") for name in names]
    counts = Counter(plain)
    return [name for name, spelling in zip(names, plain, strict=True) if counts[spelling] > 1]


def to_labels(labels: Any, count: int) -> np.ndarray:
    """(count,) int64 if all are numbers, or else strings. A missing value is −1."""
    values = np.asarray(labels, dtype=object)
    if values.shape not in ((count,), (count, 1)):
        raise InputError(
            f"labels must have one entry for each of the {count} images, not shape {values.shape}"
        )
    plain = [_plain_label(value) for value in values.ravel().tolist()]
    if any(isinstance(value, str) for value in plain):
        return np.array([str(value) for value in plain])
    return np.array(plain, np.int64)


def _plain_label(value: Any) -> int | str:
    if isinstance(value, bytes):
        value = value.decode("utf-8", "backslashreplace")
    elif not isinstance(value, str) and getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, str):
        return -1 if class_name(value) == UNLABELED else class_name(value)
    if value is None or str(value) in ("nan", "<NA>"):  # The last is pandas's.
        return -1
    if isinstance(value, int | float) and float(value).is_integer() and abs(value) < 2**63:
        return int(value)
    raise InputError(f"labels must be whole numbers or strings, with -1 for no label, not {value!r}")


def is_labeled(labels: np.ndarray) -> np.ndarray:
    return labels != (UNLABELED if labels.dtype.kind == "U" else -1)


def find_classes(train: ImageSet) -> np.ndarray:
    """The distinct labels, in order."""
    assert train.labels is not None
    classes = np.unique(train.labels[is_labeled(train.labels)])
    if len(classes) < 2:
        raise InputError(f"data.train needs labelled images of at least two classes, and has {len(classes)}")
    # Saved runs have the strings of an .npz file in alphabetical order, numerals or not.
    return np.array(sorted(classes.tolist(), key=_numbers_first)) if train.is_own else classes


def _numbers_first(label: int | str) -> float:
    return float(label) if re.fullmatch(r"[-+]?\d+(\.\d+)?", str(label)) else math.inf


def names_of(values: np.ndarray, source: ImageSet) -> list[str]:
    names = source.label_names
    return [names[value] if names and value >= 0 else str(value) for value in values.tolist()]


def numbers_by_value(source: ImageSet, classes: np.ndarray) -> np.ndarray:
    """Each label's position in `classes`, or −1."""
    if source.labels is None:
        return np.full(len(source.images), -1)
    positions = {value: number for number, value in enumerate(classes.tolist())}
    return np.array([positions.get(value, -1) for value in source.labels.tolist()], int)


def numbers_by_name(source: ImageSet, train: ImageSet, classes: np.ndarray) -> np.ndarray:
    """The same where the two may spell a class differently: as 7 or "7", or by its name in TFDS."""
    if source.labels is None:
        return numbers_by_value(source, classes)
    positions = {
        class_name(str(spelling)): number
        for spellings in (classes.tolist(), names_of(classes, train))
        for number, spelling in enumerate(spellings)
    }
    values, places = np.unique(source.labels, return_inverse=True)
    found = [
        positions.get(class_name(name), positions.get(str(value), -1))
        for name, value in zip(names_of(values, source), values.tolist(), strict=True)
    ]
    exact = numbers_by_value(source, classes)
    return np.where(exact >= 0, exact, np.array(found, int)[places])


def name_other_classes(source: ImageSet, train: ImageSet) -> bool:
    """Whether the same numbers are known to stand for different classes in the two."""
    return bool(source.label_names and train.label_names) and source.label_names != train.label_names
