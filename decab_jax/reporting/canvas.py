"""What the figures share: the classes in order, colours that stay apart with colour blindness, and layout."""

import functools
import io
import itertools
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from decab_jax.reporting.groups import Group

STYLE: Any = {
    "text.parse_math": False,  # A class may have a $ in its name.
    "text.usetex": False,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "font.family": "DejaVu Sans",
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Journals refuse the default, Type 3.
}
# Okabe and Ito's palette, without its yellow. Shapes and dashes say the same again.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
# For up to twelve classes among each other: Tol's muted scheme, and then black and two of the above.
CLASS_COLOURS: tuple[str, ...] = (
    "#332288",
    "#88CCEE",
    "#44AA99",
    "#117733",
    "#999933",
    "#DDCC77",
    "#CC6677",
    "#882255",
    "#AA4499",
)
CLASS_COLOURS += ("#000000", "#D55E00", "#0072B2")
_MARKERS, _DASHES = "osD^vP*X<>hp", ("-", "--", "-.", ":")
MOST_NAMED = 20  # With more classes, axes show their ranks.
_COLUMNS, _LONGEST_NAME = 3, 14


class Plot(NamedTuple):
    name: str  # Of its file.
    title: str
    caption: str
    figure: Figure


@dataclass(frozen=True)
class Classes:
    names: Sequence[str]
    labeled: Sequence[int]

    def __len__(self) -> int:
        return len(self.names)

    @functools.cached_property
    def order(self) -> np.ndarray:
        """From head to tail."""
        return np.argsort(-np.array(self.labeled), kind="stable")

    @functools.cached_property
    def labels(self) -> list[str]:
        """In that order. A name that the font lacks, or that is ambiguous once cut, gives its number."""
        glyphs = font_manager.get_font(font_manager.findfont(STYLE["font.family"])).get_charmap()
        cut = [x if len(x) <= _LONGEST_NAME else f"{x[: _LONGEST_NAME - 1]}…" for x in self.names]
        is_clear = [cut.count(x) == 1 and all(ord(sign) in glyphs for sign in x) for x in cut]
        return [cut[k] if is_clear[k] else f"No. {k}" for k in self.order]

    def mark(self, axis: Any, title: str = "Class") -> None:
        """On an axis whose units are ranks, from 0."""
        if len(self) > MOST_NAMED:
            axis.set_label_text(f"{title}, by rank from head to tail")
            return
        is_turned = axis.axis_name == "x" and max(map(len, self.labels)) > 2
        turn = {"rotation": 50, "ha": "right", "rotation_mode": "anchor"} if is_turned else {}
        axis.set_ticks(range(len(self)), self.labels, fontsize=8, **turn)
        axis.set_label_text(title)


def look(number: int, **changes: Any) -> dict[str, Any]:
    return {
        "color": COLOURS[number % len(COLOURS)],
        "marker": _MARKERS[number % len(_MARKERS)],
        "linestyle": _DASHES[number % len(_DASHES)],
        "markersize": 4,
        **changes,
    }


def panels(groups: Sequence[Group], height: float = 3.0, **shared: Any) -> tuple[Figure, list[Axes]]:
    """One for each group, under its title."""
    columns = 2 if len(groups) == 4 else min(len(groups), _COLUMNS)
    rows = math.ceil(len(groups) / columns)
    figure = Figure((3.4 * columns + 1, height * rows), layout="constrained")
    every = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for axes, group in itertools.zip_longest(every, groups):
        if group:
            axes.set_title(textwrap.fill(group.title, 40))
        else:
            axes.remove()
    return figure, every[: len(groups)]


def side_by_side(count: int, groups: Sequence[Group]) -> tuple[Figure, list[Axes]]:
    """Axes on which every group has a line, with room below for `add_legend`."""
    figure = Figure((4.6 * count + 1.6 * (count == 1), 3.3 + 0.2 * len(groups)), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False).flat)


def add_legend(figure: Figure, axes: Axes, columns: int = 1, **options: Any) -> None:
    # Given outright, since a label that starts with an underscore would otherwise be dropped.
    handles = [x for x in axes.get_children() if x.get_gid() == "key"]
    labels = [textwrap.fill(str(x.get_label()), 80) for x in handles]
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, **options)


def render(figure: Figure) -> dict[str, bytes]:
    """By suffix."""
    # A figure that still has a layout engine is drawn twice for each file.
    if engine := figure.get_layout_engine():
        engine.execute(figure)
    figure.set_layout_engine(None)
    files = {}
    for suffix, dpi in (("png", 140), ("pdf", 300)):
        figure.savefig(file := io.BytesIO(), format=suffix, dpi=dpi)
        files[suffix] = file.getvalue()
    return files
