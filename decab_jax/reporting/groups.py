"""Puts together the runs that differ only in their seeds, and names each group by what sets it apart."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from decab_jax.evaluation.evidence import Evidence
from decab_jax.reporting.runs import Run

SOURCES = ("data.train", "data.test", "data.unlabeled", "data.ood")
_SEEDS = ("seed", "data.seed")
# These follow from the data, or stand for it.
_DERIVED = ("data.mean", "data.std", "data_fingerprint", "encoder_fingerprint")


@dataclass(frozen=True, eq=False)
class Group:
    runs: tuple[Run, ...]  # By seed. All are finished, or there is one.
    setting: str  # What sets it apart from the other groups, beside its method.

    @property
    def first(self) -> Run:
        return self.runs[0]

    @property
    def method(self) -> str:
        return self.first.fields["method"]

    @property
    def title(self) -> str:
        unfinished = (
            "" if self.first.results else f"seed {self.first.fields['seed']}, step {self.first.step:,}"
        )
        details = ", ".join(filter(None, (self.setting, unfinished)))
        return f"{self.method} ({details})" if details else self.method

    def evidence(self) -> list[Evidence]:
        return [run.evidence for run in self.runs if isinstance(run.evidence, Evidence)]


def group_runs(runs: Sequence[Run]) -> list[Group]:
    """A run that is given twice, or was repeated with the same seeds, counts once."""
    members: dict[str, dict[str, Run]] = defaultdict(dict)
    fields: dict[str, dict[str, Any]] = {}
    for run, own in zip(runs, _comparable(runs), strict=True):
        seeds = json.dumps([run.fields[name] for name in _SEEDS])
        key = json.dumps([own, run.results is None and str(run.folder)], sort_keys=True)
        members[key].setdefault(seeds, run)
        fields[key] = own
    return [
        Group(
            tuple(sorted(found.values(), key=lambda run: run.fields["seed"])),
            _setting(fields[key], fields.values()),
        )
        for key, found in members.items()
    ]


def _comparable(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Each run's fields, such that the same images have the same sources, and other images never do."""
    sources: dict[str, dict[str, Any]] = {}
    editions: dict[str, list[str]] = defaultdict(list)
    comparable = []
    for run in runs:
        fields = run.fields | sources.setdefault(
            run.fields["data_fingerprint"], {name: run.fields[name] for name in SOURCES}
        )
        own = {name: value for name, value in fields.items() if name not in (*_SEEDS, *_DERIVED)}
        data = {name: value for name, value in own.items() if name.startswith("data.")}
        seen = editions[json.dumps([data, fields["data.seed"]], sort_keys=True)]
        if fields["data_fingerprint"] not in seen:
            seen.append(fields["data_fingerprint"])
        own["data.edition"] = seen.index(fields["data_fingerprint"]) + 1
        own["model.weights"] = fields["encoder_fingerprint"][:6]
        # Measured statistics differ with the split's seed; given ones are a setting like any other.
        if len({other.fields["data.seed"] for other in runs}) == 1:
            own["data.normalisation"] = [fields["data.mean"], fields["data.std"]]
        comparable.append(own)
    return comparable


def _setting(own: dict[str, Any], everyone: Iterable[dict[str, Any]]) -> str:
    """Data, model and length are compared with all groups; the rest, which methods set, within a method."""
    others = list(everyone)
    shared = [name for name in own if name.startswith(("data.", "model.")) or name == "steps"]
    apart = [name for name in shared if any(other.get(name) != own[name] for other in others)]
    rivals = [other for other in others if all(other.get(x) == own[x] for x in ("method", *shared))]
    apart += [name for name in own if any(rival.get(name) != own[name] for rival in rivals)]
    for implied, prefix in (("data.normalisation", "data."), ("model.weights", "model.")):
        if any(name.startswith(prefix) and name != implied for name in apart):
            apart = [name for name in apart if name != implied]
    return ", ".join(f"{name.removeprefix('data.')}={_short(name, own[name], others)}" for name in apart)


def _short(name: str, value: Any, others: Sequence[dict[str, Any]]) -> str:
    if name in SOURCES:
        values = {other[name] for other in others}
        is_clear = len({PurePath(x).name for x in values}) == len(values)
        return (PurePath(value).name if is_clear else value) or "none"
    return f"{value:g}" if isinstance(value, float) else str(value)
