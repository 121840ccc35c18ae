"""Puts together the runs that differ only in their seeds, and names each group by what sets it apart."""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from decab_jax.evaluation.evidence import Evidence
from decab_jax.reporting.runs import Run

SOURCES = ("data.train", "data.test", "data.unlabeled", "data.ood")
_SEEDS = ("seed", "data.seed")
_FINGERPRINTS = ("data_fingerprint", "encoder_fingerprint")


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
        unfinished = "" if self.first.results else f"{self.first.seeds}, step {self.first.step:,}"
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
        own = {name: value for name, value in fields.items() if name not in (*_SEEDS, *_FINGERPRINTS)}
        data = {name: fields[name] for name in (*own, "data.seed") if name.startswith("data.")}
        seen = editions[json.dumps([data, run.record["class_names"]], sort_keys=True)]
        if fields["data_fingerprint"] not in seen:
            seen.append(fields["data_fingerprint"])
        own["data.edition"] = seen.index(fields["data_fingerprint"]) + 1
        own["model.weights"] = fields["encoder_fingerprint"][:6]
        comparable.append(own | {"classes": run.record["class_names"]})
    return comparable


def _setting(own: dict[str, Any], everyone: Collection[dict[str, Any]]) -> str:
    """Among groups with the same classes. Methods choose their own optimisers and length."""
    others = [other for other in everyone if other["classes"] == own["classes"]]
    rivals = [other for other in others if other["method"] == own["method"]]

    def differs(name: str) -> bool:
        is_shared = name.startswith(("data.", "model."))
        among = others if is_shared else rivals
        if name == "model.weights":  # Only where no other field tells the encoders apart.
            among = [x for x in others if x["model.pretrained"] == own["model.pretrained"]]
        return any(other.get(name) != own[name] for other in among)

    apart = [f"{x.removeprefix('data.')}={_short(x, own[x], others)}" for x in own if differs(x)]
    source = f"{len(own['classes'])} classes of {_short('data.train', own['data.train'], everyone)}"
    return ", ".join([*[source] * (len(others) < len(everyone)), *apart])


def _short(name: str, value: Any, others: Collection[dict[str, Any]]) -> str:
    if name in SOURCES:
        values = {other[name] for other in others}
        is_clear = len({PurePath(x).name for x in values}) == len(values)
        return (PurePath(value).name if is_clear else value) or "none"
    return f"{value:g}" if isinstance(value, float) else str(value) or "none"
