"""Figures from the runs' logs and scores."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter

from decab_jax.reporting.canvas import MOST_NAMED, Classes, Plot, add_legend, look, panels, side_by_side
from decab_jax.reporting.groups import Group

_MOST_COLUMNS, _LEAST_SHARE = 100, 0.001
_ESTIMATES = {
    "lla_prior": "softmax(λ)",
    "balance_accepted_prior": "Accepted pseudo-labels",
    **dict.fromkeys(
        ("lla_pool_prior", "simpro_pool_prior", "acr_pool_prior", "darp_pool_prior"),
        "Estimated pool",
    ),
    **dict.fromkeys(("udal_mean_prediction", "debiaspl_mean_prediction"), "Mean prediction"),
}


def learning_curves(groups: Sequence[Group], classes: Classes) -> Plot | None:
    if not any(group.first.log for group in groups):
        return None
    figure, (scores, losses) = side_by_side(2, groups)
    for number, group in enumerate(groups):
        _curve(scores, group, ("validation", "test"), "balanced_accuracy", number)
        _curve(losses, group, ("train",), "loss_labeled", number)
    splits = sorted({line["split"] for group in groups for line in group.first.lines("validation", "test")})
    scores.set(xlabel="Step", ylabel=f"Balanced accuracy on {' or '.join(splits) or 'nothing yet'}, %")
    losses.set(xlabel="Step", ylabel="Loss on the labelled images")
    losses.set_ylim(bottom=0)
    add_legend(figure, scores)
    return Plot("learning-curves", "Learning curves", "The mean over seeds, within their range.", figure)


def _curve(axes: Axes, group: Group, splits: Sequence[str], key: str, number: int) -> None:
    values = defaultdict(list)
    for line in (line for run in group.runs for line in run.lines(*splits) if key in line):
        values[line["step"]].append(line[key])
    steps, style = sorted(values), look(number)
    low, mean, high = ([summary(values[step]) for step in steps] for summary in (min, np.mean, max))
    axes.plot(steps, mean, **style, markevery=max(1, len(steps) // 8), label=group.title, gid="key")
    axes.fill_between(steps, low, high, color=style["color"], alpha=0.15, lw=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def recall_by_size(groups: Sequence[Group], classes: Classes) -> Plot | None:
    if not (
        groups := [
            x for x in groups if x.first.scores.get("balanced_accuracy") is not None and x.first.counts
        ]
    ):
        return None
    figure, (axes,) = side_by_side(1, groups)
    for number, group in enumerate(groups):
        sizes = np.mean([run.counts["labeled_counts"] for run in group.runs if run.counts], axis=0)
        recalls = np.array([run.scores["per_class"] for run in group.runs], float).mean(axis=0)
        known = np.flatnonzero(np.isfinite(recalls))
        order, style = known[np.argsort(sizes[known])], look(number)
        bins = np.array_split(order, len(order) if len(order) <= MOST_NAMED else 10)
        axes.plot(
            *([values[x].mean() for x in bins] for values in (sizes, recalls)),
            **style,
            label=group.title,
            gid="key",
        )
        if len(order) > MOST_NAMED:
            axes.plot(sizes, recalls, **look(number, linestyle="none", markersize=2), alpha=0.25)
    axes.set(xscale="log", xlabel="Labelled images in the class", ylabel="Recall, %", ylim=(-3, 103))
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    add_legend(figure, axes)
    caption = (
        f"The mean over seeds. With over {MOST_NAMED} classes, a line joins the means of tenths of them."
    )
    return Plot("recall-by-size", "Recall against class size", caption, figure)


def _over_time(key: str, meaning: str, groups: Sequence[Group], classes: Classes) -> Plot | None:
    field = f"{key}_per_class"
    # Where only outliers can be checked, the precision is zero by construction.
    groups = [
        x
        for x in groups
        if key == "acceptance" or not x.first.counts or any(x.first.counts["unlabeled_counts"])
    ]
    if not (groups := [x for x in groups if any(line.get(key) is not None for line in x.first.log)]):
        return None
    figure, every = panels(groups, 2.8)
    for axes, group in zip(every, groups, strict=True):
        lines = [line for line in group.first.log if field in line]
        values = np.ma.masked_invalid(np.array([line[field] for line in lines], float)[:, classes.order])
        spans = np.array_split(np.arange(len(lines)), min(len(lines), _MOST_COLUMNS))
        mesh = axes.pcolormesh(
            [0, *(lines[span[-1]]["step"] for span in spans)],
            np.arange(len(classes) + 1) - 0.5,
            np.ma.stack([values[span].mean(axis=0) for span in spans], axis=1),
            cmap=colormaps["viridis"].with_extremes(bad="0.85"),
            vmin=0,
            vmax=100,
            rasterized=True,
        )
        axes.set(xlabel="Step", ylim=(len(classes) - 0.5, -0.5))
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        classes.mark(axes.yaxis)
    figure.colorbar(mesh, ax=every, label=f"{key.capitalize()}, %", fraction=0.03, shrink=0.8)
    return Plot(
        key, f"Pseudo-label {key}", f"{meaning}, for the first seed. Grey means there were none.", figure
    )


acceptance = functools.partial(_over_time, "acceptance", "The share of each class's pseudo-labels that pass")
precision = functools.partial(_over_time, "precision", "The share of accepted pseudo-labels that are right")


def priors(groups: Sequence[Group], classes: Classes) -> Plot | None:
    last = {group: [{}, *group.first.lines("train")][-1] for group in groups if group.first.counts}
    if not (groups := [group for group, line in last.items() if line.keys() & _ESTIMATES.keys()]):
        return None
    (figure, every), names = (
        panels(groups, 3.0, sharey=True),
        ["Labelled", "True pool", *dict.fromkeys(_ESTIMATES.values())],
    )
    for axes, group in zip(every, groups, strict=True):
        counts = group.first.counts or {}
        known = {"Labelled": counts["labeled_counts"], "True pool": counts["unlabeled_counts"]}
        for name, values in (
            known | {y: last[group][x] for x, y in _ESTIMATES.items() if x in last[group]}
        ).items():
            if sum(values):
                size, every_few = 7 if name == "True pool" else 4, max(1, len(classes) // 10)
                style = look(names.index(name), markersize=size, markevery=every_few, fillstyle="none")
                if len(classes) > MOST_NAMED and name not in known:  # A line would zigzag.
                    style |= {"linestyle": "none", "markevery": 1, "markersize": 2.5}
                shares = np.ma.masked_less(np.array(values)[classes.order] * 100 / sum(values), _LEAST_SHARE)
                axes.plot(shares, **style, label=name)
        axes.set_yscale("log")
        axes.yaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_formatter=NullFormatter())
        axes.legend(fontsize=7)
        classes.mark(axes.xaxis)
    figure.supylabel("Share, %", fontsize=9)
    caption = "What the method has learnt of the classes' shares by the last step, for the first seed."
    return Plot("priors", "Class priors", caption, figure)
