"""Spares a test set from the labelled images, where none is given."""

import math
from collections.abc import Sequence

import numpy as np

from decab_jax.data.duplicates import is_disputed
from decab_jax.data.notices import counted, some

FEWEST_IN_CLASS, MOST_PER_CLASS = 10, 100


def hold_out(labels: np.ndarray, digests: np.ndarray, share: float, seed: int | None) -> np.ndarray:
    """Positions in `labels`. Identical images go together or not at all, which may leave a class short."""
    # A stream of its own, unrelated to the split's. Without a seed, each class's last images go.
    generator = None if seed is None else np.random.RandomState([seed, 1])
    disputed, chosen = is_disputed(digests, labels), []
    for number in range(labels.max() + 1):
        rows = np.flatnonzero(labels == number)
        room, copies = _quota(len(rows), share), dict[int, list[int]]()
        for row in (rows[::-1] if generator is None else generator.permutation(rows)).tolist():
            if not disputed[row]:
                copies.setdefault(digests[row], []).append(row)
        for group in copies.values():
            if len(group) <= room:
                chosen += group
                room -= len(group)
    return np.sort(np.array(chosen, int))


def _quota(count: int, share: float) -> int:
    # The small addend keeps a whole number that rounding left just short, such as 0.29 · 100.
    spare = min(math.floor(share * count + 1e-9), MOST_PER_CLASS, count - 1)
    return spare if count >= FEWEST_IN_CLASS else 0


def describe_hold_out(count: int, share: float) -> str:
    if not share:
        return "There is no test set: data.test is empty and data.test_share is 0."
    rule = (
        f"{100 * share:g}% (data.test_share) of each class that has at least {FEWEST_IN_CLASS}, "
        f"rounded down, and at most {MOST_PER_CLASS} a class"
    )
    if not count:
        return f"There is no test set: data.test is empty, and no labelled image can be held out at {rule}."
    return (
        f"With no data.test, the test set is {counted(count, 'labelled image')} held out of training: {rule}."
    )


def describe_untested(test_labels: np.ndarray, class_names: Sequence[str]) -> list[str]:
    untested = [class_names[k] for k in np.setdiff1d(np.arange(len(class_names)), test_labels)]
    return [f"Classes with no test image: {some(untested, 20)}."] if untested and len(test_labels) else []
