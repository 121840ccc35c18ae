"""Scores for long-tailed classification, in percent."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from decab_jax.errors import require


def class_groups(labeled_counts: Sequence[int], sizes: Sequence[int] = ()) -> dict[str, np.ndarray]:
    """The head, medium and tail classes by labelled count, `sizes` of each or else about a third."""
    classes = len(labeled_counts)
    if not sizes:
        head = max(classes // 3, 1)
        medium = (classes - head) // 2
        sizes = (head, medium, classes - head - medium)
    require(
        sum(sizes) == classes, "data.groups", sizes, f"three numbers that add up to the {classes} classes"
    )
    largest_first = np.argsort(-np.array(labeled_counts), kind="stable")
    return dict(zip(("head", "medium", "tail"), np.split(largest_first, np.cumsum(sizes[:2])), strict=True))


def score(labels: np.ndarray, predictions: np.ndarray, groups: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """A class with no image has a recall of None, and is left out of the means."""
    classes = sum(len(group) for group in groups.values())
    hits = np.bincount(labels[predictions == labels], minlength=classes)
    per_class = percent(hits, np.bincount(labels, minlength=classes))
    recalls = np.array([recall for recall in per_class if recall is not None])
    # DARP's code, behind the published figures, counts a recall of zero as 1/K percent.
    floored = np.where(recalls > 0, recalls, 1 / classes)
    return {
        "balanced_accuracy": float(recalls.mean()),
        "accuracy": percent(hits.sum(), len(labels)),
        "geometric_mean": float(np.exp(np.log(floored).mean())),
        **{name: _mean([per_class[k] for k in group]) for name, group in groups.items()},
        "per_class": per_class,
    }


def no_scores(classes: int) -> dict[str, Any]:
    """In place of `score`, for a run without test images."""
    names = ("balanced_accuracy", "accuracy", "geometric_mean", "head", "medium", "tail")
    return dict.fromkeys(names) | {"per_class": [None] * classes}


def describe(scores: Mapping[str, Any]) -> str:
    titles = {name: name.replace("_", " ") for name in ("balanced_accuracy", "geometric_mean")}
    titles |= {"head": "head", "medium": "medium", "tail": "tail", "ood_auroc": "OOD AUROC"}
    known = [f"{title} {scores[name]:.1f}" for name, title in titles.items() if scores.get(name) is not None]
    return ", ".join(known) or "no images to score"


def percent(part: Any, whole: Any) -> Any:
    """100 · part / whole as a Python number or list, with None where `whole` is 0."""
    shares = np.asarray(100.0 * np.asarray(part) / np.maximum(whole, 1), object)
    return np.where(np.asarray(whole) > 0, shares, np.array(None)).tolist()


def _mean(values: Sequence[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return sum(present) / len(present) if present else None
