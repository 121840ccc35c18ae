"""The runs of a sweep, and which of them are done."""

import hashlib
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from decab_jax.config import load_config
from decab_jax.config.papers import Cell
from decab_jax.config.settings import resolve
from decab_jax.errors import InputError
from decab_jax.methods import PARTS
from decab_jax.paths import AnyPath
from decab_jax.reporting.runs import flatten, read_run


class Job(NamedTuple):
    name: str  # Of its run folder.
    config: str
    flags: tuple[str, ...]

    def load(self) -> ConfigDict:
        return load_config(self.config, self.flags)


def grid(configs: Sequence[str], methods: Sequence[str], varied: Mapping[str, Sequence[str]]) -> list[Cell]:
    """A method of "" is the config's own."""
    settings = itertools.product(
        *([f"{field}={value}" for value in values] for field, values in varied.items())
    )
    return [Cell(config, method, fields) for fields in settings for config in configs for method in methods]


def plan(cells: Sequence[Cell], seeds: Sequence[int | None], flags: Sequence[str]) -> list[Job]:
    """A seed of every cell before the next, so that a sweep cut short is still a whole table.

    A seed of None is the config's own. A cell that could never run is refused now.
    """
    jobs: dict[str, Job] = {}
    common = [flag.removeprefix("--config.") for flag in flags if flag.startswith("--")]
    for seed, cell in itertools.product(seeds, cells):
        fields = [*[f"method={cell.method}"] * bool(cell.method), *cell.fields]
        fields += [] if seed is None else [f"seed={seed}"]
        names = [field.partition("=")[0] for field in (*common, *fields)]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"the sweep would set {twice[0]} twice")
        job = Job("", cell.config, (*flags, *(f"--config.{field}" for field in fields)))
        settings = flatten(resolve(job.load()).to_dict())
        # Varying a field of a method that is not in use gives the same run again.
        unused = [
            x for x in cell.fields if x.partition("=")[0] not in settings and x.partition(".")[0] in PARTS
        ]
        cell = cell._replace(fields=tuple(field for field in cell.fields if field not in unused))
        name = _folder_name(cell, settings["method"], settings["seed"])
        jobs.setdefault(name, job._replace(name=name))
    return list(jobs.values())


def _folder_name(cell: Cell, method: str, seed: int) -> str:
    """Safe on any file system, and different for every cell."""
    text = "-".join([Path(cell.config).stem, method, *cell.fields])
    safe = re.sub(r"[^a-z0-9_.+=-]", "_", text.lower())[:120]
    is_exact = safe == text and Path(cell.config).parent == Path()
    digest = "" if is_exact else "-" + hashlib.sha256(ascii((cell.config, text)).encode()).hexdigest()[:6]
    return f"{safe}{digest}-seed{seed}"


def share(jobs: Sequence[Job], shard: str) -> list[Job]:
    """`shard` is I/N. The jobs are dealt out in turn."""
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard must be I/N, from 1/N to N/N, not {shard!r}")
    return list(jobs[int(match[1]) - 1 :: int(match[2])])


def steps_done(job: Job, workdir: AnyPath) -> int | None:
    """None if it is finished. A folder with other settings is left for the training command to judge."""
    try:
        run = read_run(workdir / job.name)
        if run and run.results and not run.differences(job.load()):
            return None
        return run.step if run else 0
    except InputError:
        return 0
