"""Whether a run is a cell of a paper's table, so that the published figure may stand beside it."""

import functools
from typing import NamedTuple

from ml_collections import ConfigDict

from decab_jax.config import load_config
from decab_jax.config.papers import TABLES, Cell
from decab_jax.config.settings import resolve
from decab_jax.methods import PARTS
from decab_jax.reporting.groups import SOURCES
from decab_jax.reporting.runs import Run

_FREE = ("seed", "data.seed", "precision")
_SPLIT = ("labeled_head", "labeled_imbalance", "unlabeled_head", "labeled_share", "unlabeled_reversed")
SHORTER, LONGER, STAND_IN, OTHER = "shorter schedule", "longer schedule", "stand-in data", "other settings"


class Verdict(NamedTuple):
    marks: tuple[str, ...] = ()  # How it departs from the nearest cell.
    published: float | None = None  # Only if it does not.
    source: str = ""  # Empty if its split is no paper's.


def judge(run: Run) -> Verdict:
    cells = [
        (table.source, cell) for table in TABLES.values() for cell in table.cells if _has_split(run, cell)
    ]
    if not (cells and run.counts):
        return Verdict()
    # A method that no table has is still compared with the columns, for the marks.
    own = [(source, cell) for source, cell in cells if cell.method == run.fields["method"]]
    columns = own or list({(cell.config, cell.fields): (source, cell) for source, cell in cells}.values())
    verdicts = [_against(run, cell, source) for source, cell in columns]
    return min(verdicts, key=lambda verdict: (len(verdict.marks), verdict.published is None))


def _against(run: Run, cell: Cell, source: str) -> Verdict:
    config, marks = load_config(_config(cell.config, cell.fields)), []
    is_ours = all(name in PARTS for name in run.fields["method"].split("+"))
    config.method = run.fields["method"] if is_ours else cell.method
    published = cell.published if cell.method == run.fields["method"] else None
    steps, batch = run.fields["steps"], run.fields["batch_scale"]
    if steps * batch != (planned := resolve(config).run.steps):
        marks.append(SHORTER if steps * batch < planned else LONGER)
        config.steps = steps  # Some defaults follow from it.
    differences = {name for name in run.differences(config) if name not in _FREE}
    in_use = [run.fields[name] for name in SOURCES]
    archives = {name for name in differences if name.startswith("data.archives.")}
    # A source that is added or left out is another setting, not a stand-in.
    replaced = {name for name in differences & {*SOURCES} if run.fields[name] and config[name]}
    marks += [STAND_IN] * bool(replaced or any(name.split(".")[2] in in_use for name in archives))
    marks += [OTHER] * bool(differences - replaced - archives)
    return Verdict(tuple(marks), None if marks else published, source)


def _has_split(run: Run, cell: Cell) -> bool:
    data = _config(cell.config, cell.fields).data
    return all(run.fields[f"data.{name}"] == data[name] for name in _SPLIT)


@functools.cache
def _config(name: str, fields: tuple[str, ...]) -> ConfigDict:
    return load_config(name, [f"--config.{field}" for field in fields])
