"""Long-tailed splits of a labelled source."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from decab_jax.data.duplicates import has_twin
from decab_jax.data.holdout import hold_out
from decab_jax.data.spec import DataSpec
from decab_jax.errors import InputError, require


class Split(NamedTuple):
    """Disjoint positions in `data.train`, and positions in `data.ood`."""

    labeled: np.ndarray
    unlabeled: np.ndarray
    validation: np.ndarray
    ood: np.ndarray
    test: np.ndarray  # In `data.train`. Empty if there is a `data.test`.


def long_tail(head: int, imbalance: float, classes: int) -> np.ndarray:
    """⌊head · imbalance^(−r / (classes − 1))⌋ for the ranks r = 0 … classes − 1."""
    # The small addend keeps a whole number that rounding left just short, such as 49 · 49⁻¹.
    return np.floor(head * imbalance ** -np.linspace(0, 1, classes) + 1e-9).astype(int)


def make_split(
    labels: np.ndarray,
    class_names: Sequence[str],
    ood_size: int,
    spec: DataSpec,
    digests: np.ndarray | None = None,
) -> Split:
    """`labels` are class numbers, or −1 for images that go straight to the pool.

    A class needs only as many images as the split takes from it. `digests` tell which are identical.
    """
    if digests is None:
        digests = np.arange(len(labels), dtype=np.uint64)
    test = np.empty(0, int) if spec.test else hold_out(labels, digests, spec.test_share, spec.seed)
    members = [np.setdiff1d(np.flatnonzero(labels == k), test) for k in range(len(class_names))]
    available = np.array([len(rows) for rows in members])
    labeled, unlabeled = _class_sizes(available, spec)
    validation = spec.validation_per_class
    if too_small := np.flatnonzero(labeled + unlabeled + validation > available).tolist():
        k = too_small[0]
        spared = np.sum(labels[test] == k)
        besides = f" besides the {spared} held out by data.test_share" if spared else ""
        raise InputError(
            f"class {class_names[k]!r} has {available[k]} images in data.train{besides}, but the split needs "
            f"{labeled[k] + unlabeled[k] + validation}: {labeled[k]} for data.labeled_head, "
            f"{unlabeled[k]} for data.unlabeled_head and {validation} for data.validation_per_class"
        )

    # These shuffles, in this order, pick the very images that DeCAB's code picks for the same seed:
    # it holds out the validation set, reserves a full head for each part, then cuts each to its tail.
    members = _shuffled(members, spec.seed)
    if validation:
        # Images that have a copy go first, so that they are the last to be taken for validation.
        twinned = has_twin(digests, labels)
        members = [rows[np.argsort(~twinned[rows], kind="stable")] for rows in members]
    held_out = [rows[len(rows) - validation :] for rows in members]
    members = _shuffled([rows[: len(rows) - validation] for rows in members], spec.seed)
    room = available - validation - unlabeled
    reserved = labeled if spec.seed is None else np.minimum(labeled.max(), room)
    for_labels = [rows[:n] for rows, n in zip(members, reserved, strict=True)]
    for_pool = [rows[n : n + unlabeled.max()] for rows, n in zip(members, reserved, strict=True)]
    return Split(
        labeled=_draw(for_labels, labeled, spec.seed),
        unlabeled=np.concatenate([_draw(for_pool, unlabeled, spec.seed), np.flatnonzero(labels < 0)]),
        validation=np.concatenate(held_out),
        ood=np.sort(_draw([np.arange(ood_size)], [round(spec.ood_share * ood_size)], spec.seed)),
        test=test,
    )


def _class_sizes(available: np.ndarray, spec: DataSpec) -> tuple[np.ndarray, np.ndarray]:
    """The labelled and the unlabelled images wanted from each class."""
    if spec.labeled_share:
        left = available - spec.validation_per_class
        # Halves round to even, as in CoSSL's code.
        labeled = np.maximum(np.round(left * spec.labeled_share).astype(int), 1)
        return labeled, np.maximum(left - labeled, 0)

    classes = len(available)
    order = spec.class_order or np.argsort(-available, kind="stable").tolist()
    complete = len(order) == classes and set(order) == set(range(classes))
    require(complete, "data.class_order", order, f"the numbers 0 to {classes - 1} in some order")
    rank = np.argsort(order)

    pool_profile = long_tail(spec.unlabeled_head, spec.unlabeled_imbalance or spec.labeled_imbalance, classes)
    unlabeled = (pool_profile[::-1] if spec.unlabeled_reversed else pool_profile)[rank]
    if spec.labeled_head:
        labeled = long_tail(spec.labeled_head, spec.labeled_imbalance, classes)[rank]
    else:
        labeled = available - unlabeled - spec.validation_per_class
    return np.maximum(labeled, 1), unlabeled


def _draw(groups: list[np.ndarray], sizes: Iterable[int], seed: int | None) -> np.ndarray:
    return np.concatenate([rows[:size] for rows, size in zip(_shuffled(groups, seed), sizes, strict=True)])


def _shuffled(groups: list[np.ndarray], seed: int | None) -> list[np.ndarray]:
    if seed is None:
        return groups
    # RandomState's output is frozen, unlike Generator's, so a split outlives NumPy upgrades.
    generator = np.random.RandomState(seed)
    return [generator.permutation(rows) for rows in groups]
