"""Trains a paper's table, or methods × settings × seeds, and reports on it. The same command resumes."""

import argparse
import sys
from collections.abc import Mapping, Sequence

import jax

from decab_jax.commands import reporting_errors, use_compilation_cache
from decab_jax.config.papers import TABLES, Cell
from decab_jax.errors import InputError
from decab_jax.methods import parse_method
from decab_jax.paths import AnyPath, to_path
from decab_jax.report import write_report
from decab_jax.reporting.runs import read_run
from decab_jax.sweeps import cost, running
from decab_jax.sweeps.plan import Job, grid, plan, share, steps_done


def main(argv: Sequence[str] | None = None) -> None:
    options, flags = _parser().parse_known_args(argv)
    use_compilation_cache()
    with reporting_errors():
        seeds = options.seeds or (TABLES[options.table].seeds if options.table else [None])
        workdir, jobs = to_path(options.workdir), plan(_cells(options), seeds, flags)
        own = share(jobs, options.shard)
        waiting = {job: done for job in own if (done := steps_done(job, workdir)) is not None}
        print(f"{len(own)} runs in {workdir}, of which {len(own) - len(waiting)} are finished.", flush=True)
        _print_cost(waiting)
        if options.dry_run:
            return
        failed = [
            job
            for place, job in enumerate(waiting, 1)
            if not _train(job, workdir, f"{place} of {len(waiting)}")
        ]
        part = "" if options.shard == "1/1" else "-" + options.shard.replace("/", "-of-")
        _report([job for job in jobs if job not in failed], workdir, workdir / f"report{part}.html")
    if failed:
        sys.exit(
            "error: these failed, and the same command tries them again: " + ", ".join(x.name for x in failed)
        )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m decab_jax.sweep",
        description=__doc__,
        epilog="--config.FIELD=VALUE applies to every run.",
        allow_abbrev=False,
    )
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--table", choices=TABLES)
    what.add_argument("--config", nargs="+", help="shipped configs or files")
    parser.add_argument("--methods", nargs="+", help="by default the config's, or all of the table's rows")
    parser.add_argument(
        "--vary", nargs="+", action="append", default=[], metavar=("FIELD", "VALUE"), help="may be repeated"
    )
    parser.add_argument("--seeds", nargs="+", type=int, help="by default the config's, or the table's")
    parser.add_argument("--workdir", required=True, help="holds a run folder for each, and the report")
    parser.add_argument("--shard", default="1/1", metavar="I/N", help="this machine's share of the runs")
    parser.add_argument("--dry-run", action="store_true", help="stop after the estimate")
    return parser


def _cells(options: argparse.Namespace) -> list[Cell]:
    varied = {field: values for field, *values in options.vary}
    if len(varied) < len(options.vary) or not all(varied.values()):
        raise InputError(
            "--vary takes a field and then its values, once for each field: --vary lla.delta 0 0.1"
        )
    if not options.table:
        return grid(options.config, options.methods or [""], varied)
    cells, wanted = TABLES[options.table].cells, [_full_name(method) for method in options.methods or ()]
    if strangers := [method for method in wanted if all(cell.method != method for cell in cells)]:
        raise InputError(f"{options.table} has no row {strangers[0]}: use --config for other methods")
    return [
        cell._replace(fields=cell.fields + more.fields)
        for more in grid([""], [""], varied)
        for cell in cells
        if not wanted or cell.method in wanted
    ]


def _full_name(method: str) -> str:
    base, add_ons = parse_method(method)
    return "+".join(part.name for part in (base, *add_ons))


def _print_cost(waiting: Mapping[Job, int]) -> None:
    if not waiting:
        return
    print("Timing a few steps for the estimate.", flush=True)
    seconds = cost.estimate(waiting)
    for job, done in waiting.items():
        length = cost.duration(seconds[job]) if job in seconds else "unknown"
        print(f"{length:>14}  {job.name}" + (f", from about step {done}" if done else ""))
    unknown = (
        f", and {len(waiting) - len(seconds)} that could not be timed" if len(seconds) < len(waiting) else ""
    )
    print(
        f"Estimate: {cost.duration(sum(seconds.values()))} for {len(seconds)} runs here{unknown}.", flush=True
    )


def _train(job: Job, workdir: AnyPath, place: str) -> bool:
    print(f"\nRun {place}: {job.name}", flush=True)
    if status := running.train(job, workdir):
        print(f"{job.name} failed with status {status}. The sweep goes on.", file=sys.stderr, flush=True)
    return status == 0


def _report(jobs: Sequence[Job], workdir: AnyPath, output: AnyPath) -> None:
    """With whatever other machines have written there."""
    if folders := [workdir / job.name for job in jobs if read_run(workdir / job.name)]:
        print("", write_report(folders, output), f"Report: {output}", sep="\n")


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # The accelerator is for the runs' own processes.
    main()
