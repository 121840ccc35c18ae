"""The comparison tables, and their Markdown, CSV and LaTeX."""

import csv
import io
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from decab_jax.cells import for_latex, for_markdown, for_spreadsheets
from decab_jax.reporting.groups import Group
from decab_jax.reporting.protocol import judge

_SCORES = {
    **{"Balanced accuracy": "balanced_accuracy", "Geometric mean": "geometric_mean"},
    **{"Head": "head", "Medium": "medium", "Tail": "tail", "OOD AUROC": "ood_auroc"},
}
_UNLIKE_DECABS = ("mixmatch", "openmatch", "fixmatch+crest", "fixmatch+daso")


class Score(NamedTuple):
    mean: float
    deviation: float | None  # The sample's, over seeds.

    def __str__(self) -> str:
        return f"{self.mean:.1f}" + ("" if self.deviation is None else f" ± {self.deviation:.1f}")


Entry = Score | str


class Table(NamedTuple):
    columns: list[str]
    rows: list[list[Entry]]

    def as_text(self, escape: Callable[[str], str]) -> list[list[str]]:
        """The header, and then the rows."""
        return [list(map(escape, self.columns)), *([escape(str(x)) for x in row] for row in self.rows)]

    def is_numeric(self, column: int) -> bool:
        return any(isinstance(row[column], Score) for row in self.rows)


def over_seeds(values: Sequence[float | None]) -> Entry:
    """Nothing, unless every run has a value."""
    known = [value for value in values if value is not None]
    if len(known) < len(values):
        return ""
    return Score(statistics.mean(known), statistics.stdev(known) if known[1:] else None)


def comparison(groups: Sequence[Group]) -> Table:
    rows = [_row(group) for group in sorted(groups, key=lambda group: group.setting)]
    columns = [name for name in rows[0] if any(row[name] != "" for row in rows)]
    return Table(columns, [[row[name] for name in columns] for row in rows])


def _row(group: Group) -> dict[str, Entry]:
    run, verdict = group.first, judge(group.first)
    notes = list(verdict.marks)
    if not run.results:
        notes.append(f"unfinished: {run.seeds}, step {run.step:,}")
        notes += [f"{run.scores['split']} scores at step {run.scores['step']:,}"] if run.scores else []
    published = verdict.published if run.results else None
    if published and verdict.source.startswith("DeCAB") and group.method in _UNLIKE_DECABS:
        notes.append("that paper's version of this method lacks a part of it")
    best = [member.scores.get("best_on_validation", {}).get("balanced_accuracy") for member in group.runs]
    return {
        "Method": group.method,
        "Setting": group.setting,
        "Steps": f"{run.fields['steps']:,}",
        "Seeds": str(len(group.runs)),
        **{title: over_seeds([x.scores.get(key) for x in group.runs]) for title, key in _SCORES.items()},
        # DeCAB's paper reports this one.
        "At the best validation step": over_seeds(best) if published else "",
        "Published (not ours)": f"{published:g} ({verdict.source})" if published else "",
        "Notes": "; ".join(notes),
    }


def per_class(groups: Sequence[Group], names: Sequence[str], order: Sequence[int]) -> Table:
    """Recall, for groups that have the same classes."""
    recalls = [[run.scores.get("per_class", [None] * len(names)) for run in group.runs] for group in groups]
    rows: list[list[Entry]] = [
        [str(k), names[k], *(over_seeds([seed[k] for seed in own]) for own in recalls)] for k in order
    ]
    return Table(["No.", "Class", *(group.title for group in groups)], rows)


def to_markdown(table: Table) -> str:
    rule = ["---:" if table.is_numeric(place) else "---" for place in range(len(table.columns))]
    header, *body = table.as_text(for_markdown)
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *body))


def to_latex(table: Table) -> str:
    """For the booktabs package."""
    layout = "".join("r" if table.is_numeric(place) else "l" for place in range(len(table.columns)))
    header, *body = (" & ".join(row) + r" \\" for row in table.as_text(for_latex))
    lines = [rf"\begin{{tabular}}{{{layout}}}", r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])


def to_csv(table: Table) -> str:
    """A score takes two columns, so that both are numbers."""
    numeric, text = [table.is_numeric(place) for place in range(len(table.columns))], io.StringIO()
    writer = csv.writer(text)
    names = (
        ([name, f"{name}, s.d."] if wide else [name])
        for name, wide in zip(table.columns, numeric, strict=True)
    )
    writer.writerow(for_spreadsheets(name) for some in names for name in some)
    for row in table.rows:
        writer.writerow(
            cell for entry, wide in zip(row, numeric, strict=True) for cell in _cells(entry, wide)
        )
    return text.getvalue()


def _cells(entry: Entry, wide: bool) -> list[str]:
    if isinstance(entry, Score):
        return ["" if number is None else f"{number:.2f}" for number in entry]
    return [for_spreadsheets(entry), *[""] * wide]
