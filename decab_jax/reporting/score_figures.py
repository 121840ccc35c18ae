"""Figures of the confidences and the OOD scores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from decab_jax.data.dataset import OOD
from decab_jax.reporting.canvas import COLOURS, Classes, Plot, add_legend, look, panels, side_by_side
from decab_jax.reporting.groups import Group
from decab_jax.reporting.paper_figures import with_held_out

_BINS = 10


class Reliability(NamedTuple):
    """In percent, for bins of equal numbers of images."""

    confidence: np.ndarray
    accuracy: np.ndarray
    error: float  # The expected calibration error.


def reliability(confidence: np.ndarray, is_right: np.ndarray) -> Reliability:
    bins = np.array_split(np.argsort(confidence, kind="stable"), min(_BINS, max(1, len(confidence) // 10)))
    claimed, actual = (np.array([100 * values[x].mean() for x in bins]) for values in (confidence, is_right))
    return Reliability(
        claimed, actual, float(np.average(abs(claimed - actual), weights=list(map(len, bins))))
    )


def calibration(groups: Sequence[Group], classes: Classes) -> Plot | None:
    if not (groups := with_held_out(groups)):
        return None
    figure, (axes,) = side_by_side(1, groups)
    axes.plot([0, 100], [0, 100], color="0.7", lw=1)
    for number, group in enumerate(groups):
        sets = [found.held_out for found in group.evidence()]
        curve = reliability(
            np.concatenate([x.confidence for x in sets]),
            np.concatenate([x.predicted == x.truth for x in sets]),
        )
        label = f"{group.title}: ECE {curve.error:.1f}"
        axes.plot(curve.confidence, curve.accuracy, **look(number), label=label, gid="key")
    axes.set(xlabel="Confidence, %", ylabel="Accuracy, %")
    add_legend(figure, axes)
    caption = "Held-out images of all seeds, in bins of equal size. Below the diagonal, a model is too sure."
    return Plot("calibration", "Calibration", caption, figure)


def ood_scores(groups: Sequence[Group], classes: Classes) -> Plot | None:
    if not (
        groups := [x for x in groups if any(len(y.pool.rows) + len(y.held_out.rows) for y in x.evidence())]
    ):
        return None
    figure, every = panels(groups, 2.6)
    for axes, group in zip(every, groups, strict=True):
        found = group.evidence()[0]
        is_known = found.pool.truth == OOD
        sets = {
            "Held out": found.held_out.ood_score,
            "Known outliers": found.pool.ood_score[is_known],
            "Rest of the pool" if is_known.any() else "Pool": found.pool.ood_score[~is_known],
        }
        scores = np.concatenate(list(sets.values()))
        edges = np.histogram_bin_edges(scores, int(np.clip(np.sqrt(len(scores)), 5, 40)))
        for number, (name, own) in enumerate(sets.items()):
            if len(own):
                shares = 100 * np.histogram(own, edges)[0] / len(own)
                style = {"color": COLOURS[number], "linestyle": look(number)["linestyle"], "lw": 1.5}
                axes.stairs(shares, edges, **style, label=f"{name} ({len(own):,})")
        axes.set(xlabel="OOD score", ylabel="% of the set")
        axes.margins(y=0.3)
        axes.legend(fontsize=7)
    return Plot("ood-scores", "OOD scores", "For the first seed. Junk should lie to the right.", figure)
