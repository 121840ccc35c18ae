"""Reads run folders, finished or not, and changes nothing in them."""

import dataclasses
import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ml_collections import ConfigDict

from decab_jax.augment.views import Normalization
from decab_jax.config.records import with_later_fields
from decab_jax.config.settings import OWN_ENCODER, resolve
from decab_jax.deploy.loading import from_checkpoint
from decab_jax.errors import InputError
from decab_jax.evaluation.evidence import Evidence
from decab_jax.methods.task import Task
from decab_jax.paths import AnyPath, bucket_errors_as_os_errors, to_path
from decab_jax.training import run_folder

# Fields that do not change what is learnt, and what a record holds beside its config.
_INCIDENTAL = (
    *("log_every", "eval_every", "checkpoint_every", "steps_per_call", "profile_steps", "table", "stream"),
    *("format_version", "versions", "hardware", "class_names", "counts", "derived", "data.tfds_dir"),
)
_IN_RECORD = ("method", "class_names", "data_fingerprint", "hardware")
_IN_RESULTS = ("step", "balanced_accuracy", "per_class", "labeled_counts", "unlabeled_counts")
_FROM_CHECKPOINT = 2000  # Images of each kind, since they go through the network on a CPU.


@dataclass(frozen=True, eq=False)
class Run:
    folder: AnyPath
    record: dict[str, Any]
    results: dict[str, Any] | None

    @functools.cached_property
    def fields(self) -> dict[str, Any]:
        return flatten(self.record)

    @property
    def counts(self) -> dict[str, Any] | None:
        """As `Dataset.counts`. An unfinished run from 0.1.0 has none."""
        return self.results or self.record.get("counts")

    @functools.cached_property
    def log(self) -> list[dict[str, Any]]:
        path = self.folder / "metrics.jsonl"
        # The last line may be half written.
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        try:
            return [_checked(json.loads(line), "it", ("step", "split")) for line in lines if line.strip()]
        except ValueError as error:
            raise InputError(f"{path} has a line that is not the run's ({error}): remove it") from error

    @property
    def seeds(self) -> str:
        own, split = self.fields["seed"], self.fields["data.seed"]
        return f"seed {own}" + ("" if split in (own, None, 0) else f", split {split}")

    def lines(self, *splits: str) -> list[dict[str, Any]]:
        return [line for line in self.log if line["split"] in splits]

    @property
    def step(self) -> int:
        return self.results["step"] if self.results else max((line["step"] for line in self.log), default=0)

    @property
    def scores(self) -> dict[str, Any]:
        """The results, or else the latest evaluation, with its `split`."""
        return (
            {"split": "test", **self.results} if self.results else [{}, *self.lines("validation", "test")][-1]
        )

    @functools.cached_property
    def evidence(self) -> Evidence | str:
        """Or why there is none."""
        try:
            if self.results and (path := self.folder / run_folder.EVIDENCE).exists():
                return Evidence.from_bytes(path.read_bytes())
            return from_checkpoint(self.folder).evidence(_FROM_CHECKPOINT, on_test=bool(self.results))
        except (InputError, OSError) as error:
            return str(error)

    def differences(self, config: ConfigDict) -> list[str]:
        """The fields in which a run of `config`, on such data and such a device, would differ."""
        assert self.counts
        counts, on_cpu = self.counts, self.record["hardware"]["kind"] == "cpu"
        run = resolve(config, on_cpu=on_cpu).run
        task = Task(
            class_counts=tuple(counts["labeled_counts"]),
            pool_size=sum(counts["unlabeled_counts"]) + counts["unknown_count"] + counts["ood_count"],
            **{name: getattr(run, name) for name in ("steps", "labeled_batch", "unlabeled_batch")},
            image_shape=(),  # No default depends on this or the next two.
            feature_size=0,
            normalize=Normalization((), ()),
            embed=(lambda images: images) if self.fields["model.frozen"] else None,
        )
        task = dataclasses.replace(task, steps=resolve(config, task, on_cpu).run.steps)
        wanted = flatten(json.loads(json.dumps(resolve(config, task, on_cpu).to_dict())))
        # 0.1.0 did not record which statistics it had measured.
        unknown = [x for x in ("data.mean", "data.std") if not wanted[x] and "derived" not in self.record]
        names = [name for name in wanted if self.fields.get(name) != wanted[name] and name not in unknown]
        # Whether a user's own encoder is still the same shows only once the data is loaded.
        may_be_own = OWN_ENCODER in config or (
            self.fields["encoder_fingerprint"] and not wanted["model.pretrained"]
        )
        return [*names, "encoder"] if may_be_own else names


def read_run(folder: AnyPath) -> Run | None:
    """None if no run has begun there."""
    try:
        with bucket_errors_as_os_errors():
            if not (folder / "config.json").exists():
                return None
            record, path = run_folder.saved_record(folder), folder / "results.json"
            results = _checked(json.loads(path.read_bytes()), path, _IN_RESULTS) if path.exists() else None
            return Run(folder, with_later_fields(_checked(record, "config.json", _IN_RECORD)), results)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"the run in {folder} cannot be read: {error}") from error


def _checked(value: Any, name: object, keys: Sequence[str]) -> dict[str, Any]:
    if missing := [key for key in keys if not isinstance(value, dict) or key not in value]:
        raise ValueError(f"{name} lacks {missing[0]!r}")
    return value


def find_runs(names: Sequence[str | os.PathLike[str]]) -> list[Run]:
    """Each name is a run folder, or a folder of them."""
    runs = []
    for folder in map(to_path, names):
        inside = sorted(folder.iterdir(), key=str) if folder.is_dir() else []
        found = (
            [own]
            if (own := read_run(folder))
            else [run for x in inside if x.is_dir() and (run := read_run(x))]
        )
        if not found:
            raise InputError(f"{folder} is neither a run folder nor a folder of them")
        runs += found
    return runs


def flatten(record: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted names, without the incidental fields, and with one spelling for one setting."""
    fields: dict[str, Any] = dict(_dotted(record)) | {name: [] for name in record.get("derived", ())}
    if "fixmatch" in record and not record["method"].startswith("fixmatch"):
        fields["method"] = f"fixmatch+{record['method']}"
    if fields["data.unlabeled_imbalance"] == fields["data.labeled_imbalance"]:
        fields["data.unlabeled_imbalance"] = None
    return fields


def _dotted(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if prefix + name in _INCIDENTAL or (prefix.startswith("data.archives.") and name == "url"):
            continue
        yield from (
            _dotted(value, f"{prefix}{name}.") if isinstance(value, Mapping) else [(prefix + name, value)]
        )
