"""Keeps copies of the test and validation images out of training."""

from typing import NamedTuple

import numpy as np

from decab_jax.data.duplicates import is_disputed
from decab_jax.data.notices import counted
from decab_jax.data.splits import Split


class Digests(NamedTuple):
    """Of each source's images."""

    train: np.ndarray
    test: np.ndarray
    unlabeled: np.ndarray
    ood: np.ndarray


def clean_pool(split: Split, digests: Digests) -> tuple[Split, np.ndarray]:
    """The split and the positions in `data.unlabeled`, without any copy of an image that is scored."""
    scored = _scored(split, digests)
    cleaned = split._replace(
        unlabeled=split.unlabeled[~np.isin(digests.train[split.unlabeled], scored)],
        ood=split.ood[~np.isin(digests.ood[split.ood], scored)],
    )
    return cleaned, np.flatnonzero(~np.isin(digests.unlabeled, scored))


def describe(split: Split, labels: np.ndarray, digests: Digests) -> list[str]:
    """What `clean_pool` drops, and the copies that only the user can settle."""
    scored = _scored(split, digests)
    pool = np.concatenate([digests.train[split.unlabeled], digests.unlabeled, digests.ood[split.ood]])
    findings = {
        "Left out of the pool, as identical to a test or validation image: {}.": np.isin(pool, scored),
        "Scores are too high, since the labelled set holds copies of {} for testing or validation.": np.isin(
            scored, digests.train[split.labeled]
        ),
        "Labelled, but identical to an image of another class: {}.": is_disputed(digests.train, labels),
    }
    return [text.format(counted(found.sum(), "image")) for text, found in findings.items() if found.any()]


def _scored(split: Split, digests: Digests) -> np.ndarray:
    return np.concatenate([digests.test, digests.train[split.test], digests.train[split.validation]])
