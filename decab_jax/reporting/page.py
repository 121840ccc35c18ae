"""Lays out a report: the comparison, and then a section for each set of classes."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence

import matplotlib

import decab_jax
from decab_jax.reporting import galleries, log_figures, markup, paper_figures, score_figures, tables
from decab_jax.reporting.canvas import STYLE, Classes, render
from decab_jax.reporting.findings import findings
from decab_jax.reporting.groups import Group, group_runs
from decab_jax.reporting.runs import Run

TITLE = "decab_jax report"
_FIGURES = (
    *(log_figures.learning_curves, log_figures.recall_by_size),
    *(paper_figures.confusion, paper_figures.confident_outliers, paper_figures.feature_map),
    *(log_figures.acceptance, log_figures.precision, log_figures.priors),
    *(score_figures.calibration, score_figures.ood_scores),
)
_ABOUT_SCORES = (
    "Percent, on the test set at the last step: the mean ± the standard deviation over seeds. "
    "A published figure is shown only beside a run of its paper's protocol. "
    "The notes say how other runs on a paper's split depart from it."
)


class Report:
    """`html` is the page, and `files` are its tables and figures, by file name."""

    def __init__(self, runs: Sequence[Run], most: int) -> None:
        """Each section's figures show up to `most` groups."""
        self.files: dict[str, bytes] = {}
        groups, sections = group_runs(runs), defaultdict(list)
        for group in groups:
            sections[json.dumps(group.first.record["class_names"])].append(group)
        self.comparison = tables.comparison(groups)
        body = [
            markup.heading(1, TITLE),
            *self._table("comparison", self.comparison),
            markup.note(_ABOUT_SCORES),
        ]
        with matplotlib.rc_context(STYLE):
            for number, own in enumerate(sections.values(), 1):
                body += self._section(own, most, f"{number}-" if len(sections) > 1 else "")
        self.html = markup.document(TITLE, [*body, *_sources(groups, len(runs))])

    def _section(self, groups: list[Group], most: int, prefix: str) -> Iterator[str]:
        first = next((group.first for group in groups if group.first.counts), groups[0].first)
        names = first.record["class_names"]
        classes = Classes(names, first.counts["labeled_counts"] if first.counts else [1] * len(names))
        # Each method's settings side by side.
        methods = list(dict.fromkeys(group.method for group in groups))
        shown = sorted(groups[:most], key=lambda group: methods.index(group.method))
        yield markup.heading(2, f"The {len(names)} classes of {first.fields['data.train']}")
        if groups[most:]:
            yield markup.note(
                f"Figures show the first {most} of {len(groups)} rows. --most sets that number."
            )
        yield from _findings(groups, shown)
        recalls = self._table(f"{prefix}recall", tables.per_class(groups, names, classes.order.tolist()))
        yield markup.folded("Recall of each class, from head to tail", recalls)
        for plot in filter(None, (draw(shown, classes) for draw in _FIGURES)):
            files = self._keep(prefix + plot.name, render(plot.figure))
            yield markup.figure(plot, prefix + plot.name, files)
        yield from _images(shown, names)

    def _table(self, name: str, table: tables.Table) -> list[str]:
        texts = {"md": tables.to_markdown(table), "csv": tables.to_csv(table), "tex": tables.to_latex(table)}
        files = self._keep(name, {suffix: to_bytes(text) for suffix, text in texts.items()})
        return [markup.table(table), markup.downloads(name, files)]

    def _keep(self, name: str, files: dict[str, bytes]) -> dict[str, bytes]:
        self.files |= {f"{name}.{suffix}": data for suffix, data in files.items()}
        return files


def to_bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _findings(groups: Sequence[Group], shown: Sequence[Group]) -> Iterator[str]:
    """Those that are not shown are judged by their logs and scores alone."""
    entries = []
    for group in groups:
        for run in group.runs:
            evidence = run.evidence if group in shown else None
            said = findings(run, None if isinstance(evidence, str) else evidence)
            said += [f"Only its log is shown: {evidence}."] if isinstance(evidence, str) else []
            title = group.title + (f", {run.seeds}" if group.runs[1:] else "")
            entries += [(title, " ".join(said))] if said else []
    yield markup.heading(3, "Findings")
    yield (
        markup.bullets(entries)
        if entries
        else markup.note("No sign of collapse, or of a class that is never predicted.")
    )


def _images(groups: Sequence[Group], names: Sequence[str]) -> Iterator[str]:
    runs = {
        group: run for group in groups for run in reversed(group.runs) if not isinstance(run.evidence, str)
    }
    if runs:
        yield markup.heading(3, "Images")
    for place, (group, run) in enumerate(runs.items()):
        evidence = group.evidence()[0]
        grids = [*galleries.galleries(evidence, names), galleries.views(run, evidence)]
        title = f"{group.title}: seed {run.fields['seed']} at step {evidence.step:,}, "
        title += f"with {evidence.split} images"
        yield markup.folded(title, map(markup.grid, grids), is_open=place == 0)


def _sources(groups: Sequence[Group], given: int) -> Iterator[str]:
    rows: list[list[tables.Entry]] = [
        [str(run.folder), group.title, str(run.fields["seed"]), f"{run.step:,}", _hardware(run)]
        for group in groups
        for run in group.runs
    ]
    yield markup.heading(2, "Runs")
    yield markup.table(tables.Table(["Folder", "Row", "Seed", "Step", "Hardware"], rows))
    if given > len(rows):
        yield markup.note(
            f"{given - len(rows)} more had the settings and seeds of one of these, and were left out."
        )
    yield markup.note(f"Made by decab_jax {decab_jax.__version__}.")


def _hardware(run: Run) -> str:
    return "{devices} × {kind}, {dtype}".format(**run.record["hardware"])
