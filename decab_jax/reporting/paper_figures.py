"""The figures that DeCAB's and LLA's papers argue through."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import PowerNorm
from matplotlib.ticker import MaxNLocator
from sklearn.manifold import TSNE

from decab_jax.data.dataset import OOD
from decab_jax.evaluation.evidence import Evidence, Judged
from decab_jax.reporting.canvas import CLASS_COLOURS, COLOURS, Classes, Plot, add_legend, look, panels
from decab_jax.reporting.groups import Group

_CONFIDENT, _MOST_WITH_NUMBERS, _LEAST_TO_MAP = 0.95, 12, 10


def confident_outliers(groups: Sequence[Group], classes: Classes) -> Plot | None:
    if not (groups := [x for x in groups if any(np.any(found.pool.truth == OOD) for found in x.evidence())]):
        return None
    figure, every = panels(groups, 2.8, sharey=True)
    for axes, group in zip(every, groups, strict=True):
        pools = [found.pool for found in group.evidence()]
        counts = np.mean([count_confident_outliers(pool, len(classes)) for pool in pools], axis=0)
        axes.bar(range(len(classes)), counts[classes.order], color=COLOURS[0])
        total = f"{counts.sum():,.0f} of {np.sum(pools[0].truth == OOD):,}"
        axes.annotate(total, (0.98, 0.98), xycoords="axes fraction", ha="right", va="top")
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.margins(y=0.15)
        classes.mark(axes.xaxis, "Predicted class")
    every[0].set_ylim(0, max(1, every[0].get_ylim()[1]))
    figure.supylabel("Confident outliers", fontsize=9)
    caption = f"The pool's known outliers that get a confidence above {_CONFIDENT}; the mean over seeds."
    return Plot("confident-outliers", "Confident OOD predictions", f"{caption} As DeCAB's Figure 3.", figure)


def count_confident_outliers(pool: Judged, classes: int) -> np.ndarray:
    return np.bincount(
        pool.predicted[(pool.truth == OOD) & (pool.confidence > _CONFIDENT)], minlength=classes
    )


def confusion(groups: Sequence[Group], classes: Classes) -> Plot | None:
    if not (groups := with_held_out(groups)):
        return None
    figure, every = panels(groups, 3.7)
    for axes, group in zip(every, groups, strict=True):
        shares = confusion_shares(group.evidence(), len(classes))[np.ix_(classes.order, classes.order)]
        # Among many classes each error is faint, and the root lifts it.
        scale = PowerNorm(1 if len(classes) <= _MOST_WITH_NUMBERS else 0.5, 0, 100)
        image = axes.imshow(shares, cmap=colormaps["Blues"].with_extremes(bad="0.85"), norm=scale)
        for row, column in np.argwhere(shares > 0.5).tolist() if len(classes) <= _MOST_WITH_NUMBERS else ():
            ink = "white" if shares[row, column] > 55 else "black"
            text = axes.text(
                column, row, f"{shares[row, column]:.0f}", ha="center", va="center", size=7, c=ink
            )
            text.set_in_layout(False)
        classes.mark(axes.xaxis, "Predicted")
        classes.mark(axes.yaxis, "True")
    figure.colorbar(image, ax=every, label="% of the true class", fraction=0.03, shrink=0.8)
    caption = "Over all seeds, from head to tail. A grey row has no held-out image. As DeCAB's Figure 4."
    return Plot("confusion", "Confusion matrices", caption, figure)


def confusion_shares(evidence: Sequence[Evidence], classes: int) -> np.ndarray:
    """Percent of each true class (row) by predicted class; NaN for a class with no image."""
    counts = np.zeros((classes, classes))
    for found in evidence:
        np.add.at(counts, (found.held_out.truth, found.held_out.predicted), 1)
    totals = counts.sum(axis=1, keepdims=True)
    return 100 * counts / np.where(totals, totals, np.nan)


def feature_map(groups: Sequence[Group], classes: Classes) -> Plot | None:
    if not (groups := [x for x in with_held_out(groups) if _can_be_mapped(x.evidence()[0].features)]):
        return None
    (figure, every), rank = panels(groups, 3.6), np.argsort(classes.order)
    for axes, group in zip(every, groups, strict=True):
        found = group.evidence()[0]
        ranks, features = rank[found.held_out.truth[found.feature_places]], found.features.astype(np.float32)
        tsne = TSNE(perplexity=min(30, (len(features) - 1) / 3), max_iter=500, angle=0.8, random_state=0)
        points = tsne.fit_transform(features)
        axes.set(xticks=[], yticks=[], frame_on=False)
        if len(classes) > _MOST_WITH_NUMBERS:
            dots = axes.scatter(
                points[:, 0], points[:, 1], c=ranks, s=7, cmap="viridis", vmin=0, vmax=len(classes) - 1, lw=0
            )
            continue
        for place, label in enumerate(classes.labels):
            style = look(
                place, color=CLASS_COLOURS[place], linestyle="none", markersize=3.5, markeredgewidth=0
            )
            axes.plot(*points[ranks == place].T, **style, label=label, gid="key")
            if np.any(ranks == place):
                box = {"facecolor": "white", "alpha": 0.7, "edgecolor": "none", "pad": 1}
                axes.annotate(label, np.median(points[ranks == place], axis=0), ha="center", size=7, bbox=box)
    if len(classes) > _MOST_WITH_NUMBERS:
        figure.colorbar(dots, ax=every, label="Class, by rank from head to tail", fraction=0.03, shrink=0.8)
    else:
        add_legend(figure, every[0], min(3 * len(groups), 5), markerscale=2)
    caption = "Up to 1000 held-out images, for the first seed. As DeCAB's Figure 5 and LLA's Figure 6."
    return Plot("features", "t-SNE of features", caption, figure)


def with_held_out(groups: Sequence[Group]) -> list[Group]:
    return [group for group in groups if any(len(found.held_out.rows) for found in group.evidence())]


def _can_be_mapped(features: np.ndarray) -> bool:
    return len(np.unique(features, axis=0)) >= _LEAST_TO_MAP and features.shape[1] > 1
